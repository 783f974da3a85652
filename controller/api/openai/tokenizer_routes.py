"""vLLM's routes for the tokenizer, and Anthropic's for counting."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from paddock.controller.api.anthropic.requests import MessagesBody
from paddock.controller.api.bodies import Body, Many
from paddock.controller.api.http.body import read_body
from paddock.controller.api.http.json_writer import Items, Text
from paddock.controller.api.http.responses import JsonResponse
from paddock.controller.api.openai.requests import ChatFields
from paddock.controller.requests.request import Prompt
from paddock.controller.requests.service import RequestService

_TOKENS_AT_ONCE = 4096


class _Tokenize(Body):
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeText(_Tokenize):
    prompt: str


class TokenizeChat(_Tokenize, ChatFields):
    pass


class Detokenize(Body):
    tokens: Many[int]


def _to_tokenize(given: dict[str, Any]) -> tuple[_Tokenize, Prompt]:
    body = TokenizeChat.parse(given) if given.get("messages") else TokenizeText.parse(given)
    return body, body.prompt if isinstance(body, TokenizeText) else body.to_conversation()


def _to_count(given: dict[str, Any]) -> tuple[MessagesBody, Prompt]:
    body = MessagesBody.parse(given)
    return body, body.to_conversation()


def tokenizer_routes(service: RequestService) -> list[Route]:
    lanes = service.lanes

    async def tokenize(request: Request) -> Response:
        body, prompt = await read_body(request, lanes, _to_tokenize)
        model = service.models.get(body.model)
        tokens = await service.tokenize(model, prompt, body.add_special_tokens)
        spelt = Items(map(model.tokenizer.vocabulary.spelling, tokens), _TOKENS_AT_ONCE)
        return JsonResponse(
            {
                "count": len(tokens),
                "max_model_len": model.config.max_model_len,
                "tokens": Items(tokens, _TOKENS_AT_ONCE),
                "token_strs": spelt if body.return_token_strs else None,
            }
        )

    async def detokenize(request: Request) -> Response:
        body = await read_body(request, lanes, Detokenize.parse)
        model = service.models.get(body.model)
        return JsonResponse({"prompt": Text(await service.detokenize(model, body.tokens))})

    async def tokenizer_info(request: Request) -> Response:
        tokenizer = (model := service.models.get(request.query_params.get("model"))).tokenizer
        facts = {
            "chat_template": tokenizer.chat_template,
            "model_max_length": model.config.max_model_len,
        }
        return JSONResponse({**tokenizer.named_tokens, **facts})

    async def count_tokens(request: Request) -> Response:
        body, prompt = await read_body(request, lanes, _to_count)
        model = service.models.get(body.model)
        return JSONResponse({"input_tokens": len(await service.tokenize(model, prompt))})

    return [
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
        Route("/tokenizer_info", tokenizer_info),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
