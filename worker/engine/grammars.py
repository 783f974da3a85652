"""Compiles grammars on threads of their own, while the engine goes on stepping."""

import contextlib
import functools
import os
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

from paddock.proto import worker_pb2 as pb
from paddock.text.answers.compiling import KEPT_GRAMMARS, CompilerThreads

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class _Tokens:
    """A vocabulary in the form that llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, vocabulary: pb.Vocabulary) -> None:
        self.tokens = list(vocabulary.tokens)
        self.special_token_ids = list(vocabulary.special)
        self.eos_token_id = vocabulary.end[0]

    def __call__(self, text: str | bytes) -> list[int]:
        raise NotImplementedError("our grammars set no_forcing, so no text is ever tokenized")


class Grammars:
    def __init__(self) -> None:
        self.vocabulary: pb.Vocabulary | None = None
        self._threads = CompilerThreads(_leave_the_engines_core)
        self._compiled = functools.lru_cache(KEPT_GRAMMARS)(self._compile)

    def start(self, request: pb.Request) -> "Future[LLMatcher]":
        """A matcher that has read the request's output so far. It may be in its error state."""
        return self._threads.submit(self._matcher, request.grammar, list(request.output))

    def _matcher(self, grammar: str, output: list[int]) -> "LLMatcher":
        matcher = self._compiled(grammar).deep_copy()
        matcher.consume_tokens(output)
        return matcher

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        # The usual limit is passed by an object with 500 optional properties.
        limits = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        assert self.vocabulary is not None
        wrapped = TokenizerWrapper(_Tokens(self.vocabulary))
        return LLTokenizer(wrapped, eos_token=list(self.vocabulary.end))


def _leave_the_engines_core() -> None:
    """A new thread inherits the one core of the engine's. It may use any of the worker's."""
    cpus: set[int] = set()
    for thread in threading.enumerate():
        with contextlib.suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(thread.native_id or 0)
    os.sched_setaffinity(0, cpus)
