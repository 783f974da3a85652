"""The sampler's time for rows of random logits, by vocabulary and kind of draw."""

import argparse
import os
import statistics
import timeit

import numpy as np

from paddock.contract.sampling import SamplingParams
from paddock.worker._kernels import Runtime, Sampling

# With the number of log-probabilities, if any.
DRAWS = {
    "greedy": (SamplingParams(0), -1),
    "temperature": (SamplingParams(1), -1),
    "top-k 50": (SamplingParams(1, top_k=50), -1),
    "top-p 0.95": (SamplingParams(1, top_p=0.95), -1),
    "greedy, 5 logprobs": (SamplingParams(0), 5),
}


def microseconds(runtime: Runtime, rows: int, vocabulary: int, spread: float, draw: str) -> float:
    chance, (params, top) = np.random.default_rng(0), DRAWS[draw]
    logits = chance.normal(0, spread, (rows, vocabulary)).astype(np.float32)
    requests = [(Sampling(params), chance.random(), -1, top, None) for _ in range(rows)]
    times = timeit.repeat(lambda: runtime.sample(logits, requests), number=1, repeat=51)
    return 1e6 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabularies", nargs="+", type=int, default=[49_152, 151_936, 262_144])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--spread", type=float, default=3, help="the logits' standard deviation")
    arguments = parser.parse_args()
    runtime = Runtime("auto", [[cpu] for cpu in sorted(os.sched_getaffinity(0))])
    runtime.pin_caller()
    print("| vocabulary | rows |", *(f"{draw}, µs |" for draw in DRAWS))
    print("| --- " * (2 + len(DRAWS)) + "|")
    for vocabulary in arguments.vocabularies:
        for rows in arguments.rows:
            times = (microseconds(runtime, rows, vocabulary, arguments.spread, d) for d in DRAWS)
            print(f"| {vocabulary:,} | {rows} |", *(f"{time:,.0f} |" for time in times), flush=True)


if __name__ == "__main__":
    main()
