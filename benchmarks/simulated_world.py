"""The workers and the clients around the controller that controller_cost.py measures.

It reads one line of JSON with the ports, and then a worker's secret on each further line.
Any lines after those say how many controllers the workers serve from then on.
"""

import asyncio
import json
import random
import sys
from typing import Any

import grpc
import uvloop

from paddock.contract import wire
from paddock.contract.block_hash import extend_hashes
from paddock.contract.outputs import CacheEvents, EngineStats, RequestOutput, StepOutput
from paddock.contract.requests import EngineRequest, Generate
from paddock.proto import worker_pb2 as pb
from paddock.proto.worker_pb2_grpc import WorkerServiceStub

WORDS = ["the", "river", "harbour", "bread", "rises", "because", "of", "yeast", "and", "stone"]
SYSTEM_PROMPTS = [" ".join(random.choices(WORDS, k=100)) for _ in range(200)]


async def work(address: str, token: str, orders: dict[str, Any]) -> None:
    """Gives every sequence one random token a step.

    Of other controllers, one hears only through a worker: of their blocks and their load.
    """
    channel = grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
    stream: Any = WorkerServiceStub(channel).Connect()
    await stream.write(pb.ConnectRequest(hello=pb.Hello(version=wire.VERSION, token=token)))
    arrived: list[EngineRequest] = []
    running: dict[int, range] = {}  # the positions that are still to come

    async def listen() -> None:
        while message := await stream.read():
            arrived.extend(wire.decode_work(message.work).requests)

    listening, progress = asyncio.create_task(listen()), 0
    await asyncio.sleep(random.random() * orders["step_seconds"])
    while not listening.done():
        progress, controllers = progress + 1, orders.get("controllers", 1)
        step = StepOutput(admitted=[request.id for request in arrived])
        gained: list[bytes] = []
        while arrived:
            request, hashes = arrived.pop(), list[bytes]()
            assert isinstance(request.task, Generate)
            extend_hashes(hashes, request.prompt, 16, request.namespace)
            gained += hashes
            gained += (random.randbytes(len(one)) for one in hashes * (controllers - 1))
            running[request.id] = range(
                len(request.prompt), len(request.prompt) + request.task.max_tokens
            )
        for number, left in list(running.items()):
            step.outputs.append(RequestOutput(number, 0, left[0], [random.randrange(20, 49000)]))
            running[number] = left[1:]
            if len(left) == 1:
                step.outputs[-1].finish = "length"
                del running[number]
        step.blocks, count = CacheEvents(gained=gained), len(running)
        step.stats = EngineStats(
            count, used_blocks=count, progress=progress, least_seconds=0.02, token_seconds=0.002
        )
        step.stats = step.stats._replace(controllers=controllers, foreign=count * (controllers - 1))
        await stream.write(pb.ConnectRequest(step=wire.encode_step(step)))
        await asyncio.sleep(orders["step_seconds"])


class Chatter(asyncio.Protocol):
    """Streams one chat after another, and reads no more of them than it must."""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._ask(random.randint(1, 384))

    def data_received(self, data: bytes) -> None:
        if data.endswith(b"0\r\n\r\n"):
            self._ask(random.randint(128, 384))

    def _ask(self, tokens: int) -> None:
        messages = [
            {"role": "system", "content": random.choice(SYSTEM_PROMPTS)},
            {"role": "user", "content": " ".join(random.choices(WORDS, k=40))},
        ]
        body = json.dumps({"messages": messages, "max_tokens": tokens, "stream": True})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
        self._transport.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())


async def main() -> None:
    orders, loop = json.loads(sys.stdin.readline()), asyncio.get_running_loop()
    secrets = [json.loads(sys.stdin.readline()) for _ in range(orders["workers"])]
    workers = asyncio.gather(*(work(at, token, orders) for at, token in secrets))
    await asyncio.sleep(2)
    for _ in range(orders["streams"]):
        await loop.create_connection(Chatter, "127.0.0.1", orders["http_port"])
    while line := await asyncio.to_thread(sys.stdin.readline):
        orders["controllers"] = int(line)
    workers.cancel()


if __name__ == "__main__":
    uvloop.run(main())
