"""vLLM's routes for the tokenizer, and Anthropic's for counting."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from paddock.controller.api.anthropic_requests import MessagesBody
from paddock.controller.api.bodies import Body
from paddock.controller.api.http_body import read_json_body
from paddock.controller.api.openai_requests import ChatFields
from paddock.controller.generation.service import GenerationService


class _Tokenize(Body):
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _TokenizeText(_Tokenize):
    prompt: str


class _TokenizeChat(_Tokenize, ChatFields):
    pass


class _Detokenize(Body):
    tokens: list[int]


def tokenizer_routes(service: GenerationService) -> list[Route]:
    tokenizer = service.tokenizer

    async def tokenize(request: Request) -> Response:
        given = await read_json_body(request)
        body = _TokenizeChat.parse(given) if given.get("messages") else _TokenizeText.parse(given)
        service.check_model(body.model)
        prompt = body.prompt if isinstance(body, _TokenizeText) else body.to_conversation()
        tokens = await service.tokenize(prompt, body.add_special_tokens)
        spelt = list(map(tokenizer.vocabulary.spelling, tokens)) if body.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": service.max_model_len}
        return JSONResponse(sizes | {"tokens": tokens, "token_strs": spelt})

    async def detokenize(request: Request) -> Response:
        body = _Detokenize.parse(await read_json_body(request))
        service.check_model(body.model)
        return JSONResponse({"prompt": await service.detokenize(body.tokens)})

    async def tokenizer_info(request: Request) -> Response:
        facts = {
            "chat_template": tokenizer.chat_template,
            "model_max_length": service.max_model_len,
        }
        return JSONResponse({**tokenizer.named_tokens, **facts})

    async def count_tokens(request: Request) -> Response:
        body = MessagesBody.parse(await read_json_body(request))
        service.check_model(body.model)
        return JSONResponse({"input_tokens": len(await service.tokenize(body.to_conversation()))})

    return [
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
        Route("/tokenizer_info", tokenizer_info),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
