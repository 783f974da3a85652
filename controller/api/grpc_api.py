"""The services of paddock.v1."""

import ipaddress
from urllib.parse import unquote

from paddock.controller.api import grpc_vectors
from paddock.controller.api.grpc_calls import Context, guarded
from paddock.controller.api.grpc_messages import to_choice, to_prompt, to_request
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.request import Piece
from paddock.controller.generation.service import GenerationService
from paddock.controller.keys import Keys
from paddock.controller.status import StatusReporter
from paddock.errors import RequestError
from paddock.proto import inference_pb2 as api
from paddock.proto import inference_pb2_grpc as api_grpc


class Inference(api_grpc.InferenceServiceServicer):
    """gRPC cancels a handler when its client cancels or its deadline passes."""

    def __init__(self, service: GenerationService, reporter: StatusReporter, keys: Keys) -> None:
        self._service = service
        self._reporter = reporter
        self._keys = keys

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        async with guarded(context, self._keys) as name:
            with await self._service.prepare(to_request(request), name) as generation:
                return self._response(generation, await generation.whole())

    async def GenerateStream(self, request: api.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Not a generator: one that is cancelled at a yield lingers until it is collected.
        async with guarded(context, self._keys) as name:
            with await self._service.prepare(to_request(request), name) as generation:
                # The prompt's scores are promised for the first piece, so no empty one may lead.
                is_scored = request.HasField("prompt_logprobs")
                begun: set[int] = set()
                while not generation.is_finished:
                    for piece in await generation.read() or [generation.empty_piece()]:
                        if piece.prompt_logprobs:
                            begun.add(piece.index)
                        if not is_scored or piece.index in begun:
                            generation.count(piece)
                            await context.write(self._response(generation, [piece]))

    async def Embed(self, request: api.EmbedRequest, context: Context) -> api.EmbedResponse:
        async with guarded(context, self._keys) as name:
            return await grpc_vectors.embed(self._service, request, name)

    async def Rerank(self, request: api.RerankRequest, context: Context) -> api.RerankResponse:
        async with guarded(context, self._keys) as name:
            return await grpc_vectors.rerank(self._service, request, name)

    async def Tokenize(
        self, request: api.TokenizeRequest, context: Context
    ) -> api.TokenizeResponse:
        async with guarded(context, self._keys):
            self._service.check_model(request.model)
            return api.TokenizeResponse(token_ids=await self._service.tokenize(to_prompt(request)))

    async def Detokenize(
        self, request: api.DetokenizeRequest, context: Context
    ) -> api.DetokenizeResponse:
        async with guarded(context, self._keys):
            self._service.check_model(request.model)
            return api.DetokenizeResponse(text=await self._service.detokenize(request.token_ids))

    async def ListModels(
        self, request: api.ListModelsRequest, context: Context
    ) -> api.ListModelsResponse:
        async with guarded(context, self._keys):
            service = self._service
            model = api.Model(
                id=service.model_name,
                max_model_len=service.max_model_len,
                vocab_size=service.vocab_size,
            )
            return api.ListModelsResponse(models=[model])

    async def Status(self, request: api.StatusRequest, context: Context) -> api.StatusResponse:
        async with guarded(context, self._keys):
            return await self._reporter.status()

    def _response(self, generation: Generation, pieces: list[Piece]) -> api.GenerateResponse:
        return api.GenerateResponse(
            id=generation.id,
            model=self._service.model_name,
            seed=generation.seed,
            choices=map(to_choice, pieces),
            usage=api.Usage(**generation.usage._asdict()) if generation.is_finished else None,
        )


class Admin(api_grpc.AdminServiceServicer):
    def __init__(self, fleet: Fleet, keys: Keys, own_host: str) -> None:
        self._fleet = fleet
        self._keys = keys
        self._own_host = own_host

    async def Drain(self, request: api.DrainRequest, context: Context) -> api.DrainResponse:
        async with guarded(context, self._keys):
            check_is_local(context.peer(), self._own_host)
            self._fleet.drain(request.worker, request.resume)
            return api.DrainResponse()

    async def Restart(self, request: api.RestartRequest, context: Context) -> api.RestartResponse:
        async with guarded(context, self._keys):
            check_is_local(context.peer(), self._own_host)
            await self._fleet.restart(request.workers)
            return api.RestartResponse()


def check_is_local(peer: str, own_host: str) -> None:
    """`peer` is gRPC's, such as ipv6:%5B::1%5D:4000. A server on one address sees itself there."""
    host = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
    address = ipaddress.ip_address(host)
    if not ((getattr(address, "ipv4_mapped", None) or address).is_loopback or host == own_host):
        raise RequestError(
            "workers are managed only from the server's own host", "PERMISSION_DENIED"
        )
