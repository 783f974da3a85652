"""The gRPC front end: paddock.v1, health and reflection."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from paddock.controller.fleet.fleet import Fleet
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.request import (
    MAX_REQUEST_BYTES,
    Conversation,
    Piece,
    Prompt,
    Request,
    ScoredToken,
)
from paddock.controller.generation.service import GenerationService
from paddock.controller.ports import address_of
from paddock.controller.status import StatusReporter
from paddock.errors import PaddockError, RequestError
from paddock.proto import inference_pb2 as api
from paddock.proto import inference_pb2_grpc as api_grpc

Context = grpc.aio.ServicerContext[Any, Any]

_SERVICE = api.DESCRIPTOR.services_by_name["InferenceService"].full_name
_OPTIONS = [
    # By default gRPC shares a port with any other gRPC server, and each gets some of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", -1),
]
_FINISH = {
    None: api.FINISH_REASON_UNSPECIFIED,
    "stop": api.FINISH_REASON_STOP,
    "length": api.FINISH_REASON_LENGTH,
}
_OPTIONAL = (
    "n",
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "logprobs",
    "prompt_logprobs",
)


@contextlib.asynccontextmanager
async def serving_grpc(
    claimed: socket.socket, service: GenerationService, reporter: StatusReporter, fleet: Fleet
) -> AsyncIterator[None]:
    server = grpc.aio.server(options=_OPTIONS)
    api_grpc.add_InferenceServiceServicer_to_server(Inference(service, reporter), server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    changed = asyncio.Event()
    fleet.observers.append(lambda _: changed.set())

    async def publish_health() -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", _SERVICE):
            await checks.set(name, states.SERVING if reporter.is_ready() else states.NOT_SERVING)

    async def follow_fleet() -> None:
        while True:
            await changed.wait()
            changed.clear()
            await publish_health()

    address = address_of(claimed)
    claimed.close()  # gRPC cannot adopt a socket
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise PaddockError(f"{address} is already in use; choose another --grpc-port") from None
    await publish_health()
    follower = asyncio.create_task(follow_fleet())
    await server.start()
    try:
        yield
    finally:
        follower.cancel()
        await server.stop(grace=1)


class Inference(api_grpc.InferenceServiceServicer):
    """gRPC cancels a handler when its client cancels or its deadline passes."""

    def __init__(self, service: GenerationService, reporter: StatusReporter) -> None:
        self._service = service
        self._reporter = reporter

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        try:
            with await self._service.prepare(_request(request)) as generation:
                return self._response(generation, await generation.whole())
        except RequestError as error:
            await _abort(context, error)

    async def GenerateStream(self, request: api.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Not a generator: one that is cancelled at a yield lingers until it is collected.
        try:
            with await self._service.prepare(_request(request)) as generation:
                async for piece in generation:
                    await context.write(self._response(generation, [piece]))
        except RequestError as error:
            await _abort(context, error)

    async def Tokenize(
        self, request: api.TokenizeRequest, context: Context
    ) -> api.TokenizeResponse:
        try:
            self._service.check_model(request.model)
            return api.TokenizeResponse(token_ids=await self._service.tokenize(_prompt(request)))
        except RequestError as error:
            await _abort(context, error)

    async def ListModels(
        self, request: api.ListModelsRequest, context: Context
    ) -> api.ListModelsResponse:
        service = self._service
        model = api.Model(
            id=service.model_name,
            max_model_len=service.max_model_len,
            vocab_size=service.vocab_size,
        )
        return api.ListModelsResponse(models=[model])

    async def Status(self, request: api.StatusRequest, context: Context) -> api.StatusResponse:
        return await self._reporter.status()

    def _response(self, generation: Generation, pieces: list[Piece]) -> api.GenerateResponse:
        return api.GenerateResponse(
            id=generation.id,
            model=self._service.model_name,
            seed=generation.seed,
            choices=map(_choice, pieces),
            usage=api.Usage(**generation.usage._asdict()) if generation.is_finished else None,
        )


async def _abort(context: Context, error: RequestError) -> NoReturn:
    await context.abort(grpc.StatusCode[error.code], str(error))


def _prompt(request: api.GenerateRequest | api.TokenizeRequest) -> Prompt:
    if request.HasField("text"):
        return request.text
    if request.HasField("chat"):
        return Conversation([{"role": m.role, "content": m.content} for m in request.chat.messages])
    if isinstance(request, api.GenerateRequest) and request.HasField("token_ids"):
        return list(request.token_ids.ids)
    raise RequestError("the request has no prompt", field="prompt")


def _request(request: api.GenerateRequest) -> Request:
    return Request(
        prompts=[_prompt(request)],
        model=request.model,
        stop=list(request.stop),
        ignore_eos=request.ignore_eos,
        **{field.name: value for field, value in request.ListFields() if field.name in _OPTIONAL},
    )


def _choice(piece: Piece) -> api.Choice:
    return api.Choice(
        index=piece.index,
        text=piece.text,
        token_ids=piece.token_ids,
        logprobs=map(_logprob, piece.logprobs),
        prompt_logprobs=map(_logprob, piece.prompt_logprobs),
        finish_reason=_FINISH[piece.finish],
    )


def _logprob(token: ScoredToken) -> api.TokenLogprob:
    top = [
        api.Alternative(token_id=other.id, token=other.bytes, logprob=other.logprob or 0.0)
        for other in token.top
    ]
    return api.TokenLogprob(token_id=token.id, token=token.bytes, logprob=token.logprob, top=top)
