"""Turns a request into work for the fleet, or refuses it."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from paddock.controller.deployment import Deployment
from paddock.controller.fleet.router import Router
from paddock.controller.generation.generation import Generation
from paddock.controller.generation.ledger import Ledger
from paddock.controller.generation.preparer import Preparer, choose_seed, size_of
from paddock.controller.generation.prompt_embeddings import PromptEmbeddings
from paddock.controller.generation.request import Prompt, Request, pictures_of, request_id
from paddock.controller.generation.vectors import Vectors
from paddock.controller.metrics import Metrics
from paddock.errors import RequestError
from paddock.text.answers.compiling import CompilerThreads
from paddock.text.detokenizer import decode

_Result = TypeVar("_Result")

# Up to this many characters or tokens, the work takes less time than a thread would add.
_INLINE_SIZE = 1000


class GenerationService(Preparer):
    def __init__(self, deployment: Deployment, router: Router, metrics: Metrics) -> None:
        super().__init__(deployment)
        self.ledger = Ledger(self._settings, metrics, self.tokenizer.vocabulary)
        self.is_closed = False
        self.vectors = Vectors(deployment, self.tokenizer, self._orders)
        self._router = router
        self._compiler = CompilerThreads()

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        read = await self.pictures.read(pictures_of(prompt))
        filled = await _sized(_work(prompt), lambda: self.encode(prompt, add_special_tokens, read))
        return filled.tokens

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
        seed = choose_seed(request)
        self.ledger.preparing += 1
        try:
            read = await self.pictures.read(request.pictures)
            prompts = await _sized(
                sum(map(_work, request.prompts)), lambda: self.prepare_prompts(request, seed, read)
            )
            if request.has_grammar:
                compiling = self._compiler.submit(lambda: self.add_grammar(request, prompts))
                await asyncio.wrap_future(compiling)
        finally:
            self.ledger.preparing -= 1
        return Generation(
            name or request_id(),
            request,
            [prompt.tokens for prompt in prompts],
            seed,
            self.choices(request, prompts),
            self._router,
            self._settings.stream_keep_alive,
            self.ledger.note,
        )


def _work(prompt: Prompt) -> int:
    if isinstance(prompt, PromptEmbeddings):
        return len(prompt.data)
    return size_of(prompt) + _INLINE_SIZE * len(pictures_of(prompt))


async def _sized(size: int, work: Callable[[], _Result]) -> _Result:
    return work() if size <= _INLINE_SIZE else await asyncio.to_thread(work)
