"""What every HTTP request passes: its id, the checks of its sender, and the reply to a refusal."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paddock.contract.errors import RequestError
from paddock.controller.api import page
from paddock.controller.api.http.connection import PATIENCE_SECONDS, connection_of
from paddock.controller.api.http.errors import error_response
from paddock.controller.requests.calls import Calls
from paddock.controller.security.access import Access

# Probes, scrapers and browsers bring no key, and these say nothing about any request.
_PROBES = ("/health", "/health/live")
OPEN_PATHS = (*_PROBES, "/metrics", "/openapi.json", *page.FILES)
_OUR_HEADERS = ("x-request-id", "request-id", "x-model-digest")
_HEADER_BYTES = 300


def gated(app: ASGIApp, access: Access, calls: Calls, model_digest: Callable[[], str]) -> ASGIApp:
    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        if not scope["path"].startswith("/"):  # a whole URL, as for a proxy
            with contextlib.suppress(ValueError):
                scope["path"] = urlsplit(scope["path"]).path
        path, connection, has_begun = scope["path"], connection_of(scope), False
        scope["app"] = app  # without one, the router answers a wrong path itself
        allowed: dict[str, str] = {}

        # Not a coroutine, since every token passes here.
        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal has_begun
            if "status" in message:
                values, has_begun = (
                    (call.id, call.id, call.model.digest if call.model else model_digest()),
                    True,
                )
                ours = [(n.encode(), v.encode()) for n, v in zip(_OUR_HEADERS, values, strict=True)]
                message["headers"] = [*message.get("headers", ()), *ours]
            return send(message)

        try:
            with calls.opening(path, headers, path in OPEN_PATHS) as call:
                connection.call = call
                if connection.fault:
                    raise connection.fault
                if path not in _PROBES:
                    access.check_site(headers)
                if path not in OPEN_PATHS:
                    call.client, call.account = access.identify(headers, connection.certificate)
                    call.charge.add(sum(_HEADER_BYTES + 3 * len(v) for _, v in scope["headers"]))
                try:
                    await app(scope, receive, send_with_id)
                except HTTPException as error:
                    allowed |= error.headers or {}
                    raise _no_such_route(error, scope) from None
            return
        except RequestError as error:
            response = (
                None if has_begun or error.code == "CANCELLED" else error_response(error, path)
            )
        except asyncio.CancelledError:  # the server is about to exit
            response = None
        finally:
            connection.call = None
        if response is None or connection.transport.is_closing():
            connection.abort()
        else:
            response.headers.update(allowed)
            await _refuse(response, scope, receive, send_with_id)

    if not access.origins:
        return gate
    return CORSMiddleware(
        gate,
        allow_origins=access.origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=[*_OUR_HEADERS, "retry-after"],
    )


async def _refuse(response: Response, scope: Scope, receive: Receive, send: Send) -> None:
    """The rest of an upload is read first, since a client that is cut off loses the reply."""
    connection = connection_of(scope)
    is_uploading = connection.is_uploading
    if connection.cycle.more_body and not is_uploading:
        response.headers["connection"] = "close"
    start = {"status": response.status_code, "headers": response.raw_headers}
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await send({"type": "http.response.start", **start})
            await send({"type": "http.response.body", "body": response.body, "more_body": True})
            while is_uploading:
                is_uploading = (await receive()).get("more_body", False)
            await send({"type": "http.response.body"})
    except (TimeoutError, asyncio.CancelledError):
        connection.abort()


def _no_such_route(error: HTTPException, scope: Scope) -> RequestError:
    cause = f"{error.detail}: {scope['method'][:20]} {scope['path'][:200]!r}"
    if error.status_code == 405:
        return RequestError(cause, field="method")
    return RequestError(cause, "NOT_FOUND", "path")
