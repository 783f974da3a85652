"""Embeddings and reranking: from texts to a request for vectors, and from those to an answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from paddock.contract.errors import PaddockError, RequestError
from paddock.contract.requests import Pool
from paddock.controller.requests.inputs.processor import InputProcessor
from paddock.controller.requests.request import (
    MAX_CHOICES,
    Passage,
    PoolingRequest,
)
from paddock.controller.settings import RequestSettings
from paddock.models.checkpoint import Checkpoint
from paddock.models.pooling import Pooling, read_framing
from paddock.text.passages import Passages
from paddock.text.tokenizer import Tokenizer


class Ranked(NamedTuple):
    place: int  # among the request's documents
    score: float
    odds: float  # their logarithm


@dataclass(frozen=True)
class _Task:
    pooling: Pooling
    passages: Passages


class Pooler:
    """`shared` are the fields of a BaseRequest."""

    def __init__(
        self, origin: str, model: Checkpoint, settings: RequestSettings, inputs: InputProcessor
    ) -> None:
        self._width, self._context = model.config.hidden_size, inputs.context
        self._takes_ids = settings.allow_embedding_token_ids
        self._tokenizer, self._inputs = inputs.tokenizer, inputs
        self._task: _Task | None = None
        self._why_not = "it names no pooling, and the server was started without --pooling"
        must_work = settings.pooling != "auto" or not model.generates
        try:
            self._task = _read_task(origin, model, settings, inputs.tokenizer)
        except PaddockError as error:
            if must_work:
                raise
            self._why_not = str(error).replace(f"{model.folder}/", "")
        if self._task is None and must_work:
            raise PaddockError(
                f"{origin} has no output layer (lm_head.weight) to generate "
                "with, and names no pooling; for embeddings, choose one with --pooling"
            )

    @property
    def purpose(self) -> str | None:
        if self._task is None:
            return None
        return "rerank" if self._task.pooling.kind == "logits" else "embed"

    def to_embed(
        self,
        inputs: Sequence[str | list[int]],
        dimensions: int | None,
        prompt_name: str | None,
        truncate: int | None,
        **shared: Any,
    ) -> PoolingRequest:
        task = self._ready_to("embed", len(inputs), "input")
        if dimensions is not None and not 0 < dimensions <= self._width:
            raise RequestError(f"dimensions must be from 1 to {self._width}", field="dimensions")
        limit = self._limit(truncate)
        if not all(inputs):
            raise RequestError("an input is empty", field="input")
        if not self._takes_ids and not all(isinstance(one, str) for one in inputs):
            raise RequestError(
                "input must be text, since another tokenizer's ids would give wrong vectors. In "
                "LangChain, set check_embedding_ctx_length=False. To send this model's own ids, "
                "start the server with --allow-embedding-token-ids",
                field="input",
            )
        prompt = task.passages.prompt_named(prompt_name)

        def encode(given: str | list[int]) -> list[int]:
            if isinstance(given, list):
                return given[:limit]
            return self._encode(task, prompt, limit, user=given)

        passages = [Passage(len(one), partial(encode, one)) for one in inputs]
        return PoolingRequest(passages, Pool(task.pooling.kind, task.pooling.outputs), **shared)

    def embedding(
        self, pooled: Sequence[float], dimensions: int | None, normalize: bool | None = None
    ) -> list[float]:
        """`normalize` overrules the checkpoint."""
        assert self._task is not None
        vector = list(pooled[:dimensions])
        if not (self._task.pooling.normalize if normalize is None else normalize):
            return vector
        length = math.hypot(*vector) or 1
        return [x / length for x in vector]

    def to_rerank(
        self,
        query: str,
        documents: Sequence[str],
        instruction: str | None,
        max_tokens_per_doc: int | None,
        truncate: int | None = None,
        **shared: Any,
    ) -> PoolingRequest:
        task = self._ready_to("rerank", len(documents), "documents")
        if not query:
            raise RequestError("the query is empty", field="query")
        if max_tokens_per_doc is not None and max_tokens_per_doc < 1:
            raise RequestError("max_tokens_per_doc must be at least 1", field="max_tokens_per_doc")
        prompt, limit = instruction or task.passages.prompt_named(None), self._limit(truncate)

        def encode(document: str) -> list[int]:
            if max_tokens_per_doc:
                document = self._tokenizer.shorten(document, min(max_tokens_per_doc, self._context))
            return self._encode(task, prompt, limit, query=query, document=document)

        each = len(prompt) + len(query)
        passages = [Passage(each + len(one), partial(encode, one)) for one in documents]
        return PoolingRequest(passages, Pool(task.pooling.kind, task.pooling.outputs), **shared)

    def ranking(self, vectors: Sequence[Sequence[float]], top_n: int | None) -> list[Ranked]:
        """Best first. A score is the sigmoid of the model's log-odds."""
        odds = [vector[0] - sum(vector[1:]) for vector in vectors]
        best = sorted(range(len(odds)), key=lambda place: -odds[place])[: top_n or None]
        return [Ranked(n, 1 / (1 + math.exp(min(-odds[n], 700))), odds[n]) for n in best]

    def _ready_to(self, purpose: str, count: int, field: str) -> _Task:
        if self._task is None or purpose != self.purpose:
            cause = self._why_not if self._task is None else f"it is made to {self.purpose}"
            raise RequestError(f"this model cannot {purpose}: {cause}", "FAILED_PRECONDITION")
        if not 0 < count <= MAX_CHOICES:
            raise RequestError(f"{field} must hold 1 to {MAX_CHOICES} texts", field=field)
        return self._task

    def _limit(self, truncate: int | None) -> int | None:
        if truncate is not None and truncate != -1 and truncate < 1:
            raise RequestError(
                "truncate_prompt_tokens must be -1 or at least 1", field="truncate_prompt_tokens"
            )
        return truncate and (self._context if truncate < 0 else min(truncate, self._context))

    def _encode(self, task: _Task, prompt: str, limit: int | None, **texts: str) -> list[int]:
        """With a limit, the last text is cut. What follows it stays, since that may be pooled."""
        if limit is None:
            return self._encode_whole(task, prompt, texts)
        role, text = list(texts.items())[-1]
        room = limit - len(self._encode_whole(task, prompt, texts | {role: ""}))
        while room > 0:
            shorter = texts | {role: self._tokenizer.shorten(text, room)}
            if len(tokens := task.passages.encode(prompt, shorter, 2 * self._context)) <= limit:
                return tokens
            room -= len(tokens) - limit
        raise RequestError(
            f"{limit} tokens leave no room for the text", field="truncate_prompt_tokens"
        )

    def _encode_whole(self, task: _Task, prompt: str, texts: dict[str, str]) -> list[int]:
        tokens = task.passages.encode(prompt, texts, self._context)
        if len(tokens) > self._context:
            raise self._inputs.too_long(f"an input has {len(tokens)} tokens")
        return tokens


