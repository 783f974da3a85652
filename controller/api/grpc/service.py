"""The services of paddock.v1."""

from functools import partial

from paddock.controller.api.grpc import pooling
from paddock.controller.api.grpc.calls import Context, made, translate, write
from paddock.controller.api.grpc.messages import to_prompt, to_request, to_response
from paddock.controller.deploying.admin import ModelAdmin
from paddock.controller.metrics.status import StatusReporter
from paddock.controller.requests.service import RequestService
from paddock.limits.budget import keep
from paddock.proto import inference_pb2 as api
from paddock.proto import inference_pb2_grpc as api_grpc


class Inference(api_grpc.InferenceServiceServicer):
    """gRPC cancels a handler when its client cancels or its deadline passes."""

    def __init__(self, service: RequestService, reporter: StatusReporter) -> None:
        self._service = service
        self._reporter = reporter

    async def Generate(
        self, request: api.GenerateRequest, context: Context
    ) -> api.GenerateResponse:
        service = self._service
        wanted = await translate(service, partial(to_request, request))
        with await service.generate(wanted, "message") as generation:
            deltas = await generation.whole()
        return await made(service, generation, deltas, partial(to_response, generation, deltas))

    async def GenerateStream(self, request: api.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Not a generator: one that is cancelled at a yield lingers until it is collected.
        service = self._service
        wanted = await translate(service, partial(to_request, request))
        with await service.generate(wanted, "messages") as generation:
            # The prompt's scores are promised for the first delta, so no empty one may lead.
            is_scored = request.HasField("prompt_logprobs")
            begun = {n for n, had in enumerate(request.resume.choices) if had.ids}
            while not generation.is_finished:
                for delta in await generation.read() or [generation.empty_delta()]:
                    if delta.prompt_logprobs:
                        begun.add(delta.index)
                    if not is_scored or delta.index in begun:
                        generation.count(delta)
                        make = partial(to_response, generation, [delta])
                        await write(context, await made(service, generation, [delta], make))

    async def Embed(self, request: api.EmbedRequest, context: Context) -> api.EmbedResponse:
        return await pooling.embed(self._service, request)

    async def Rerank(self, request: api.RerankRequest, context: Context) -> api.RerankResponse:
        return await pooling.rerank(self._service, request)

    async def Tokenize(
        self, request: api.TokenizeRequest, context: Context
    ) -> api.TokenizeResponse:
        service = self._service
        model = service.models.get(request.model)
        tokens = await service.tokenize(
            model, await translate(service, partial(to_prompt, request))
        )

        def response() -> api.TokenizeResponse:
            keep(20 * len(tokens))
            filled = api.TokenizeResponse()
            for start in range(0, len(tokens), 1 << 18):  # other threads run in between
                filled.token_ids.extend(tokens[start : start + (1 << 18)])
            return filled

        return await translate(service, response)

    async def Detokenize(
        self, request: api.DetokenizeRequest, context: Context
    ) -> api.DetokenizeResponse:
        model = self._service.models.get(request.model)
        return api.DetokenizeResponse(text=await self._service.detokenize(model, request.token_ids))

    async def ListModels(
        self, request: api.ListModelsRequest, context: Context
    ) -> api.ListModelsResponse:
        return api.ListModelsResponse(
            models=[
                api.Model(
                    id=one.name,
                    max_model_len=one.config.max_model_len,
                    vocab_size=one.vocab_size,
                    digest=one.digest,
                    parent=one.parent or "",
                )
                for one in self._service.models.offered
            ]
        )

    async def Status(self, request: api.StatusRequest, context: Context) -> api.StatusResponse:
        return await self._reporter.status()


class Admin(api_grpc.AdminServiceServicer):
    def __init__(self, admin: ModelAdmin) -> None:
        self._admin, self._manager = admin, admin.manager

    async def Drain(self, request: api.DrainRequest, context: Context) -> api.DrainResponse:
        self._manager.fleet_with(request.worker).drain(request.worker, request.resume)
        return api.DrainResponse()

    async def Restart(self, request: api.RestartRequest, context: Context) -> api.RestartResponse:
        manager = self._manager
        named = [(manager.fleet_with(one), [one]) for one in request.workers]
        for fleet, workers in named or [(one, []) for one in manager.fleets]:
            await fleet.restart(workers)
        return api.RestartResponse()

    async def Load(self, request: api.LoadRequest, context: Context) -> api.LoadResponse:
        texts = {**request.settings, "model": request.model}
        model = await self._admin.load(texts | ({"name": request.name} if request.name else {}))
        return api.LoadResponse(name=model.name, digest=model.digest)

    async def Unload(self, request: api.UnloadRequest, context: Context) -> api.UnloadResponse:
        await self._admin.unload(request.name)
        return api.UnloadResponse()

    async def Reload(self, request: api.ReloadRequest, context: Context) -> api.ReloadResponse:
        return api.ReloadResponse(changes=await self._admin.reload())
