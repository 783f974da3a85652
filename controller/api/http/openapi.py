"""The HTTP API as an OpenAPI document. Its requests' schemas are those that check them."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

import paddock
from paddock.controller.api.anthropic.requests import MessagesBody
from paddock.controller.api.http.gate import OPEN_PATHS
from paddock.controller.api.openai import pooling_routes as pooling
from paddock.controller.api.openai.requests import ChatBody, CompletionBody
from paddock.controller.api.openai.responses.requests import ResponsesBody
from paddock.controller.api.openai.tokenizer_routes import Detokenize, TokenizeChat, TokenizeText

_RERANK = (
    "Sort documents by how well they answer a query",
    pooling.RerankBody,
    pooling.TeiRerankBody,
)
# Each path's summary, and then the bodies that it takes.
_PATHS: dict[str, tuple[Any, ...]] = {
    "/v1/chat/completions": ("Answer a chat, as OpenAI does", ChatBody),
    "/v1/completions": ("Go on with a prompt, as OpenAI does", CompletionBody),
    "/v1/responses": ("Answer, as OpenAI's Responses API does", ResponsesBody),
    "/v1/responses/input_tokens": ("Count a request's tokens", ResponsesBody),
    "/v1/responses/{name}": ("A stored response",),
    "/v1/responses/{name}/input_items": ("A stored response's input",),
    "/v1/messages": ("Answer a chat, as Anthropic does", MessagesBody),
    "/v1/messages/count_tokens": ("Count a request's tokens", MessagesBody),
    "/v1/embeddings": ("Embed texts, as OpenAI does", pooling.EmbeddingsBody),
    "/embed": ("Embed texts, as TEI does", pooling.TeiEmbedBody),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _RERANK),
    "/tokenize": ("Turn a text or a chat into token ids", TokenizeText, TokenizeChat),
    "/detokenize": ("Turn token ids into text", Detokenize),
    "/tokenizer_info": ("The chat template and the named tokens",),
    "/v1/models": ("The models that this key may use",),
    "/v1/models/{name}": ("One of them",),
    "/health": ("Whether it takes requests",),
    "/health/live": ("Whether it is alive",),
    "/status": ("Its hosts, workers and models",),
    "/metrics": ("Prometheus metrics",),
    "/version": ("Paddock's version",),
    "/openapi.json": ("This document",),
}
_RESPONSES = {
    "200": {"description": "The reply; with `stream`, as server-sent events."},
    "default": {"description": "A JSON object whose `error` has a `message`."},
}


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    bodies: list[type[BaseModel]] = [body for _, *own in _PATHS.values() for body in own]
    references, schemas = models_json_schema(
        [(body, "validation") for body in dict.fromkeys(bodies)],
        ref_template="#/components/schemas/{model}",
    )

    def operation(path: str) -> dict[str, Any]:
        summary, *own = _PATHS[path]
        made: dict[str, Any] = {"summary": summary, "responses": _RESPONSES}
        if choices := [references[body, "validation"] for body in own]:
            schema = {"anyOf": choices} if choices[1:] else choices[0]
            made["requestBody"] = {
                "required": True,
                "content": {"application/json": {"schema": schema}},
            }
        made["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ]
        return made | ({"security": []} if path in OPEN_PATHS else {})

    return {
        "openapi": "3.1.0",
        "info": {"title": "Paddock", "version": paddock.__version__},
        "paths": {
            route.path_format: {
                method.lower(): operation(route.path_format)
                for method in sorted((route.methods or set()) - {"HEAD"})
            }
            for route in routes
        },
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}],
    }
