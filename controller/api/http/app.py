"""The HTTP front end's routes."""

import functools
import json
import time
from collections.abc import Callable
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

import paddock
from paddock.controller.api.anthropic.replies import MessagesReply
from paddock.controller.api.anthropic.requests import MessagesBody
from paddock.controller.api.bodies import GenerationBody
from paddock.controller.api.http.body import read_body
from paddock.controller.api.http.openapi import describe
from paddock.controller.api.http.responses import GenerationResponse, Reply
from paddock.controller.api.openai.pooling_routes import pooling_routes
from paddock.controller.api.openai.replies import ChatReply, CompletionReply
from paddock.controller.api.openai.requests import ChatBody, CompletionBody
from paddock.controller.api.openai.responses.routes import responses_routes
from paddock.controller.api.openai.tokenizer_routes import tokenizer_routes
from paddock.controller.api.page import page_routes
from paddock.controller.metrics.status import StatusReporter
from paddock.controller.metrics.status_json import status_json
from paddock.controller.requests.outputs.generation import Generation
from paddock.controller.requests.service import Holds, RequestService
from paddock.controller.served_model import ServedModel

_Body = TypeVar("_Body", bound=GenerationBody)


def make_app(service: RequestService, reporter: StatusReporter) -> Router:
    created = int(time.time())

    def card(model: ServedModel) -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": created,
            "owned_by": "paddock",
            "max_model_len": model.config.max_model_len,
            "vocab_size": model.vocab_size,
            "digest": model.digest,
            "parent": model.parent,
            "task": "generate" if model.can("generate") else model.pooler.purpose,
            "has_chat_template": model.tokenizer.has_chat_template,
        }

    def generating(
        path: str, kind: type[_Body], reply: Callable[[Generation, _Body], Reply]
    ) -> Route:
        def check(given: dict[str, Any]) -> tuple[_Body, Any]:
            body = kind.parse(given)
            return body, body.to_request()

        async def generate(request: Request) -> Response:
            body, wanted = await read_body(request, service.lanes, check)
            holds: Holds = "delta" if body.stream and not body.repeats_answer else "whole"
            generation = await service.generate(wanted, holds)
            return GenerationResponse(generation, reply(generation, body), body.stream)

        return Route(path, generate, methods=["POST"])

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(card, service.models.offered))})

    async def model(request: Request) -> Response:
        return JSONResponse(card(service.models.get(request.path_params["name"])))

    async def health(request: Request) -> Response:
        ready = reporter.is_ready()
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    async def liveness(request: Request) -> Response:
        return JSONResponse({"live": True})

    async def status(request: Request) -> Response:
        return JSONResponse(status_json(await reporter.status()))

    async def metrics(request: Request) -> Response:
        text = generate_latest((await reporter.fresh_metrics()).registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def version(request: Request) -> Response:
        return JSONResponse({"version": paddock.__version__})

    @functools.cache
    def document() -> bytes:
        return json.dumps(describe(routes)).encode()

    async def openapi(request: Request) -> Response:
        return Response(document(), media_type="application/json")

    routes = [
        generating("/v1/chat/completions", ChatBody, ChatReply),
        generating("/v1/completions", CompletionBody, CompletionReply),
        *responses_routes(service),
        generating("/v1/messages", MessagesBody, MessagesReply),
        *tokenizer_routes(service),
        *pooling_routes(service),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/health/live", liveness),
        Route("/status", status),
        Route("/metrics", metrics),
        Route("/version", version),
        Route("/openapi.json", openapi),
    ]
    return Router([*routes, *page_routes()])
