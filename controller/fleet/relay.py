"""Carries KV blocks from a worker to one on another host, since hosts open no port to each other.

The heir calls with a ticket for each part of a block. That goes down the donor's own stream, and
the answer comes up it.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any

import grpc

from paddock.contract.requests import RELAYED_BYTES
from paddock.controller.routing.worker import Worker
from paddock.proto import worker_pb2 as pb

Call = grpc.aio.ServicerContext[pb.ReadCacheRequest, pb.ReadCacheResponse]
Write = Callable[[pb.ConnectResponse], Coroutine[Any, Any, None]]

# This bounds the memory, and how long other work waits for the event loop.
_PARTS_AT_ONCE = 8
_SILENT_SECONDS = 2.0


class Relay:
    """To one donor, for as long as its stream lasts."""

    def __init__(self, worker: Worker, write: Write) -> None:
        self._worker, self._write = worker, write
        self._ids = itertools.count()
        self._awaited: dict[int, asyncio.Future[bytes]] = {}
        self._is_silent = False

    async def ask(self, query: pb.ReadCacheRequest) -> bytes:
        """Empty if it cannot say. One that has fallen silent is not asked until it answers."""
        if self._is_silent or not self._worker.donees:
            return b""
        query.id = next(self._ids)
        answer = self._awaited[query.id] = asyncio.Future[bytes]()
        try:
            async with asyncio.timeout(_SILENT_SECONDS):
                # Cancelling a write would spoil the stream.
                await asyncio.shield(self._write(pb.ConnectResponse(query=query)))
                return await answer
        except TimeoutError:
            self._is_silent = True
            return b""
        finally:
            self._awaited.pop(query.id, None)

    def take_answer(self, response: pb.ReadCacheResponse) -> None:
        self._is_silent = False
        if (answer := self._awaited.pop(response.id, None)) and not answer.done():
            answer.set_result(response.data)

    def close(self) -> None:
        for number in list(self._awaited):
            self.take_answer(pb.ReadCacheResponse(id=number))
        self._is_silent = True


class Relays:
    """Of one fleet, by ticket."""

    def __init__(self) -> None:
        self.open: dict[str, Relay] = {}
        self.room = asyncio.Semaphore(_PARTS_AT_ONCE)

    @contextlib.contextmanager
    def to(self, worker: Worker, write: Write) -> Iterator[Relay]:
        ticket = worker.ticket = secrets.token_hex(16)
        self.open[ticket] = Relay(worker, write)
        try:
            yield self.open[ticket]
        finally:
            self.open.pop(ticket).close()


async def read_cache(
    query: pb.ReadCacheRequest, call: Call, fleets: Iterable[Relays]
) -> pb.ReadCacheResponse:
    relays = next((one for one in fleets if query.ticket in one.open), None)
    if relays is None or not query.keys or query.size > RELAYED_BYTES:
        return pb.ReadCacheResponse()
    relay, room = relays.open[query.ticket], relays.room
    if query.size:  # a lookup is small, and its worker does not wait long for it
        await room.acquire()
        # By then the answer has been sent, so a slow heir cannot make them pile up.
        call.add_done_callback(lambda _: room.release())  # type: ignore[arg-type]
    return pb.ReadCacheResponse(data=await relay.ask(query))
