"""What every HTTP request passes first: CORS, its id, and the check of its key."""

from collections.abc import Awaitable, Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paddock.controller.api.http_errors import error_response
from paddock.controller.generation.request import request_id
from paddock.controller.keys import Keys
from paddock.errors import RequestError

# Probes and scrapers bring no key, and these say nothing about any request.
_OPEN_PATHS = ("/health", "/health/live", "/metrics")


def gated(app: ASGIApp, keys: Keys, origins: Sequence[str]) -> ASGIApp:
    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        name = scope["request_id"] = request_id(headers.get("x-request-id"))

        # Not a coroutine, since every token passes here.
        def send_with_id(message: Message) -> Awaitable[None]:
            if "status" in message:
                ids = [(header, name.encode()) for header in (b"x-request-id", b"request-id")]
                message["headers"] = [*message.get("headers", ()), *ids]
            return send(message)

        answer = app
        try:
            if scope["path"] not in _OPEN_PATHS:
                keys.check(headers)
        except RequestError as error:
            answer = error_response(error, scope["path"])
        await answer(scope, receive, send_with_id)

    if not origins:
        return gate
    return CORSMiddleware(
        gate,
        allow_origins=[origin.rstrip("/") for origin in origins],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )
