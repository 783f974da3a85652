"""Which of a client's controllers to try next, and how to go on with a stream that broke."""

import itertools
import time

from paddock.contract.errors import RequestError
from paddock.proto import inference_pb2 as api

# A call fails once it has got nothing from any controller for this long.
_PATIENCE_SECONDS, _PAUSE_SECONDS = 30.0, 0.2
# One that has failed is tried last for this long.
_SHUNNED_SECONDS = 10.0


class Rota:
    def __init__(self, count: int, retries: bool) -> None:
        self.retries, self._failed_at, self._turn = retries, [-_SHUNNED_SECONDS] * count, 0

    def order(self, spreads: bool) -> list[int]:
        """Without spreading, calls keep to one controller, whose ids for workers are its own."""
        count, now = len(self._failed_at), time.monotonic()
        self._turn += spreads
        turns = [(n + self._turn * spreads) % count for n in range(count)]
        return sorted(turns, key=lambda n: now - self._failed_at[n] < _SHUNNED_SECONDS)

    def shun(self, index: int) -> None:
        self._failed_at[index] = time.monotonic()


class Attempts:
    """At one call."""

    def __init__(self, rota: Rota, timeout: float | None, spreads: bool = True) -> None:
        self._rota, self._order, self._index = rota, rota.order(spreads), 0
        self._turns = itertools.count()
        self._since = 0.0  # of the first failure after which nothing has come
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def next(self) -> tuple[int, float]:
        """A controller's index, and how long to pause before trying it."""
        turn = next(self._turns)
        self._index = self._order[turn % len(self._order)]
        return self._index, _PAUSE_SECONDS * (turn > 0 and turn % len(self._order) == 0)

    @property
    def timeout(self) -> float | None:
        return self._deadline and max(0, self._deadline - time.monotonic())

    def note_progress(self) -> None:
        self._since = 0.0

    def forgive(self, error: RequestError) -> None:
        """Raises it, unless another attempt may help."""
        self._since = self._since or time.monotonic()
        is_late = time.monotonic() - self._since > _PATIENCE_SECONDS
        if error.code != "UNAVAILABLE" or not self._rota.retries or is_late:
            raise error from None
        self._rota.shun(self._index)


class Transcript:
    """Keeps a stream's request such that sending it again goes on where the stream is."""

    def __init__(self, request: api.GenerateRequest) -> None:
        self.request, self.is_complete = request, False
        self._finished: set[int] = set()

    def add(self, response: api.GenerateResponse) -> bool:
        """Returns whether it is news, and not a piece that only keeps the connection open."""
        request, is_news = self.request, response.HasField("usage")
        self.is_complete = is_news
        if not request.resume.choices:
            request.seed = response.seed
            request.resume.choices.extend(api.TokenIds() for _ in range(request.n or 1))
        request.resume.digest = request.resume.digest or response.digest
        for choice in response.choices:
            request.resume.choices[choice.index].ids.extend(choice.token_ids)
            if choice.index not in self._finished:
                is_news |= bool(choice.token_ids or choice.finish_reason)
            if choice.finish_reason:
                self._finished.add(choice.index)
        return is_news
