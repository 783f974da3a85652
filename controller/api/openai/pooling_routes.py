"""OpenAI's route for embeddings, Cohere's and Jina's for reranking, and TEI's for both."""

import base64
import struct
from array import array
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from paddock.controller.api.bodies import Body, Many
from paddock.controller.api.http.body import read_body
from paddock.controller.api.http.json_writer import Items, Text
from paddock.controller.api.http.responses import Json, JsonResponse
from paddock.controller.requests import request as wanted
from paddock.controller.requests.service import RequestService
from paddock.controller.served_model import ServedModel


def _as_batch(given: Any) -> Any:
    is_one = isinstance(given, str) or (
        isinstance(given, list) and type(next(iter(given), "")) is int
    )
    return [given] if is_one else given


def _as_text(given: Any) -> Any:
    return given.get("text", given) if isinstance(given, dict) else given


class _PoolingBody(Body):
    cache_salt: str = ""
    priority: int = 0
    timeout: float | None = None

    @property
    def shared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PoolingBody.model_fields}


class EmbeddingsBody(_PoolingBody):
    unsupported = {"messages": (), "normalize": (), "add_special_tokens": (True,)}

    input: Annotated[Many[str | Many[StrictInt]], BeforeValidator(_as_batch)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None


class RerankBody(_PoolingBody):
    unsupported = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,)}

    query: str
    documents: Many[Annotated[str, BeforeValidator(_as_text)]]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = True
    instruction: str | None = None
    max_tokens_per_doc: int | None = None
    truncate_prompt_tokens: int | None = None


class _TeiBody(_PoolingBody):
    unsupported = {"truncation_direction": ("Right", "right")}

    truncate: bool = False

    @property
    def limit(self) -> int | None:
        return -1 if self.truncate else None


class TeiEmbedBody(_TeiBody):
    inputs: Annotated[Many[str | Many[StrictInt]], BeforeValidator(_as_batch)]
    normalize: bool = True
    dimensions: int | None = None
    prompt_name: str | None = None


class TeiRerankBody(_TeiBody):
    query: str
    texts: Many[str]
    raw_scores: bool = False
    return_text: bool = False


def _parse_rerank(given: dict[str, Any]) -> RerankBody | TeiRerankBody:
    is_tei = "texts" in given and "documents" not in given
    return TeiRerankBody.parse(given) if is_tei else RerankBody.parse(given)


def pooling_routes(service: RequestService) -> list[Route]:
    async def run(
        model: ServedModel, request: wanted.PoolingRequest
    ) -> tuple[list[Sequence[float]], Json]:
        pooling, vectors = await service.pool(model, request, "whole")
        tokens = pooling.usage.prompt_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return vectors, {
            "id": pooling.id,
            "model": pooling.model.name,
            "usage": usage,
            "timings": pooling.timings._asdict(),
        }

    async def embeddings(request: Request) -> Response:
        body = await read_body(request, service.lanes, EmbeddingsBody.parse)
        pooler = (model := await service.models.take(body.model, "embed")).pooler
        options = body.dimensions, body.prompt_name, body.truncate_prompt_tokens
        vectors, facts = await run(model, pooler.to_embed(body.input, *options, **body.shared))
        write = _base64 if body.encoding_format == "base64" else _floats
        written = (write(pooler.embedding(vector, body.dimensions)) for vector in vectors)
        data = (
            {"object": "embedding", "index": at, "embedding": v} for at, v in enumerate(written)
        )
        return JsonResponse(facts | {"object": "list", "data": Items(data)})

    async def embed(request: Request) -> Response:
        body = await read_body(request, service.lanes, TeiEmbedBody.parse)
        pooler = (model := await service.models.take(body.model, "embed")).pooler
        options = body.dimensions, body.prompt_name, body.limit
        vectors, _ = await run(model, pooler.to_embed(body.inputs, *options, **body.shared))
        scaled = (pooler.embedding(vector, body.dimensions, body.normalize) for vector in vectors)
        return JsonResponse(Items(map(_floats, scaled)))

    async def rerank_texts(body: TeiRerankBody) -> Response:
        pooler = (model := await service.models.take(body.model, "rerank")).pooler
        options = None, None, body.limit
        vectors, _ = await run(
            model, pooler.to_rerank(body.query, body.texts, *options, **body.shared)
        )
        results = (
            {"index": place, "score": odds if body.raw_scores else score}
            | ({"text": Text(body.texts[place])} if body.return_text else {})
            for place, score, odds in pooler.ranking(vectors, None)
        )
        return JsonResponse(Items(results))

    async def rerank(request: Request) -> Response:
        body = await read_body(request, service.lanes, _parse_rerank)
        if isinstance(body, TeiRerankBody):
            return await rerank_texts(body)
        pooler = (model := await service.models.take(body.model, "rerank")).pooler
        options = body.instruction, body.max_tokens_per_doc, body.truncate_prompt_tokens
        vectors, facts = await run(
            model, pooler.to_rerank(body.query, body.documents, *options, **body.shared)
        )
        results = [
            {"index": place, "relevance_score": score}
            | ({"document": {"text": Text(body.documents[place])}} if body.return_documents else {})
            for place, score, _ in pooler.ranking(vectors, body.top_n)
        ]
        return JsonResponse(facts | {"results": results})

    return [
        Route("/v1/embeddings", embeddings, methods=["POST"]),
        Route("/embed", embed, methods=["POST"]),
        *(Route(f"{version}/rerank", rerank, methods=["POST"]) for version in ("", "/v1", "/v2")),
    ]


def _floats(vector: list[float]) -> list[float]:
    """Rounded to f32, like the other encodings."""
    return array("f", vector).tolist()


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
