"""What LoRA costs: 16 requests on 8 adapters, and on none, against a server without any."""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import uvloop
from fleets import client_of, serving
from safetensors.numpy import save_file

from paddock.clients.client import AsyncClient
from paddock.models.graph.weights import Matrix
from paddock.models.opening import preview

REQUESTS, ADAPTERS, RANK = 16, 8, 16


def save_random_adapter(model: str, folder: Path, seed: int) -> Path:
    """On every linear layer, and in f32, as PEFT saves them."""
    chance, tensors = np.random.default_rng(seed), {}
    for matrix in preview(model, None, False).graph.find(Matrix):
        for part in matrix.parts if matrix.role == "layer" else ():
            name, (outputs, inputs) = part.name.removesuffix(".weight"), part.shape
            for half, shape in [("A", (RANK, inputs)), ("B", (outputs, RANK))]:
                values = chance.standard_normal(shape, np.float32) / 100
                tensors[f"base_model.model.{name}.lora_{half}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return folder


async def rate(client: AsyncClient, names: Sequence[str | None], prompt: int, output: int) -> float:
    """Generated tokens a second."""
    prompts = [random.choices(range(1000, 48000), k=prompt) for _ in range(REQUESTS)]
    started = time.perf_counter()
    await asyncio.gather(
        *(
            client.generate(one, model=names[n % len(names)], max_tokens=output, ignore_eos=True)
            for n, one in enumerate(prompts)
        )
    )
    return REQUESTS * output / (time.perf_counter() - started)


async def measure(arguments: argparse.Namespace, weights: str, adapters: dict[str, str]) -> None:
    settings = {"model": arguments.model, "weights": weights, "workers": 1, "max_model_len": 1024}
    with contextlib.ExitStack() as stack:
        plain, tuned = (
            client_of(stack.enter_context(serving(**settings, kv_cache_size="1GiB", **more)))
            for more in ({}, {"lora_modules": json.dumps(adapters)})
        )
        cases: list[tuple[AsyncClient, Sequence[str | None]]]
        cases = [(plain, [None]), (tuned, [None]), (tuned, list(adapters))]
        for case in cases:
            await rate(*case, 8, 2)
        lengths = arguments.prompt, arguments.output
        rounds = [[await rate(*one, *lengths) for one in cases] for _ in range(arguments.rounds)]
        await asyncio.gather(plain.close(), tuned.close())
    base = statistics.median(one[0] for one in rounds)
    none, mixed = (statistics.median(one[n] / one[0] for one in rounds) for n in (1, 2))
    print(f"{weights}: {base:.0f} tokens/s; of that, {none:.2f} with none and {mixed:.2f} mixed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--output", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        adapters = {
            f"tuned-{n}": str(save_random_adapter(arguments.model, Path(folder, str(n)), n))
            for n in range(ADAPTERS)
        }
        for weights in arguments.weights:
            uvloop.run(measure(arguments, weights, adapters))


if __name__ == "__main__":
    main()
