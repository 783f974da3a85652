"""Throughput and memory while requests arrive ten times as fast as they can be served."""

import argparse
import asyncio
import random
import time
from collections import Counter

import psutil
import uvloop
from fleets import VOCAB_SIZE, client_of, send, serving

from paddock.bench.workloads import Lengths, Workload
from paddock.client import AsyncClient
from paddock.errors import RequestError
from paddock.own_server import OwnServer

WORKLOAD = Workload(192, 64, Lengths(32, 96), Lengths(32, 96))


async def flood(
    client: AsyncClient, rate: float, outcomes: Counter[str], waits: list[float]
) -> None:
    async def ask(prompt: list[int], tokens: int) -> None:
        started = time.perf_counter()
        try:
            async for _ in client.stream(prompt, max_tokens=tokens, temperature=0, ignore_eos=True):
                pass
            outcomes["completed"] += 1
        except RequestError as error:
            outcomes[error.code] += 1
            waits.append(time.perf_counter() - started)

    due = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        while True:
            due += random.expovariate(rate)
            await asyncio.sleep(due - time.perf_counter())
            prompt = random.choices(range(1000, 48000), k=random.randint(*WORKLOAD.prompt_tokens))
            group.create_task(ask(prompt, random.randint(*WORKLOAD.output_tokens)))


async def measure(server: OwnServer, minutes: int) -> None:
    peak = await send(server, WORKLOAD.tasks(VOCAB_SIZE, 0), WORKLOAD.concurrency)
    rate = 10 * peak["requests_per_second"]
    speed = peak["output_tokens_per_second"]
    print(f"A closed loop gives {speed:.0f} tokens/s. Sending {rate:.0f} requests/s.")
    print("| minute | tokens/s | queued | controller, MB | workers, MB |\n" + "| --- " * 5 + "|")
    outcomes, waits, controller = Counter[str](), list[float](), psutil.Process(server.pid)
    async with client_of(server) as client:
        flooding = asyncio.create_task(flood(client, rate, outcomes, waits))
        before = sum(worker.generated_tokens for worker in (await client.status()).workers)
        for minute in range(1, minutes + 1):
            await asyncio.sleep(60)
            status = await client.status()
            total = sum(worker.generated_tokens for worker in status.workers)
            workers = sum(one.memory_info().rss for one in controller.children())
            row = minute, (total - before) / 60, status.queued, controller.memory_info().rss / 1e6
            print("| {} | {:.0f} | {} | {:.0f} | {:.0f} |".format(*row, workers / 1e6), flush=True)
            before = total
        print(dict(outcomes), f"median refusal in {sorted(waits)[len(waits) // 2] * 1e3:.1f} ms")
        flooding.cancel()
        await asyncio.gather(flooding, return_exceptions=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    minutes = parser.parse_args().minutes
    with serving(kv_cache_size="256MiB", max_num_seqs=WORKLOAD.concurrency) as server:
        uvloop.run(measure(server, minutes))


if __name__ == "__main__":
    main()
