"""A request for text under way, as a front end sees it."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from paddock.contract.errors import RequestError
from paddock.controller.requests.outputs.choice import Choice
from paddock.controller.requests.outputs.logprobs import NO_SCORES, bytes_per_score
from paddock.controller.requests.outputs.running import RunningRequest
from paddock.controller.requests.request import Delta, Joiner, Request

if TYPE_CHECKING:
    from paddock.controller.served_model import ServedModel

# With more unread deltas than this, a request gives up its places until its client has caught up.
_UNREAD_DELTAS, _UNREAD_PER_CHOICE = 512, 8
_DELTA_BYTES, _SCORES_BYTES = 500, 1500
# An answer's length is not known, so it is paid for this many tokens and deltas ahead.
_TOKENS_AHEAD, _DELTAS_AHEAD = 64, 16


class Generation(RunningRequest):
    def __init__(
        self,
        model: "ServedModel",
        request: Request,
        seed: int,
        choices: list[Choice],
        keep_alive: float,
        token_bytes: int,
        on_change: Callable[[RunningRequest], None],
    ) -> None:
        """`token_bytes` is what each token of the answers adds to what the request holds."""
        super().__init__(model, request, choices, request.n, on_change)
        self.request, self.seed = request, seed
        self.finish_reasons: list[str] = []
        # While `read` waits, a delta in mid-answer is offered to this first. It saves waking a
        # task for each token, and returns whether it has sent the delta on.
        self.shortcut: Callable[[Delta], bool] | None = None

        self._choices = choices
        self._token_bytes, self._delta_bytes = token_bytes, _DELTA_BYTES
        if request.logprobs is not None:
            self._delta_bytes += _SCORES_BYTES + bytes_per_score(request.logprobs)
        self._tokens_paid = self._deltas_paid = 0
        self._keep_alive = keep_alive
        self._unread = [choice.resumed for choice in choices if choice.resumed]
        self.completion_tokens = sum(len(choice.output) for choice in choices)
        self.has_told_digest = False
        self._most_unread = _UNREAD_DELTAS + _UNREAD_PER_CHOICE * len(choices)
        self._unfinished = set(range(len(choices)))
        self._is_paused = self._was_read = False
        self._ticker: asyncio.TimerHandle | None = None

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    def __enter__(self) -> Self:
        self._pay_ahead()
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        if self._ticker:
            self._ticker.cancel()
        self.shortcut = None
        super().__exit__()

    async def read(self) -> list[Delta]:
        """The deltas so far, or after a long silence, none. Raises if the request has failed."""
        if not (self._unread or self._error):
            if self._is_paused:
                self._is_paused = False
                self.model.router.submit(one for one in self._choices if not one.is_finished)
            if not self._error:
                self._reader = self._loop.create_future()
                await self._reader
        deltas, self._unread, self._was_read = self._unread, [], True
        if not deltas and self._error:
            raise self._error
        if deltas:
            self._note_output()
            self.finish_reasons += (delta.finish for delta in deltas if delta.finish)
        return deltas

    def count(self, delta: Delta) -> None:
        """Call it on each delta that was read, just before it is handed on."""
        self.completion_tokens += len(delta.token_ids)
        if delta.finish:
            self._unfinished.remove(delta.index)

    def empty_delta(self) -> Delta:
        return Delta(min(self._unfinished))

    async def whole(self) -> list[Delta]:
        joiners = list(map(Joiner, range(len(self._choices))))
        while not self.is_finished:
            for delta in await self.read():
                self.count(delta)
                joiners[delta.index].add(delta)
        return [joiner.whole() for joiner in joiners]

    def _start(self) -> None:
        if self._keep_alive:
            self._tick()
        for choice in self._choices:
            choice.deliver = self._deliver

    def _deliver(self, delta: Delta) -> None:
        self._tokens_paid -= len(delta.token_ids)
        if self._tokens_paid < 0 or len(self._unread) >= self._deltas_paid:
            try:
                self._pay_ahead()
            except RequestError as error:
                self.fail(error)
                return
        is_plain = not delta.finish and delta.prompt_logprobs is NO_SCORES
        if self._reader and is_plain and self.shortcut and self.shortcut(delta):
            self.completion_tokens += len(delta.token_ids)
            self._was_read = True
            return
        self._unread.append(delta)
        if len(self._unread) > self._most_unread and not self._is_paused:
            self._is_paused = True
            self._withdraw()
        self._wake_reader()

    def _pay_ahead(self) -> None:
        if self._tokens_paid <= 0:
            tokens = sum(min(_TOKENS_AHEAD, one.max_tokens) for one in self._choices)
            self.call.charge.add(tokens * self._token_bytes)
            self._tokens_paid += tokens
        if len(self._unread) >= self._deltas_paid:
            self.call.charge.add(_DELTAS_AHEAD * self._delta_bytes)
            self._deltas_paid += _DELTAS_AHEAD

    def _tick(self) -> None:
        """Twice a period, so that no silence outlasts one and a token costs no timer."""
        if not self._was_read:
            self._wake_reader()
        self._was_read = self._ticker is None
        self._ticker = self._loop.call_later(self._keep_alive / 2, self._tick)
