"""What a block of 16 tokens against one of 128 does, under two kinds of load and two caches."""

import argparse
import asyncio
import random
import re
import statistics
import time
from urllib.request import urlopen

import uvloop
from fleets import KV_BYTES_PER_TOKEN, MODEL, VOCAB_SIZE, client_of, send, serving

import paddock
from paddock.bench.workloads import Lengths, Workload, arrival_times
from paddock.own_server import OwnServer

WORKLOAD = Workload(48, 16, Lengths(16, 96), Lengths(16, 112), prefixes=2, prefix_tokens=200)
CACHE_TOKENS = {"roomy": 16384, "tight": 2560}
HEADINGS = (
    "load | cache | block | tokens/s | first token p99, s | whole request, s | KV in use | "
    "of that, empty | prefix hits | preemptions"
)
ROW = "{:.0f} | {:.1f} | {:.1f} | {:.0%} | {:.0%} | {:.0%} | {:.0f}"


async def measure(server: OwnServer, rate: float | None, seed: int) -> list[float]:
    tasks = WORKLOAD.tasks(VOCAB_SIZE, seed)
    at_once = len(tasks) if rate else WORKLOAD.concurrency
    running = asyncio.create_task(
        send(server, tasks, at_once, arrival_times(len(tasks), rate, 2, seed))
    )
    used = empty = total = 0
    async with client_of(server) as client:
        while not running.done():
            await asyncio.sleep(0.25)
            [worker] = (await client.status()).workers
            cache = worker.kv_cache
            used, empty = used + cache.used_blocks * cache.block_size, empty + cache.empty_slots
            total += cache.total_blocks * cache.block_size
    with urlopen(f"{server.http}/metrics") as reply:
        [preemptions] = re.findall(
            r"^paddock_preemptions_total\S+ (\S+)", reply.read().decode(), re.M
        )
    summary = running.result()
    return [
        summary["output_tokens_per_second"],
        summary["time_to_first_token_ms"]["p99"] / 1000,
        summary["latency_ms"]["mean"] / 1000,
        used / total,
        empty / used,
        worker.cached_tokens / worker.prompt_tokens,
        float(preemptions),
    ]


def compare_steps() -> None:
    """With nothing shared and room for all, two engines take the same steps in turns."""
    print("| context | a step with blocks of 16, ms | of 128, against that |\n| --- | --- | --- |")
    engines = [
        paddock.Engine(
            MODEL["model"],
            weights=MODEL["weights"],
            block_size=size,
            kv_cache_size="1GiB",
            prompt_lookup=False,
        )
        for size in (16, 128)
    ]
    for context in (128, 1024):
        prompts = [random.choices(range(1000, VOCAB_SIZE), k=context) for _ in range(16)]
        times: list[list[float]] = [[], []]
        for engine in engines:
            for prompt in prompts:
                engine.add_request(prompt, max_tokens=256, temperature=0, ignore_eos=True)
        while engines[0].has_unfinished_requests():
            for which in random.sample(range(2), 2):
                started = time.perf_counter()
                if len(engines[which].step()) == len(prompts):
                    times[which].append(time.perf_counter() - started)
        ratio = statistics.median(large / small for small, large in zip(*times, strict=False))
        print(f"| {context} | {statistics.median(times[0]) * 1e3:.1f} | {ratio - 1:+.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, help="Bursty arrivals, a second, not a closed loop.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", action="store_true", help="Time only the steps, in-process.")
    arguments = parser.parse_args()
    if arguments.steps:
        compare_steps()
        return
    print(f"| {HEADINGS} |\n" + "| --- " * 10 + "|")
    for name, tokens in CACHE_TOKENS.items():
        rows: dict[int, list[list[float]]] = {16: [], 128: []}
        for number in range(arguments.rounds):
            for size in sorted(rows, reverse=bool(number % 2)):
                with serving(
                    workers=1, block_size=size, kv_cache_size=tokens * KV_BYTES_PER_TOKEN
                ) as server:
                    rows[size].append(uvloop.run(measure(server, arguments.rate, number)))
        for size, runs in rows.items():
            figures = ROW.format(*map(statistics.median, zip(*runs, strict=True)))
            print(
                f"| {'bursty' if arguments.rate else 'closed'} | {name} | {size} | {figures} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
