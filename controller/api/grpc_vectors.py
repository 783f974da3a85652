"""The gRPC calls for embeddings and reranking."""

import asyncio
from typing import Any

from paddock.controller.generation.request import Piece, Request
from paddock.controller.generation.service import GenerationService
from paddock.proto import inference_pb2 as api


async def embed(
    service: GenerationService, given: api.EmbedRequest, name: str
) -> api.EmbedResponse:
    service.check_model(given.model)
    dimensions = given.dimensions if given.HasField("dimensions") else None
    request = await service.vectors.to_embed(
        given.inputs[:],
        dimensions,
        given.prompt_name,
        given.truncate_prompt_tokens if given.HasField("truncate_prompt_tokens") else None,
        cache_salt=given.cache_salt,
        priority=given.priority,
    )
    pieces, facts = await _run(service, request, name)

    def reply() -> api.EmbedResponse:
        vectors = service.vectors.embeddings(pieces, dimensions)
        return api.EmbedResponse(embeddings=[api.Embedding(values=one) for one in vectors], **facts)

    return await asyncio.to_thread(reply)


async def rerank(
    service: GenerationService, given: api.RerankRequest, name: str
) -> api.RerankResponse:
    service.check_model(given.model)
    request = await service.vectors.to_rerank(
        given.query,
        given.documents[:],
        given.instruction,
        given.max_tokens_per_doc if given.HasField("max_tokens_per_doc") else None,
        cache_salt=given.cache_salt,
        priority=given.priority,
    )
    pieces, facts = await _run(service, request, name)
    results = [
        api.RerankResult(index=place, relevance_score=score)
        for place, score in service.vectors.ranking(pieces, given.top_n)
    ]
    return api.RerankResponse(results=results, **facts)


async def _run(
    service: GenerationService, request: Request, name: str
) -> tuple[list[Piece], dict[str, Any]]:
    with await service.prepare(request, name) as generation:
        pieces = await generation.whole()
    usage = api.Usage(**generation.usage._asdict())
    return pieces, {"id": generation.id, "model": service.model_name, "usage": usage}
