"""A request under way, as a front end sees it."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from paddock.controller.fleet.router import Router
from paddock.controller.generation.choice import Choice
from paddock.controller.generation.request import Piece, Request, Usage
from paddock.errors import RequestError

# With more unread pieces than this, a request gives up its places until its client has caught up.
_UNREAD_PIECES, _UNREAD_PER_CHOICE = 512, 8


class Generation:
    """Runs inside a `with` block. Leaving it aborts what is unfinished."""

    def __init__(
        self,
        name: str,
        request: Request,
        prompts: list[list[int]],
        seed: int,
        choices: list[Choice],
        router: Router,
        keep_alive: float,
        on_change: Callable[["Generation"], None],
    ) -> None:
        self.id = name
        self.request = request
        self.prompts = prompts
        self.seed = seed
        self.started = time.monotonic()
        self.first_token_at: float | None = None
        self.outcome: str | None = None
        # The tokens that have been handed out.
        self.completion_tokens = 0
        # While `read` waits, a piece that ends nothing is offered to this first. It saves waking a
        # task for each token, and returns whether it has sent the piece on.
        self.shortcut: Callable[[Piece], bool] | None = None
        self._choices = choices
        self._router = router
        self._keep_alive = keep_alive
        self._on_change = on_change
        self._unread: list[Piece] = []
        self._most_unread = _UNREAD_PIECES + _UNREAD_PER_CHOICE * len(choices)
        self._unfinished = set(range(len(choices)))
        self._error: RequestError | None = None
        self._is_paused = self._is_reading = self._was_read = False
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._ticker: asyncio.TimerHandle | None = None

    @property
    def is_finished(self) -> bool:
        """Whether the last piece has been handed out."""
        return not self._unfinished

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=sum(map(len, self.prompts)),
            completion_tokens=self.completion_tokens,
            cached_tokens=sum(c.cached_tokens or 0 for c in self._choices[:: self.request.n]),
        )

    def __enter__(self) -> Self:
        if timeout := self.request.timeout:
            late = RequestError(f"the timeout of {timeout:g} s has passed", "DEADLINE_EXCEEDED")
            self._deadline = self._loop.call_later(timeout, self.deliver, late)
        if self._keep_alive:
            self._tick()
        for choice in self._choices:
            choice.deliver = self.deliver
        self._on_change(self)
        self._router.submit(self._choices)
        return self

    def __exit__(self, *_: object) -> None:
        for timer in filter(None, (self._deadline, self._ticker)):
            timer.cancel()
        self._withdraw()
        self.shortcut = None
        for choice in self._choices:
            del choice.deliver  # a cycle, which would keep it all until a full collection
        has_failed = self._error and self._error.code not in ("CANCELLED", "DEADLINE_EXCEEDED")
        self.outcome = "completed" if self.is_finished else "failed" if has_failed else "cancelled"
        self._on_change(self)

    def deliver(self, item: Piece | RequestError) -> None:
        if isinstance(item, Piece):
            if self._is_reading and not item.finish and self.shortcut and self.shortcut(item):
                self.completion_tokens += len(item.token_ids)
                self._was_read = True
                return
            self._unread.append(item)
            if len(self._unread) > self._most_unread and not self._is_paused:
                self._is_paused = True
                self._withdraw()
        elif self._error is None:
            self._error = item
            self._withdraw()
        self._wake_reader()

    async def read(self) -> list[Piece]:
        """The pieces so far, or after a long silence, none. Raises if the request has failed."""
        if not (self._unread or self._error):
            if self._is_paused:
                self._is_paused = False
                self._router.submit(choice for choice in self._choices if not choice.is_finished)
            if not self._error:
                self._reader, self._is_reading = self._loop.create_future(), True
                await self._reader
        pieces, self._unread, self._was_read = self._unread, [], True
        if not pieces and self._error:
            raise self._error
        if pieces and self.first_token_at is None:
            self.first_token_at = time.monotonic()
            self._on_change(self)
        return pieces

    def count(self, piece: Piece) -> None:
        """Call it on each piece that was read, just before it is handed on."""
        self.completion_tokens += len(piece.token_ids)
        if piece.finish:
            self._unfinished.remove(piece.index)

    def empty_piece(self) -> Piece:
        return Piece(min(self._unfinished))

    async def whole(self) -> list[Piece]:
        by_choice: list[list[Piece]] = [[] for _ in self._choices]
        while not self.is_finished:
            for piece in await self.read():
                self.count(piece)
                by_choice[piece.index].append(piece)
        return [Piece.join(index, pieces) for index, pieces in enumerate(by_choice)]

    def _wake_reader(self) -> None:
        self._is_reading = False
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def _withdraw(self) -> None:
        for choice in self._choices:
            self._router.withdraw(choice)

    def _tick(self) -> None:
        """Twice a period, so that no silence outlasts one and a token costs no timer."""
        if not self._was_read:
            self._wake_reader()
        self._was_read = self._ticker is None
        self._ticker = self._loop.call_later(self._keep_alive / 2, self._tick)
