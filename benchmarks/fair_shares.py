"""One key's time to first token on a full server, and while another key floods it."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import uvloop
from contenders import free_port, paddock_command, serving
from fleets import MODEL

from paddock.clients.client import AsyncClient
from paddock.contract.errors import RequestError

SLOTS, QUEUE = 16, 256


async def ask(client: AsyncClient, priority: int = 0) -> float:
    """Seconds to the first token."""
    prompt, tokens = random.choices(range(1000, 48000), k=64), random.randint(32, 96)
    started = time.perf_counter()
    pieces = client.stream(prompt, max_tokens=tokens, ignore_eos=True, priority=priority)
    return min([time.perf_counter() async for _ in pieces]) - started


async def probe(client: AsyncClient, seconds: float) -> list[float]:
    await asyncio.sleep(3)  # for the other key's load to settle
    waits, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        waits.append(await ask(client))
    return waits


async def measure(address: str, seconds: float) -> None:
    busy, quiet = (AsyncClient(address, api_key=key) for key in ("busy-key", "quiet-key"))
    tasks, served, refused = set[asyncio.Task[None]](), 0, 0

    async def keep_a_slot_full() -> None:
        nonlocal served
        while True:
            await ask(busy)
            served += 1

    async def try_one() -> None:
        nonlocal refused
        try:
            await ask(busy, priority=-100)
        except RequestError:
            refused += 1

    async def flood(rate: float) -> None:
        due = time.perf_counter()
        while due := due + random.expovariate(rate):
            await asyncio.sleep(due - time.perf_counter())
            tasks.add(asyncio.create_task(try_one()))

    async def stop() -> None:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    started = time.perf_counter()
    tasks |= {asyncio.create_task(keep_a_slot_full()) for _ in range(SLOTS)}
    full = await probe(quiet, seconds)
    capacity = (served + len(full)) / (time.perf_counter() - started)
    await stop()
    tasks.add(asyncio.create_task(flood(10 * capacity)))
    flooded = await probe(quiet, seconds)
    await stop()
    print(f"It serves {capacity:.1f} requests a second, and refused {refused} of the flood's.")
    for name, waits in ("full", full), ("flooded", flooded):
        median, worst = statistics.median(waits), max(waits)
        print(f"{name}: median {median:.2f} s, worst {worst:.2f} s, of {len(waits)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="of each phase")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys")).write_text("busy-key name=busy\nquiet-key name=quiet\n")
        http, grpc = str(free_port()), free_port()
        flags = f"--weights int4 --workers 1 --max-num-seqs {SLOTS} --max-queued {QUEUE}".split()
        flags += ["--grpc-port", str(grpc), "--api-key-file", str(keys)]
        with serving(paddock_command(MODEL["model"], http, *flags), http):
            uvloop.run(measure(f"127.0.0.1:{grpc}", seconds))


if __name__ == "__main__":
    main()
