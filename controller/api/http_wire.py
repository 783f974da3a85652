"""Lets a stream write a token straight to its socket, past the layers of ASGI."""

import asyncio
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SCOPE_KEY = "paddock.wire"


class Wire:
    __slots__ = ("_write", "is_clear")

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_clear = True  # open, and with room in its buffer
        self._write = transport.write

    def send_chunk(self, text: str) -> None:
        """For a response that has begun with chunked encoding. The text must be ASCII."""
        if text:  # an empty chunk would end the response
            try:
                self._write(f"{len(text):x}\r\n{text}\r\n".encode())
            except RuntimeError:  # it has closed, and the news is on its way
                self.is_clear = False


def wire_of(scope: Scope) -> Wire:
    return cast(Wire, scope[_SCOPE_KEY])


class WiredProtocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wire = Wire(transport)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(Scope, self.scope)[_SCOPE_KEY] = self._wire

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wire.is_clear = False

    def resume_writing(self) -> None:
        super().resume_writing()
        self._wire.is_clear = True

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._wire.is_clear = False
