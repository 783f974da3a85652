"""How fast each kind of checkpoint loads from the page cache, packing included."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from random_checkpoints import QUANTIZATIONS, write_gguf, write_safetensors
from steps import make_engine

from paddock.doctor.random_models import LLAMA_3_8B
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.gguf.layout import QUANTIZED_TYPES
from paddock.models.files.hub.locate import locate

# The vocabulary is cut to the share that it has of a whole 8B model.
CONFIG = LLAMA_3_8B | {"num_hidden_layers": 2, "vocab_size": 8192}
GGUF_TYPES = ["Q4_K_M", "Q5_K_M", *(name.upper() for name in QUANTIZED_TYPES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", default=["f16", *QUANTIZATIONS, *GGUF_TYPES])
    arguments = parser.parse_args()
    print("| checkpoint | in memory | file, MB | seconds | GB/s |\n" + "| --- " * 5 + "|")
    for form in arguments.forms:
        with tempfile.TemporaryDirectory() as scratch:
            if form in GGUF_TYPES:
                folder = locate(str(write_gguf(Path(scratch, "model.gguf"), CONFIG, form)))
            else:
                folder = write_safetensors(Path(scratch), CONFIG, form)
            size = sum(file.stat().st_size for file in Path(scratch).iterdir())
            own = Checkpoint.open(folder).stored_format
            for weights in [own, "int8", "int4"] if form == "f16" else [own]:
                seconds = statistics.median(time_loading(folder, weights) for _ in range(5))
                row = f"| {form} | {weights} | {size / 1e6:.0f} | {seconds:.2f} |"
                print(row, f"{size / seconds / 1e9:.2f} |", flush=True)


def time_loading(folder: Path, weights: str) -> float:
    started = time.perf_counter()
    engine = make_engine(folder, weights, 256)
    seconds = time.perf_counter() - started
    del engine
    return seconds


if __name__ == "__main__":
    main()
