"""What every gRPC call passes: the check of its key, and the translation of its error."""

import contextlib
import inspect
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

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


class RefusingDamage(grpc.aio.ServerInterceptor):
    """Left to itself, gRPC treats a message that it cannot decode as the server's own failure."""

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler.request_streaming:
            return handler
        kind = "unary_stream" if handler.response_streaming else "unary_unary"
        method = getattr(handler, kind)

        async def decode_and_call(data: bytes, context: Context) -> Any:
            try:
                request = handler.request_deserializer(data)
            except DecodeError as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            result = method(request, context)
            if not inspect.isasyncgen(result):
                return await result
            async with contextlib.aclosing(result):
                async for response in result:
                    await context.write(response)
            return None

        return handler._replace(request_deserializer=None, **{kind: decode_and_call})
