"""Turns a request into work for the fleet, or refuses it."""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from paddock.block_hash import extend_hashes
from paddock.checkpoint.generation_defaults import read_generation_defaults
from paddock.controller.deployment import Deployment
from paddock.controller.fleet.router import Router
from paddock.controller.generation.choice import Choice
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.ledger import Ledger
from paddock.controller.generation.orders import Orders
from paddock.controller.generation.request import Prompt, Request, request_id
from paddock.controller.generation.transcriber import Transcriber
from paddock.controller.generation.vectors import Vectors
from paddock.controller.metrics import Metrics
from paddock.errors import RequestError
from paddock.proto import worker_pb2 as pb
from paddock.text.answers.compiling import CompilerThreads, find_fault
from paddock.text.conversation import Conversation
from paddock.text.detokenizer import Detokenizer, decode
from paddock.text.tokenizer import Tokenizer

_Result = TypeVar("_Result")

# Up to this many characters or tokens, the work takes less time than a thread would add.
_INLINE_SIZE = 1000
# Enough of a prompt's end to tell whether it has opened or closed a thought.
_END_TOKENS = 16


class _Prepared(NamedTuple):
    tokens: list[int]
    end: str
    order: pb.Request
    hashes: list[bytes]


class GenerationService:
    def __init__(self, deployment: Deployment, router: Router, metrics: Metrics) -> None:
        folder, self._settings = deployment.checkpoint.folder, deployment.settings
        self.deployment = deployment
        self.model_name = deployment.model_name
        self.max_model_len = deployment.max_model_len
        self.vocab_size = deployment.checkpoint.config.vocab_size
        self.tokenizer = Tokenizer(folder, self._settings.chat_options)
        self.ledger = Ledger(self._settings, metrics, self.tokenizer.vocabulary)
        self.is_closed = False
        defaults = read_generation_defaults(folder)
        ends = {*defaults.end_tokens, self.tokenizer.end_token}
        self.end_tokens = sorted(end for end in ends if end is not None and end < self.vocab_size)
        self._orders = Orders(deployment, defaults, self.end_tokens)
        self.vectors = Vectors(deployment, self.tokenizer, self._orders)
        self._router = router
        self._compiler = CompilerThreads()
        self._ids = itertools.count(1)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise RequestError(
                f"the model {name[:200]!r} is not served here; this server has {self.model_name!r}",
                "NOT_FOUND",
                "model",
            )

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        return await _sized(_size(prompt), lambda: self._encode(prompt, add_special_tokens))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        def work() -> str:
            self._orders.check_tokens(tokens, "tokens")
            return decode(self.tokenizer.vocabulary, tokens)

        return await _sized(len(tokens), work)

    async def prepare(self, request: Request, name: str | None = None) -> Generation:
        """The caller must enter the generation at once."""
        self.check_model(request.model)
        if self.is_closed:
            raise RequestError("the server is shutting down", "UNAVAILABLE", retry_after=1)
        self._router.make_room(request.priority, self.ledger.preparing)
        # -1 asks for a random seed, as in vLLM. Ours fit a double, for JavaScript clients.
        seed = secrets.randbits(48) if request.seed is None or request.seed == -1 else request.seed
        self.ledger.preparing += 1
        try:
            prompts = await _sized(
                sum(map(_size, request.prompts)),
                lambda: [self._prepare_prompt(request, one, seed) for one in request.prompts],
            )
            vocabulary = await self._add_grammar(request, prompts)
        finally:
            self.ledger.preparing -= 1
        choices: list[Choice] = []
        for given, prompt in zip(request.prompts, prompts, strict=True):
            for _ in range(request.n):
                choices.append(self._choice(len(choices), request, given, prompt))
                choices[-1].vocabulary = vocabulary
        return Generation(
            name or request_id(),
            request,
            [prompt.tokens for prompt in prompts],
            seed,
            choices,
            self._router,
            self._settings.stream_keep_alive,
            self.ledger.note,
        )

    def _encode(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, Conversation):
            return self.tokenizer.encode_chat(prompt)
        return (
            prompt
            if isinstance(prompt, list)
            else self.tokenizer.encode(prompt, add_special_tokens)
        )

    def _prepare_prompt(self, request: Request, prompt: Prompt, seed: int) -> _Prepared:
        size, limit = _size(prompt), self.max_model_len
        is_text = not isinstance(prompt, list)
        if is_text and size > limit and size > limit * self.tokenizer.longest_token:
            raise self._orders.too_long(f"the prompt has {size} characters, far more")
        tokens = self._encode(prompt, request.add_special_tokens)
        order, hashes = self._orders.make(request, tokens, seed), list[bytes]()
        if self._settings.enable_prefix_caching:
            extend_hashes(hashes, tokens, self._settings.block_size, order.cache_salt)
        is_chat = isinstance(prompt, Conversation)
        end = decode(self.tokenizer.vocabulary, tokens[-_END_TOKENS:]) if is_chat else ""
        return _Prepared(tokens, end, order, hashes)

    async def _add_grammar(
        self, request: Request, prompts: list[_Prepared]
    ) -> pb.Vocabulary | None:
        """If there is one, returns what a worker needs in order to follow it."""
        first, constraint = request.prompts[0], request.constraint
        chat = first if isinstance(first, Conversation) else None
        if not (constraint or (chat and chat.needs_grammar)):
            return None

        def work() -> pb.Vocabulary:
            field = constraint.field if constraint else "tools"
            if not self.end_tokens:
                raise RequestError(f"{field} needs a model with an end-of-text token", field=field)
            grammar = self.tokenizer.dialect.grammar(constraint, chat, prompts[0].end)
            if fault := find_fault(grammar):
                raise RequestError(f"{field} cannot be enforced: {fault}", field=field)
            for prompt in prompts:
                prompt.order.grammar = grammar
                prompt.order.stop_tokens.extend(self.end_tokens)  # nothing can follow its end
            return self._vocabulary

        return await asyncio.wrap_future(self._compiler.submit(work))

    @cached_property
    def _vocabulary(self) -> pb.Vocabulary:
        vocabulary = self.tokenizer.vocabulary
        tokens = list(map(vocabulary.bytes_of, range(self.vocab_size)))
        special = {token for token in vocabulary.special if token < self.vocab_size}
        return pb.Vocabulary(
            tokens=tokens, special=special | {*self.end_tokens}, end=self.end_tokens
        )

    def _choice(self, index: int, request: Request, given: Prompt, prompt: _Prepared) -> Choice:
        order = pb.Request()
        order.CopyFrom(prompt.order)
        order.id, order.sampling.choice = next(self._ids), index % request.n
        vocabulary, dialect = self.tokenizer.vocabulary, self.tokenizer.dialect
        is_chat = isinstance(given, Conversation)
        parser = dialect.parser(given, prompt.end) if isinstance(given, Conversation) else None
        kept = dialect.markers if parser else ()
        detokenizer = Detokenizer(
            vocabulary,
            after=() if is_chat else prompt.tokens,
            keep=kept if request.skip_special_tokens else vocabulary.special,
        )
        transcriber = Transcriber(request, detokenizer, parser)
        return Choice(index, order, prompt.hashes, vocabulary, transcriber)


def _size(prompt: Prompt) -> int:
    return prompt.characters if isinstance(prompt, Conversation) else len(prompt)


async def _sized(size: int, work: Callable[[], _Result]) -> _Result:
    return work() if size <= _INLINE_SIZE else await asyncio.to_thread(work)
