"""What every gRPC call passes: the check of who makes it, its charge, and its error's status."""

import contextlib
import inspect
import ssl
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from paddock.contract.errors import RequestError
from paddock.controller.api.grpc.census import charge_message
from paddock.controller.api.grpc.uploads import Uploads
from paddock.controller.requests.call import Call, current_call
from paddock.controller.requests.outputs.generation import Generation
from paddock.controller.requests.request import MAX_REQUEST_BYTES, Delta
from paddock.controller.requests.service import RequestService
from paddock.controller.security.access import Access

Context = grpc.aio.ServicerContext[Any, Any]
_Result = TypeVar("_Result")

# These need no key.
_OPEN = ("/grpc.health.", "/grpc.reflection.", "/vllm.grpc.engine.VllmEngine/HealthCheck")
_ADMIN = "/paddock.v1.AdminService/"
# Counting and parsing so many bytes takes about as long as tokenizing a character.
_BYTES_PER_WORK = 4
_ENTRY_WORK = 3  # for a log-probability in a reply


class Gate(grpc.aio.ServerInterceptor):
    """It serves every method as a stream, so that no message is read before its key is checked."""

    def __init__(self, access: Access, service: RequestService) -> None:
        self._access = access
        self._service = service
        self._uploads = Uploads(service.calls)

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        route, calls = handler_call_details.method, self._service.calls
        if (handler := await continuation(handler_call_details)) is None:
            calls.note_refusal(RequestError("there is no such method", "NOT_FOUND"), route)
            return None
        metadata = handler_call_details.invocation_metadata or ()
        headers = {key: one for key, one in metadata if isinstance(one, str)}
        is_open = route.startswith(_OPEN)

        async def serve(_: object, context: Context) -> None:
            try:
                with calls.opening(route, headers, is_open) as call:
                    if route.startswith(_ADMIN):
                        self._access.check_admin(headers)
                    elif not is_open:
                        shown = _certificate(context)
                        call.client, call.account = self._access.identify(headers, shown)
                    await self._answer(handler, call, context)
                return
            except RequestError as error:
                code, cause, wait = error.code, str(error), error.retry_after
            hint = [("grpc-retry-pushback-ms", f"{wait}000")] if wait else []
            await context.abort(grpc.StatusCode[code], cause, tuple(hint))

        return grpc.stream_stream_rpc_method_handler(serve, None, handler.response_serializer)

    async def _answer(self, handler: Any, call: Call, context: Context) -> None:
        requests = self._requests(handler, call, context)
        if handler.request_streaming:
            result = handler.stream_stream(requests, context)
        else:
            async with contextlib.aclosing(requests):
                if (request := await anext(requests, None)) is None:
                    raise RequestError(
                        f"there is no message, or it is over {MAX_REQUEST_BYTES >> 20} MiB",
                        "RESOURCE_EXHAUSTED",
                    )
            result = (handler.unary_unary or handler.unary_stream)(request, context)
        if inspect.isasyncgen(result):
            async with contextlib.aclosing(result):
                async for response in result:
                    await write(context, response)
        elif (response := await result) is not None:
            await write(context, response)

    async def _requests(
        self, handler: Any, call: Call, context: Context
    ) -> AsyncGenerator[Any, None]:
        kind = _input_of(call.route)

        def parse(data: bytes) -> Any:
            charge_message(data, kind)
            try:
                return handler.request_deserializer(data)
            except DecodeError as error:
                raise RequestError(str(error)) from None

        while (data := await self._uploads.read(call, context)) is not None:
            call.charge.add(size := len(data))
            call.body_bytes += size
            request = await translate(self._service, partial(parse, data))
            del data
            call.charge.remove(size)
            yield request


async def translate(service: RequestService, work: Callable[[], _Result]) -> _Result:
    """For work that grows with the call's message."""
    return await service.lanes.run(current_call.get().body_bytes // _BYTES_PER_WORK, work)


async def made(
    service: RequestService,
    generation: Generation,
    deltas: list[Delta],
    make: Callable[[], _Result],
) -> _Result:
    """For a message that grows with these deltas."""
    request = generation.request
    entries = 1 + max(request.logprobs or 0, request.prompt_logprobs or 0)
    work = sum(
        len(one.token_ids) // 8
        + _ENTRY_WORK * entries * (len(one.logprobs) + len(one.prompt_logprobs))
        for one in deltas
    )
    return await service.lanes.run(work, make, request.priority)


async def write(context: Context, response: Any) -> None:
    call = current_call.get()
    call.charge.await_client(call.evict)
    await context.write(response)
    call.charge.await_client(None)


def _input_of(route: str) -> Descriptor:
    name = route.strip("/").replace("/", ".")
    kind: Descriptor = descriptor_pool.Default().FindMethodByName(name).input_type
    return kind


def _certificate(context: Context) -> bytes | None:
    """In the form that the HTTP port has it."""
    shown = next(iter(context.auth_context().get("x509_pem_cert", ())), None)
    return ssl.PEM_cert_to_DER_cert(shown.decode().strip()) if shown else None
