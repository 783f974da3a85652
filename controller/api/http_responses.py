"""Sends a generation over HTTP, whole or as server-sent events, and errors in OpenAI's form."""

import asyncio
import json
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from paddock.controller.api.openai_replies import Reply
from paddock.controller.api.openai_requests import Body
from paddock.controller.generation.generation import Generation
from paddock.errors import RequestError

_STATUS_AND_CODE = {
    "INVALID_ARGUMENT": (400, None),
    "OUT_OF_RANGE": (400, "context_length_exceeded"),
    "NOT_FOUND": (404, "model_not_found"),
    "RESOURCE_EXHAUSTED": (413, "request_too_large"),
    "CANCELLED": (499, None),
    "INTERNAL": (500, None),
    "UNAVAILABLE": (503, None),
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# ASCII only: some clients split a stream at U+2028 and its like, as well as at newlines.
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def error_body(error: RequestError) -> dict[str, Any]:
    status, code = _STATUS_AND_CODE[error.code]
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


def error_response(error: RequestError) -> Response:
    return JSONResponse(error_body(error), _STATUS_AND_CODE[error.code][0])


class GenerationResponse(Response):
    """Runs the generation for as long as its client stays connected."""

    def __init__(self, generation: Generation, reply: Reply, body: Body) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            with self._generation:
                if self._body.stream:
                    await self._stream(send)
                else:
                    whole = self._reply.whole(await self._generation.whole())
                    await JSONResponse(whole)(scope, receive, send)
        except RequestError as error:
            await error_response(error)(scope, receive, send)
        finally:
            watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.deliver(RequestError("the client went away", "CANCELLED"))

    async def _stream(self, send: Send) -> None:
        async def send_event(data: str, more: bool = True) -> None:
            event = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": event, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for piece in self._generation:
                await send_event(_to_json(self._reply.chunk(piece)))
            if self._body.stream_options.include_usage:
                await send_event(_to_json(self._reply.usage_chunk()))
        except RequestError as error:  # too late for a status
            await send_event(_to_json(error_body(error)))
        await send_event("[DONE]", more=False)
