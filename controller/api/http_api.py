"""The HTTP front end's routes."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from paddock.controller.api.anthropic_replies import MessagesReply
from paddock.controller.api.anthropic_requests import MessagesBody
from paddock.controller.api.bodies import GenerationBody
from paddock.controller.api.http_body import read_json_body
from paddock.controller.api.http_errors import error_response
from paddock.controller.api.http_responses import GenerationResponse, Reply
from paddock.controller.api.openai_replies import ChatReply, CompletionReply
from paddock.controller.api.openai_requests import ChatBody, CompletionBody
from paddock.controller.api.responses_replies import ResponsesReply
from paddock.controller.api.responses_requests import ResponsesBody
from paddock.controller.api.tokenizer_routes import tokenizer_routes
from paddock.controller.api.vector_routes import vector_routes
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.service import GenerationService
from paddock.controller.status import StatusReporter
from paddock.errors import RequestError
from paddock.status_json import status_json

_Body = TypeVar("_Body", bound=GenerationBody)


def make_app(service: GenerationService, reporter: StatusReporter) -> Starlette:
    card = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "paddock",
        "max_model_len": service.max_model_len,
        "vocab_size": service.vocab_size,
    }

    def generating(
        path: str, kind: type[_Body], reply: Callable[[Generation, _Body, GenerationService], Reply]
    ) -> Route:
        async def generate(request: Request) -> Response:
            body = kind.parse(await read_json_body(request))
            generation = await service.prepare(body.to_request(), request.scope["request_id"])
            return GenerationResponse(generation, reply(generation, body, service), body.stream)

        return Route(path, generate, methods=["POST"])

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        service.check_model(request.path_params["name"])
        return JSONResponse(card)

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

    handlers: dict[Any, Any] = {
        RequestError: _refuse,
        HTTPException: _no_such_route,
        ClientDisconnect: _nobody_listens,
    }
    routes = [
        generating("/v1/chat/completions", ChatBody, ChatReply),
        generating("/v1/completions", CompletionBody, CompletionReply),
        generating("/v1/responses", ResponsesBody, ResponsesReply),
        generating("/v1/messages", MessagesBody, MessagesReply),
        *tokenizer_routes(service),
        *vector_routes(service),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/health/live", liveness),
        Route("/status", status),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers=handlers)


async def _refuse(request: Request, error: RequestError) -> Response:
    return error_response(error, request.scope["path"])


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    cause = RequestError(f"{error.detail}: {request.method} {request.scope['path'][:200]!r}")
    response = error_response(cause, request.scope["path"], error.status_code)
    response.headers.update(error.headers or {})
    return response


async def _nobody_listens(request: Request, error: ClientDisconnect) -> Response:
    return await _refuse(request, RequestError("the client went away", "CANCELLED"))
