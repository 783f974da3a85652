"""One linear layer in each stored type: its speed for one row and for many, and its size."""

import argparse
import os
import statistics
import time

import gguf
import numpy as np

from paddock.models.files.gguf.layout import QUANTIZED_TYPES
from paddock.models.files.layouts import Layout
from paddock.worker import _kernels
from paddock.worker._kernels import Activation, ActivationKind, Buffer, Encoding, Program, Runtime
from paddock.worker.backends import integers
from paddock.worker.backends.weights import NO_FLOATS, NO_ORDER, Part, Source, native_layout

# A run reads this much, so that no cache holds it.
BYTES = 160 << 20
PRODUCTS = 1 << 35  # or it stops after so many multiply-adds


def random_matrices(
    runtime: Runtime, name: str, outputs: int, inputs: int
) -> tuple[list[_kernels.Matrix], float]:
    """And the bytes that a file has for each. Without bit 6, any two are a finite f16."""
    kind = gguf.GGMLQuantizationType["I8" if name == "fp8" else name.upper()]
    weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    size = outputs * inputs // weights * block_bytes
    data = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8) & np.uint8(0xBF)
    layout = native_layout(Layout.of(name))
    part = Part(data, Encoding[name], outputs, NO_ORDER, integers.gguf_grid(name), 1, layout)
    if name == "fp8":
        part = part._replace(headers=np.ones((outputs, inputs // 128), np.float32).view(np.uint32))
    source = Source([part], inputs, layout, False, NO_FLOATS, NO_ORDER)
    return runtime.pack([source] * -(-BYTES // size)), size


def seconds_each(runtime: Runtime, matrices: list[_kernels.Matrix], rows: int) -> float:
    inputs, outputs = matrices[0].inputs, matrices[0].outputs
    used = matrices[: -(-PRODUCTS // (rows * inputs * outputs))]
    x, y = Buffer(runtime, rows, inputs), Buffer(runtime, rows, outputs)
    x.view()[:] = np.random.default_rng(0).standard_normal((rows, inputs), np.float32)
    program = Program(runtime, rows)
    times: list[float] = []
    for matrix in used:
        program.linear(x, matrix, Activation(ActivationKind.none, 0, 0), None, y)
    while len(times) < 3 or sum(times) < 0.15:
        start = time.perf_counter()
        program.run(range(rows), [])
        times.append(time.perf_counter() - start)
    return statistics.median(times) / len(used)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=[*QUANTIZED_TYPES, "fp8"])
    parser.add_argument("--rows", nargs="+", type=int, default=[16, 384])
    parser.add_argument("--shape", nargs=2, type=int, default=[14336, 4096], metavar=("OUT", "IN"))
    parser.add_argument("--instruction-set", default="auto")
    arguments = parser.parse_args()
    outputs, inputs = arguments.shape
    cpus = [[cpu] for cpu in sorted(os.sched_getaffinity(0))]

    columns = [f"{rows} rows, G multiply-adds/s" for rows in arguments.rows]
    print("| type | size over the file's | 1 row, GB/s of the file |", " | ".join(columns), "|")
    print("| --- " * (3 + len(columns)) + "|")
    for name in arguments.types:
        runtime = Runtime(arguments.instruction_set, cpus)
        runtime.pin_caller()
        matrices, size = random_matrices(runtime, name, outputs, inputs)
        cells = [
            f"{matrices[0].bits * outputs * inputs / 8 / size:.3f}",
            f"{size / seconds_each(runtime, matrices, 1) / 1e9:.1f}",
            *(
                f"{rows * outputs * inputs / seconds_each(runtime, matrices, rows) / 1e9:.0f}"
                for rows in arguments.rows
            ),
        ]
        print(f"| {name.upper()} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
