"""Routing by cost against round-robin, and two workers against two separate servers."""

import argparse
import asyncio
import contextlib
import os
import statistics
from collections.abc import Callable, Coroutine
from dataclasses import replace

import uvloop
from fleets import KV_BYTES_PER_TOKEN, VOCAB_SIZE, send, serving

from paddock.bench.workloads import Lengths, Task, Workload

CPUS = sorted(os.sched_getaffinity(0))[:2]
# Eight prefixes make 4,096 tokens, and a worker's cache holds 3,072.
SHARED = Workload(64, 6, Lengths(16, 16), Lengths(16, 16), prefixes=8, prefix_tokens=512)
TIGHT = 3072 * KV_BYTES_PER_TOKEN
UNSHARED = Workload(48, 16, Lengths(16, 80), Lengths(16, 80))

Contender = Callable[[list[Task], int], Coroutine[None, None, float]]


def start(stack: contextlib.ExitStack, *fleets: dict[str, object]) -> Contender:
    """With several, each gets an equal share of the requests, and their speeds are added."""
    servers = [stack.enter_context(serving(**settings)) for settings in fleets]

    async def run(tasks: list[Task], at_once: int) -> float:
        count = len(servers)
        shares = (send(one, tasks[n::count], at_once // count) for n, one in enumerate(servers))
        return sum(float(one["output_tokens_per_second"]) for one in await asyncio.gather(*shares))

    return run


def compare(workload: Workload, contenders: dict[str, Contender], rounds: int) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    # Shared prefixes stay, so the first round only fills the caches.
    tasks = replace(workload, requests=workload.requests * (rounds + 1)).tasks(VOCAB_SIZE, 0)
    for number in range(rounds + 1):
        part = tasks[number :: rounds + 1][: None if number else workload.requests // 3]
        for name in sorted(contenders, reverse=bool(number % 2)):
            speed = uvloop.run(contenders[name](part, workload.concurrency))
            speeds[name] += [speed] if number else []
    for name, own in speeds.items():
        ratios = [ours / its for ours, its in zip(speeds["cost"], own, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(own):.1f} | {spread} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["shared", "unshared"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    is_shared = arguments.workload == "shared"
    cache: dict[str, object] = {"kv_cache_size": TIGHT if is_shared else "256MiB"}
    pair = cache | {"workers": 2, "cpuset": ",".join(map(str, CPUS))}
    print("| routing | output tokens/s | cost routing, times that |\n| --- | --- | --- |")
    with contextlib.ExitStack() as stack:
        contenders = {
            name: start(stack, pair | {"routing": name}) for name in ("cost", "round-robin")
        }
        if not is_shared:
            contenders["two servers"] = start(stack, *(cache | {"cpuset": cpu} for cpu in CPUS))
        compare(SHARED if is_shared else UNSHARED, contenders, arguments.rounds)


if __name__ == "__main__":
    main()
