"""Times the engine's steps in-process, beside what the hardware can do at best."""

import argparse
import os
import random
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from limits import Probe, probing
from paddock.affinity import Placement
from paddock.contract.engine_config import EngineConfig
from paddock.contract.requests import EngineRequest, Generate
from paddock.contract.sampling import SamplingParams
from paddock.contract.supervision import ModelAddress
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub.locate import locate
from paddock.models.graph.cache import CacheSpec
from paddock.models.graph.measure import bytes_read, products
from paddock.worker.engine.engine import Engine
from paddock.worker.loading import load_engine

CPUS = sorted(os.sched_getaffinity(0))
BUDGET = 256


class Times(NamedTuple):
    prefill: float
    step: float  # the median, in decode
    python_share: float


def unpin() -> None:
    """An engine pins the thread that made it, and a child process would inherit that."""
    os.sched_setaffinity(0, CPUS)


def make_engine(
    folder: Path,
    weights: str,
    tokens: int,
    isa: str = "auto",
    kv: Any = "f16",
    reuses: bool = False,
    teams: int = 1,
) -> Engine:
    config = EngineConfig(
        weights=weights,
        kv_cache_dtype=kv,
        instruction_set=isa,
        blocks=tokens // 16,
        max_model_len=tokens,
        max_num_batched_tokens=BUDGET,
        enable_prefix_caching=reuses,
        target_token_gap=0,
        prompt_lookup=False,
    )
    edges = [len(CPUS) * team // teams for team in range(teams + 1)]
    placement = Placement.of_threads(*([[cpu] for cpu in CPUS[a:b]] for a, b in pairwise(edges)))
    return load_engine(config, [ModelAddress(str(folder))], placement)


def bytes_a_token(folder: Path, weights: str) -> int:
    """Of the weights. A token reads only its own experts, and one row of the embedding."""
    graph = Checkpoint.open(folder).graph_in(weights)
    return bytes_read(graph.body, graph.logits or graph.features)


class Timed:
    """Adds up the time that is spent inside an engine's native calls."""

    def __init__(self, engine: Engine, with_sampler: bool = True) -> None:
        self.seconds = 0.0
        self._wrap(engine.backend, "forward")
        self._wrap(engine.backend, "logits")
        if with_sampler:
            self._wrap(engine.sampler, "sample")

    def _wrap(self, owner: object, name: str) -> None:
        call = getattr(owner, name)

        def timed(*arguments: object) -> object:
            started = time.perf_counter()
            result = call(*arguments)
            self.seconds += time.perf_counter() - started
            return result

        setattr(owner, name, timed)


def time_prefill(engine: Engine, sequences: int, context: int, temperature: float = 0) -> float:
    for number in range(sequences):
        prompt = random.choices(range(1000, 30000), k=context)
        engine.add(EngineRequest(number, prompt, Generate(128, SamplingParams(temperature))))
    started = time.perf_counter()
    while len(engine.step().outputs) < sequences:
        pass
    return time.perf_counter() - started


def time_step(engine: Engine) -> float:
    started = time.perf_counter()
    engine.step()
    return time.perf_counter() - started


def time_steps(engine: Engine, sequences: int, context: int, steps: int = 24) -> Times:
    prefill, native = time_prefill(engine, sequences, context), Timed(engine)
    times = [time_step(engine) for _ in range(steps)]
    for number in range(sequences):
        engine.abort(number)
    return Times(prefill, statistics.median(times), 1 - native.seconds / sum(times))


def time_against_bandwidth(
    engine: Engine, probe: Probe, read: int, context: int, temperature: float = 0
) -> list[float]:
    """One sequence's step in ms, its share of the bandwidth, and that in GB/s.

    The host's bandwidth moves from second to second, so they take short turns.
    """
    time_prefill(engine, 1, context, temperature)
    turns = []
    for _ in range(24):
        bandwidth = probe("bandwidth")
        engine.step()  # its threads have gone to sleep
        step = statistics.mean(time_step(engine) for _ in range(4))
        turns.append((step * 1e3, read / step / bandwidth / 1e9, bandwidth))
    engine.abort(0)
    return list(map(statistics.median, zip(*turns, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--instruction-set", default="auto")
    parser.add_argument("--kv-cache-dtype", default="f16")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = locate(arguments.model)
    graph = Checkpoint.open(folder).graph

    print("| weights | 1 token, ms | of the bandwidth, GB/s | 16 tokens, ms | in Python |", end="")
    print(" prefill, tokens/s | of the f32 peak, GFLOP/s |\n" + "| --- " * 7 + "|")
    isa, kv = arguments.instruction_set, arguments.kv_cache_dtype
    in_layers = products(graph.body, graph.features)
    row = "| {} | {:.1f} | {:.0%} of {:.0f} | {:.1f} | {:.1%} | {:.0f} | {:.0%} of {:.0f} |"
    with probing() as probe:
        for weights in arguments.weights:
            read = (
                bytes_a_token(folder, weights) + 188 * CacheSpec.of(graph, kv, 16).block_bytes // 16
            )
            rounds = []
            for _ in range(arguments.rounds):
                engine = make_engine(folder, weights, 8192, isa, kv)
                one = time_against_bandwidth(engine, probe, read, 128)
                peak = statistics.median(probe("flops") for _ in range(5))
                prefill, sixteen, python = time_steps(engine, 16, 64)
                speed = 16 * 64 / prefill
                share = 2 * in_layers * speed / peak / 1e9
                rounds.append([*one, sixteen * 1e3, python, speed, share, peak])
            medians = map(statistics.median, zip(*rounds, strict=True))
            print(row.format(weights, *medians), flush=True)


if __name__ == "__main__":
    main()
