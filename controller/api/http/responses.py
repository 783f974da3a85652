"""Sends a reply over HTTP, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paddock.contract.errors import RequestError
from paddock.controller.api.http.connection import Connection, connection_of
from paddock.controller.api.http.json_writer import Items, write_json
from paddock.controller.event_loop import in_turn
from paddock.controller.requests.outputs.generation import Generation
from paddock.controller.requests.request import Delta

Json = dict[str, Any]
Events = Iterable[str]  # their text, in deltas

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_PART_SIZE = 32 << 10


def event(data: Json, name: str = "") -> Iterator[str]:
    yield f"event: {name}\ndata: " if name else "data: "
    # Some clients split a stream at U+2028 and its like, as well as at newlines.
    yield from write_json(data, ascii_only=True)
    yield "\n\n"


class Reply(ABC):
    """One API's shape for a generation."""

    counts_as_it_goes = False

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def opening(self) -> Events: ...

    @abstractmethod
    def events(self, delta: Delta) -> Events: ...

    @abstractmethod
    def keep_alive(self) -> Events:
        """A real event, since some clients do not count a comment."""

    @abstractmethod
    def closing(self) -> Events: ...

    @abstractmethod
    def failure(self, error: RequestError) -> Events: ...


class JsonResponse(Response):
    """Its content may have the lazy parts of `json_writer`."""

    def __init__(self, content: Json | Items) -> None:
        super().__init__()
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parts = _parts(write_json(self._content))
        first, second = next(parts), next(parts, None)
        headers = [(b"content-type", b"application/json")]
        if second is None:
            headers.append((b"content-length", b"%d" % len(first)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if second is not None:
            await _send_parts(send, chain([first, second], parts))
        await send({"type": "http.response.body", "body": first if second is None else b""})


class GenerationResponse(Response):
    """Runs the generation. A client that goes away interrupts its call."""

    def __init__(self, generation: Generation, reply: Reply, is_streamed: bool) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply
        self._is_streamed = is_streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation:
            if self._is_streamed:
                await self._stream(send, connection_of(scope))
            else:
                whole = self._reply.whole(await self._generation.whole())
                await JsonResponse(whole)(scope, receive, send)

    async def _stream(self, send: Send, connection: Connection) -> None:
        generation, reply = self._generation, self._reply

        def send_at_once(delta: Delta) -> bool:
            if is_clear := connection.is_clear:
                connection.send_chunk("".join(reply.events(delta)))
            return is_clear

        def events(deltas: list[Delta]) -> Iterator[str]:
            for delta in deltas:
                generation.count(delta)
                yield from reply.events(delta)
            if generation.is_finished:
                yield from reply.closing()

        # The status waits for the first delta, so that a request that fails early gets a true one.
        deltas = await generation.read()
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        texts: Events = chain(reply.opening(), events(deltas))
        while True:
            if not await _send_parts(send, _parts(texts)):
                await _send_parts(send, _parts(reply.keep_alive()))
            if generation.is_finished:
                break
            # The first delta is timed as it is read, and usage in a chunk counts that chunk.
            if generation.first_output_at and not reply.counts_as_it_goes:
                generation.shortcut = send_at_once
            try:
                texts = events(await generation.read())
            except RequestError as error:
                await _send_parts(send, _parts(reply.failure(error)))
                break
        await send({"type": "http.response.body"})


def _parts(texts: Iterable[str]) -> Iterator[bytes]:
    part, size = [], 0
    for text in texts:
        part.append(text)
        if (size := size + len(text)) >= _PART_SIZE:
            yield "".join(part).encode()
            part, size = [], 0
    if size:
        yield "".join(part).encode()


async def _send_parts(send: Send, parts: Iterator[bytes]) -> bool:
    """Returns whether there were any."""
    has_any = bool(part := next(parts, b""))
    while part:
        await send({"type": "http.response.body", "body": part, "more_body": True})
        following = partial(next, parts, b"")
        part = await in_turn(following) if len(part) >= _PART_SIZE else following()
    return has_any
