"""A generation's pieces in the shapes of OpenAI's replies."""

import time
from abc import ABC, abstractmethod
from typing import Any

from paddock.controller.api.openai_requests import CompletionBody
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.request import Piece, ScoredToken
from paddock.controller.generation.service import GenerationService
from paddock.text.detokenizer import Detokenizer

Json = dict[str, Any]

# JSON has no infinity. This is what OpenAI sends for an impossible token.
_LOWEST_LOGPROB = -9999.0


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, service: GenerationService) -> None:
        self._generation = generation
        self._wants_logprobs = generation.request.logprobs is not None
        self._begun: set[int] = set()
        self._envelope = {
            "id": f"{self.id_prefix}-{generation.id}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": service.model_name,
            "seed": generation.seed,
        }

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [self._choice(piece, streamed=False) for piece in pieces]
        return self.usage_chunk() | {"object": self.whole_object, "choices": choices}

    def chunk(self, piece: Piece) -> Json:
        return self._envelope | {"choices": [self._choice(piece, streamed=True)]}

    def usage_chunk(self) -> Json:
        prompt, completion, cached = self._generation.usage
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return self._envelope | {"choices": [], "usage": usage}

    def _choice(self, piece: Piece, streamed: bool) -> Json:
        is_first = piece.index not in self._begun
        self._begun.add(piece.index)
        content = self._content(piece, is_first, streamed)
        return {"index": piece.index, **content, "finish_reason": piece.finish}

    @abstractmethod
    def _content(self, piece: Piece, is_first: bool, streamed: bool) -> Json: ...


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, piece: Piece, is_first: bool, streamed: bool) -> Json:
        message = {"role": "assistant"} if is_first else {}
        message["content"] = piece.text
        entries = [
            _chat_entry(token) | {"top_logprobs": list(map(_chat_entry, token.top))}
            for token in piece.logprobs
        ]
        logprobs = {"content": entries} if self._wants_logprobs else None
        return {"delta" if streamed else "message": message, "logprobs": logprobs}


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, generation: Generation, body: CompletionBody, service: GenerationService
    ) -> None:
        super().__init__(generation, service)
        self._echo = body.echo
        self._vocabulary = service.tokenizer.vocabulary
        self._echoed: dict[int, int] = {}

    def _content(self, piece: Piece, is_first: bool, streamed: bool) -> Json:
        text, offsets = "", list[int]()
        if self._echo and is_first:
            text, offsets = self._prompt_text(piece.index // self._generation.request.n)
            self._echoed[piece.index] = len(text)
        logprobs = None
        if self._wants_logprobs:
            tokens = piece.prompt_logprobs + piece.logprobs
            offsets += [self._echoed.get(piece.index, 0) + token.offset for token in piece.logprobs]
            logprobs = {
                "tokens": list(map(_spelling, tokens)),
                "token_logprobs": list(map(_logprob, tokens)),
                "top_logprobs": list(map(_top_by_spelling, tokens)),
                "text_offset": offsets,
            }
        return {"text": text + piece.text, "logprobs": logprobs}

    def _prompt_text(self, index: int) -> tuple[str, list[int]]:
        """The prompt as it was given, and where each of its tokens starts."""
        given = self._generation.request.prompts[index]
        detokenizer = Detokenizer(self._vocabulary, keep_special=True)
        parts = [detokenizer.add(token) for token in self._generation.prompts[index]]
        text = given if isinstance(given, str) else "".join(parts)
        offsets, at = [], 0
        for part in parts:
            offsets.append(at)
            # The tokenizer may have added a token, or a space, that the text does not have.
            at += len(next((p for p in (part, part[1:]) if text.startswith(p, at)), ""))
        return text, offsets


def _logprob(token: ScoredToken) -> float | None:
    return None if token.logprob is None else max(token.logprob, _LOWEST_LOGPROB)


def _spelling(token: ScoredToken) -> str:
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:  # part of a character: spelt out, so that no two look alike
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def _chat_entry(token: ScoredToken) -> Json:
    return {"token": _spelling(token), "logprob": _logprob(token), "bytes": list(token.bytes)}


def _top_by_spelling(token: ScoredToken) -> Json | None:
    """The likeliest tokens, and the chosen one if it is not among them."""
    if token.logprob is None:
        return None
    top: Json = {}
    for one in (*token.top, token):
        top.setdefault(_spelling(one), _logprob(one))
    return top
