"""Counts turns of the loop, since each is long when the controller is busy."""

import asyncio
import itertools
import subprocess
import sys
import time

import pytest

from paddock.controller import event_loop

BUSY_LOOP = """
import asyncio, time, grpc
from paddock.controller import event_loop

async def main():
    async def echo(request, context):
        return request

    handlers = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    turn, waits = 0, []

    async def busy():
        nonlocal turn
        while True:
            turn += 1
            time.sleep(0.002)
            await asyncio.sleep(0)

    async def caller(channel):
        for _ in range(100):
            began = turn
            await channel.unary_unary("/test/Echo")(b"")
            waits.append(turn - began)

    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        await channel.channel_ready()
        working = asyncio.create_task(busy())
        await asyncio.gather(*(caller(channel) for _ in range(4)))
        working.cancel()
    await server.stop(None)
    print(max(waits))

event_loop.run(main())
"""


def test_grpc_calls_do_not_fall_behind_a_busy_loop():
    """In a process of its own, since gRPC has one poller for all of a process's loops."""
    turns = subprocess.check_output([sys.executable, "-c", BUSY_LOOP], timeout=120)
    assert int(turns) < 120


def test_long_slices_never_run_in_one_turn():
    happened = []

    def long_slice():
        time.sleep(0.005)
        happened.append("slice")

    async def work():
        for _ in range(5):
            await event_loop.in_turn(long_slice)

    async def main():
        workers = asyncio.gather(*(work() for _ in range(8)))
        while not workers.done():
            happened.append("turn")
            await asyncio.sleep(0)

    event_loop.run(main())
    assert happened.count("slice") == 40
    assert ("slice", "slice") not in itertools.pairwise(happened)


def test_a_slice_that_fails_or_is_given_up_stops_no_other():
    ran = []

    async def main():
        given_up = asyncio.create_task(event_loop.in_turn(lambda: ran.append("given up")))
        await asyncio.sleep(0)
        given_up.cancel()
        with pytest.raises(ZeroDivisionError):
            await event_loop.in_turn(lambda: 1 / 0)
        await event_loop.in_turn(lambda: ran.append("last"))

    event_loop.run(main())
    assert ran == ["last"]
