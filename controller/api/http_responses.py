"""Sends a generation over HTTP, whole or as server-sent events."""

import asyncio
import json
from abc import ABC, abstractmethod
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from paddock.controller.api.http_errors import error_response
from paddock.controller.api.http_wire import Wire, wire_of
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.request import Piece
from paddock.errors import RequestError

Json = dict[str, Any]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"transfer-encoding", b"chunked"),
    (b"x-accel-buffering", b"no"),
]
# ASCII only: some clients split a stream at U+2028 and its like, as well as at newlines.
to_json = json.JSONEncoder(separators=(",", ":")).encode


class Reply(ABC):
    """One API's shape for a generation. What returns text returns server-sent events."""

    counts_as_it_goes = False

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Json: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, piece: Piece) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str:
        """A real event, since some clients do not count a comment."""

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: RequestError) -> str: ...


async def watch_client(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.deliver(RequestError("the client went away", "CANCELLED"))


class GenerationResponse(Response):
    """Runs the generation for as long as its client stays connected."""

    def __init__(self, generation: Generation, reply: Reply, is_streamed: bool) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply
        self._is_streamed = is_streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(watch_client(receive, self._generation))
        try:
            with self._generation:
                if self._is_streamed:
                    await self._stream(send, wire_of(scope))
                else:
                    whole = self._reply.whole(await self._generation.whole())
                    await JSONResponse(whole)(scope, receive, send)
        except RequestError as error:
            await error_response(error, scope["path"])(scope, receive, send)
        finally:
            watcher.cancel()

    async def _stream(self, send: Send, wire: Wire) -> None:
        generation, reply = self._generation, self._reply

        def send_at_once(piece: Piece) -> bool:
            if is_clear := wire.is_clear:
                wire.send_chunk(reply.events(piece))
            return is_clear

        # The status waits for the first piece, so that a request that fails early gets a true one.
        pieces = await generation.read()
        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        text = reply.opening()
        while True:
            for piece in pieces:
                generation.count(piece)
                text += reply.events(piece)
            if generation.is_finished:
                text += reply.closing()
                break
            body = (text or reply.keep_alive()).encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})
            # The first piece is timed as it is read, and usage in a chunk counts that chunk.
            if generation.first_token_at and not reply.counts_as_it_goes:
                generation.shortcut = send_at_once
            try:
                text, pieces = "", await generation.read()
            except RequestError as error:
                text = reply.failure(error)
                break
        await send({"type": "http.response.body", "body": text.encode()})
