"""Times the engine's steps in-process, beside what the hardware can do at best."""

import argparse
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from paddock.checkpoint import Checkpoint, sizes
from paddock.checkpoint.locate import locate
from paddock.proto import worker_pb2 as pb
from paddock.worker.engine.engine import Engine
from paddock.worker.loading import load_engine

CPUS = sorted(os.sched_getaffinity(0))
BUDGET = 256


def measure_limits() -> tuple[float, float]:
    """Memory bandwidth in GB/s, and f32 GFLOP/s."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        source = Path(__file__).with_name("limits.cpp")
        subprocess.run(["c++", *flags, source, "-o", f"{scratch}/limits"], check=True)
        bandwidth, flops = subprocess.check_output([f"{scratch}/limits"]).split()
    return float(bandwidth), float(flops)


def make_engine(folder: Path, weights: str, tokens: int, isa: str = "auto", kv: str = "f16") -> Engine:
    load = pb.Load(
        model_path=str(folder),
        backend="native",
        weights=weights,
        kv_format=kv,
        instruction_set=isa,
        block_size=16,
        blocks=tokens // 16,
        max_model_len=tokens,
        token_budget=BUDGET,
        max_sequences=BUDGET,
    )
    return load_engine(load, [[cpu] for cpu in CPUS])


def time_steps(engine: Engine, sequences: int, context: int, steps: int = 24) -> tuple[float, float]:
    """Seconds to prefill the sequences, and the median seconds of a step that decodes them."""
    for number in range(sequences):
        prompt = random.choices(range(1000, 30000), k=context)
        sampling = pb.Sampling(top_p=1)
        engine.add(pb.Request(id=number, prompt=prompt, max_tokens=128, sampling=sampling))
    started = time.perf_counter()
    while len(engine.step().updates) < sequences:
        pass
    prefill, times = time.perf_counter() - started, []
    for _ in range(steps):
        started = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - started)
    for number in range(sequences):
        engine.abort(number)
    os.sched_setaffinity(0, CPUS)  # the engine pinned this thread, and children would inherit that
    return prefill, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--instruction-set", default="auto")
    parser.add_argument("--kv-cache-dtype", default="f16")
    arguments = parser.parse_args()
    folder = locate(arguments.model)
    config = Checkpoint.open(folder).config

    print("| weights | 1 token, ms | GB/s | of bandwidth | 16 tokens, ms | prefill, tokens/s |", end="")
    print(" GOP/s | of the f32 peak |\n" + "| --- " * 8 + "|")
    for weights in arguments.weights:
        bandwidth, peak = measure_limits()
        engine = make_engine(folder, weights, 8192, arguments.instruction_set, arguments.kv_cache_dtype)
        _, one = time_steps(engine, 1, 128, steps=64)
        prefill, sixteen = time_steps(engine, 16, 128)
        cache = 160 * sizes.kv_bytes_per_token(config, arguments.kv_cache_dtype)
        read = (sizes.weight_bytes(config, weights) + cache) / one / 1e9
        in_layers = sizes.parameter_count(config) - sizes.vocabulary_parameters(config)
        speed = 16 * 128 / prefill
        operations = 2 * in_layers * speed / 1e9
        print(
            f"| {weights} | {one * 1e3:.1f} | {read:.1f} | {read / bandwidth:.0%} of {bandwidth:.1f} "
            f"| {sixteen * 1e3:.1f} | {speed:.0f} | {operations:.0f} "
            f"| {operations / peak:.0%} of {peak:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
