"""A request under way, as a front end sees it."""

import asyncio
import secrets
import time
from types import TracebackType
from typing import Self

from paddock.controller.fleet.router import Router
from paddock.controller.generation.choice import Choice
from paddock.controller.generation.request import Piece, Request, Usage
from paddock.controller.metrics import Metrics
from paddock.errors import RequestError


class Generation:
    """Runs inside a `with` block, and yields pieces. Leaving it aborts what is unfinished."""

    def __init__(
        self,
        request: Request,
        prompts: list[list[int]],
        seed: int,
        router: Router,
        metrics: Metrics,
    ) -> None:
        self.id = secrets.token_hex(12)
        self.request = request
        self.prompts = prompts
        self.seed = seed
        self.choices: list[Choice] = []
        self._router = router
        self._metrics = metrics
        self._pieces = asyncio.Queue[Piece | RequestError]()
        self._unfinished = len(prompts) * request.n
        self._outcome = "cancelled"
        self._started = time.monotonic()
        self._has_output = False

    @property
    def is_finished(self) -> bool:
        """Whether the last piece has been handed out."""
        return not self._unfinished

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(map(len, self.prompts)),
            completion_tokens=sum(len(choice.request.output) for choice in self.choices),
            cached_tokens=sum(c.cached_tokens or 0 for c in self.choices[:: self.request.n]),
        )

    def deliver(self, item: Piece | RequestError) -> None:
        self._pieces.put_nowait(item)

    async def whole(self) -> list[Piece]:
        choices = [Piece(index) for index in range(len(self.choices))]
        async for piece in self:
            choices[piece.index].extend(piece)
        return choices

    def __enter__(self) -> Self:
        for choice in self.choices:
            self._router.submit(choice)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        for choice in self.choices:
            self._router.cancel(choice)
        self._metrics.requests.labels("completed" if self.is_finished else self._outcome).inc()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        if self.is_finished:
            raise StopAsyncIteration
        piece = await self._pieces.get()
        if isinstance(piece, RequestError):
            self._outcome = "cancelled" if piece.code == "CANCELLED" else "failed"
            raise piece
        if not self._has_output:
            self._has_output = True
            self._metrics.time_to_first_token.observe(time.monotonic() - self._started)
            self._metrics.prompt_tokens.inc(sum(map(len, self.prompts)))
        self._metrics.generated_tokens.inc(len(piece.token_ids))
        self._unfinished -= piece.finish is not None
        return piece
