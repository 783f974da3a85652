"""Prefill and decode at a context of 4,096, on random weights with an 8B model's layer shapes."""

import argparse
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from contenders import CORES, GGUF, PEERS, models_folder
from steps import make_engine, time_steps, unpin

from paddock.doctor.random_models import LLAMA_3_8B
from paddock.models.files.hub.locate import locate

CONTEXT, DECODED = 4096, 32
SHAPES: dict[str, Any] = LLAMA_3_8B | {
    "num_hidden_layers": 4,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
}


def make_models(folder: Path) -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**SHAPES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(folder / "original")
    for file in locate("HuggingFaceTB/SmolLM2-360M-Instruct").glob("tokenizer*.json"):
        shutil.copy(file, folder / "original")
    whole = folder / "bf16.gguf"
    convert = [PEERS / "venv/bin/python", PEERS / "llama.cpp/convert_hf_to_gguf.py"]
    commands: list[list[str | Path]] = [
        [*convert, folder / "original", "--outtype", "bf16", "--outfile", whole],
        *([PEERS / "bin/llama-quantize", whole, folder / f"{q}.gguf", q] for q in ("q8_0", "q4_0")),
    ]
    for command in commands:
        subprocess.run(command, check=True, capture_output=True)


def time_llama_cpp(gguf: Path, context: int = CONTEXT) -> tuple[float, float]:
    """Tokens a second in prefill and in decode."""
    unpin()
    flags = f"-c 8192 -t {CORES} -npp {context} -ntg {DECODED} -npl 1 --output-format jsonl"
    command: list[str | Path] = [PEERS / "bin/llama-batched-bench", "-m", gguf]
    printed = subprocess.run([*command, *flags.split()], check=True, capture_output=True, text=True)
    result = json.loads(next(line for line in printed.stdout.splitlines() if line.startswith("{")))
    return result["speed_pp"], result["speed_tg"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="*", default=list(GGUF))
    parser.add_argument("--instruction-set", default="auto")
    arguments = parser.parse_args()
    folder = models_folder("random-8b-shapes")
    if not (folder / "q4_0.gguf").exists():
        make_models(folder)

    print("| weights | prefill: Paddock | llama.cpp | decode: Paddock | llama.cpp |")
    print("| --- " * 5 + "|")
    for weights in arguments.weights:
        engine = make_engine(folder / "original", weights, 8192, arguments.instruction_set)
        prefill, step, _ = time_steps(engine, 1, CONTEXT, DECODED)
        their_prefill, their_decode = time_llama_cpp(folder / f"{GGUF[weights]}.gguf")
        speeds = CONTEXT / prefill, their_prefill, 1 / step, their_decode
        print(f"| {weights} |", *(f"{speed:.1f} |" for speed in speeds), flush=True)


if __name__ == "__main__":
    main()
