"""What every gRPC call passes: the check of its key, and the translation of its error."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from paddock.controller.generation.request import request_id
from paddock.controller.keys import Keys
from paddock.errors import RequestError

Context = grpc.aio.ServicerContext[Any, Any]


@contextlib.asynccontextmanager
async def guarded(context: Context, keys: Keys) -> AsyncIterator[str]:
    """Gives the request's id."""
    headers = {key: one for key, one in context.invocation_metadata() or () if isinstance(one, str)}
    try:
        keys.check(headers)
        yield request_id(headers.get("x-request-id"))
    except RequestError as error:
        hint = [("grpc-retry-pushback-ms", f"{error.retry_after}000")] if error.retry_after else []
        await context.abort(grpc.StatusCode[error.code], str(error), tuple(hint))
