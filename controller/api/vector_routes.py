"""OpenAI's route for embeddings, and Cohere's and Jina's for reranking."""

import asyncio
import base64
import struct
from array import array
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from paddock.controller.api.bodies import Body
from paddock.controller.api.http_body import read_json_body
from paddock.controller.api.http_responses import Json, watch_client
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.request import Piece
from paddock.controller.generation.service import GenerationService


def _as_batch(given: Any) -> Any:
    is_one = isinstance(given, str) or (
        isinstance(given, list) and type(next(iter(given), "")) is int
    )
    return [given] if is_one else given


def _as_text(given: Any) -> Any:
    return given.get("text", given) if isinstance(given, dict) else given


class _VectorBody(Body):
    cache_salt: str = ""
    priority: int = 0
    timeout: float | None = None

    @property
    def shared(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _VectorBody.model_fields}


class _EmbeddingsBody(_VectorBody):
    unsupported = {"messages": (), "normalize": (), "add_special_tokens": (True,)}

    input: Annotated[list[str | list[StrictInt]], BeforeValidator(_as_batch)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None


class _RerankBody(_VectorBody):
    unsupported = {
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
        "truncate_prompt_tokens": (),
    }

    query: str
    documents: list[Annotated[str, BeforeValidator(_as_text)]]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = True
    instruction: str | None = None
    max_tokens_per_doc: int | None = None


def vector_routes(service: GenerationService) -> list[Route]:
    vectors = service.vectors

    async def answer(
        request: Request, generation: Generation, reply: Callable[[list[Piece]], Json]
    ) -> Response:
        watcher = asyncio.create_task(watch_client(request.receive, generation))
        try:
            with generation:
                pieces = await generation.whole()
        finally:
            watcher.cancel()
        tokens = generation.usage.prompt_tokens
        facts = {"id": generation.id, "model": service.model_name}
        usage = {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        # A large batch has millions of numbers, and streams must not wait for them.
        return await asyncio.to_thread(lambda: JSONResponse(facts | reply(pieces) | usage))

    async def embeddings(request: Request) -> Response:
        body = _EmbeddingsBody.parse(await read_json_body(request))
        service.check_model(body.model)
        made = await vectors.to_embed(
            body.input,
            body.dimensions,
            body.prompt_name,
            body.truncate_prompt_tokens,
            **body.shared,
        )

        def reply(pieces: list[Piece]) -> Json:
            write = _base64 if body.encoding_format == "base64" else _floats
            data = [
                {"object": "embedding", "index": index, "embedding": write(vector)}
                for index, vector in enumerate(vectors.embeddings(pieces, body.dimensions))
            ]
            return {"object": "list", "data": data}

        return await answer(
            request, await service.prepare(made, request.scope["request_id"]), reply
        )

    async def rerank(request: Request) -> Response:
        body = _RerankBody.parse(await read_json_body(request))
        service.check_model(body.model)
        made = await vectors.to_rerank(
            body.query, body.documents, body.instruction, body.max_tokens_per_doc, **body.shared
        )

        def reply(pieces: list[Piece]) -> Json:
            results = [
                {"index": place, "relevance_score": score}
                | ({"document": {"text": body.documents[place]}} if body.return_documents else {})
                for place, score in vectors.ranking(pieces, body.top_n)
            ]
            return {"results": results}

        return await answer(
            request, await service.prepare(made, request.scope["request_id"]), reply
        )

    return [
        Route("/v1/embeddings", embeddings, methods=["POST"]),
        *(Route(f"{version}/rerank", rerank, methods=["POST"]) for version in ("", "/v1", "/v2")),
    ]


def _floats(vector: list[float]) -> list[float]:
    """Rounded to f32, like the other encodings."""
    return array("f", vector).tolist()


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