def _read_task(
    origin: str, checkpoint: Checkpoint, settings: RequestSettings, tokenizer: Tokenizer
) -> _Task | None:
    config, wanted = checkpoint.config, settings.pooling
    is_qwen3 = wanted == "yes-no" or "qwen3-reranker" in origin.lower()
    # llama.cpp's converter makes a classifier of no other model that we read.
    is_qwen3 |= config.is_gguf and config.labels > 0
    pooling = None
    if wanted == "auto":
        pooling = checkpoint.pooling
    elif wanted != "yes-no":
        pooling = Pooling(wanted, normalize=True)
    if pooling is None and is_qwen3:
        answers = [tokenizer.encode(word, add_special_tokens=False) for word in ("yes", "no")]
        if not checkpoint.generates or any(len(tokens) != 1 for tokens in answers):
            raise PaddockError("--pooling yes-no needs a model that can say each in one token")
        pooling = Pooling("logits", outputs=tuple(tokens[0] for tokens in answers))
    if pooling is None:
        return None
    if pooling.kind == "cls" and not checkpoint.graph.is_bidirectional:
        raise PaddockError("the pooling 'cls' needs an encoder, whose first token sees the text")
    if max(pooling.outputs, default=-1) >= checkpoint.outputs:
        raise PaddockError("the model's score is made of an output that it does not have")
    framing, scores = read_framing(checkpoint.folder), pooling.kind == "logits"
    return _Task(pooling, Passages(tokenizer, framing, scores, is_qwen3))
