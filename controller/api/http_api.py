"""The HTTP front end's routes."""

import time
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from paddock.controller.api.http_body import read_json_body
from paddock.controller.api.http_responses import GenerationResponse, error_body, error_response
from paddock.controller.api.openai_replies import ChatReply, CompletionReply
from paddock.controller.api.openai_requests import ChatBody, CompletionBody
from paddock.controller.generation.service import GenerationService
from paddock.controller.status import StatusReporter
from paddock.errors import RequestError
from paddock.status_json import status_json


def make_app(service: GenerationService, reporter: StatusReporter) -> Starlette:
    card = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "paddock",
        "max_model_len": service.max_model_len,
        "vocab_size": service.vocab_size,
    }

    async def completions(request: Request) -> Response:
        body = CompletionBody.parse(await read_json_body(request))
        generation = await service.prepare(body.to_request())
        return GenerationResponse(generation, CompletionReply(generation, body, service), body)

    async def chat_completions(request: Request) -> Response:
        body = ChatBody.parse(await read_json_body(request))
        generation = await service.prepare(body.to_request())
        return GenerationResponse(generation, ChatReply(generation, service), body)

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        service.check_model(request.path_params["name"])
        return JSONResponse(card)

    async def health(request: Request) -> Response:
        ready = reporter.is_ready()
        return JSONResponse({"ready": ready}, 200 if ready else 503)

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
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/chat/completions", chat_completions, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/status", status),
        Route("/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers=handlers)


async def _refuse(request: Request, error: RequestError) -> Response:
    return error_response(error)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    cause = RequestError(f"{error.detail}: {request.method} {request.scope['path'][:200]!r}")
    return JSONResponse(error_body(cause), error.status_code, error.headers)


async def _nobody_listens(request: Request, error: ClientDisconnect) -> Response:
    return error_response(RequestError("the client went away", "CANCELLED"))
