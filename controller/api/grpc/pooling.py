"""The gRPC calls for embeddings and reranking."""

from collections.abc import Sequence
from typing import Any

from paddock.controller.requests.request import PoolingRequest
from paddock.controller.requests.service import RequestService
from paddock.controller.served_model import ServedModel
from paddock.proto import inference_pb2 as api


async def embed(service: RequestService, given: api.EmbedRequest) -> api.EmbedResponse:
    pooler = (model := await service.models.take(given.model, "embed")).pooler
    dimensions = given.dimensions if given.HasField("dimensions") else None
    request = pooler.to_embed(
        given.inputs[:],
        dimensions,
        given.prompt_name,
        given.truncate_prompt_tokens if given.HasField("truncate_prompt_tokens") else None,
        model=given.model,
        cache_salt=given.cache_salt,
        priority=given.priority,
    )
    vectors, facts = await _run(service, model, request)

    def reply() -> api.EmbedResponse:
        response = api.EmbedResponse(**facts)
        for vector in vectors:
            response.embeddings.add(values=pooler.embedding(vector, dimensions))
        return response

    return await service.lanes.run(len(vectors) * len(vectors[0]) // 4, reply)


async def rerank(service: RequestService, given: api.RerankRequest) -> api.RerankResponse:
    pooler = (model := await service.models.take(given.model, "rerank")).pooler
    request = pooler.to_rerank(
        given.query,
        given.documents[:],
        given.instruction,
        given.max_tokens_per_doc if given.HasField("max_tokens_per_doc") else None,
        model=given.model,
        cache_salt=given.cache_salt,
        priority=given.priority,
    )
    vectors, facts = await _run(service, model, request)
    results = [
        api.RerankResult(index=place, relevance_score=score)
        for place, score, _ in pooler.ranking(vectors, given.top_n)
    ]
    return api.RerankResponse(results=results, **facts)


async def _run(
    service: RequestService, model: ServedModel, request: PoolingRequest
) -> tuple[list[Sequence[float]], dict[str, Any]]:
    pooling, vectors = await service.pool(model, request, "message")
    usage = api.Usage(**pooling.usage._asdict())
    return vectors, {
        "id": pooling.id,
        "model": pooling.model.name,
        "usage": usage,
        "timings": pooling.timings._asdict(),
    }
