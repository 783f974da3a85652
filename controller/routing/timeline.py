"""Where one sequence's time goes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

Kind = Literal["queue", "prefill", "decode", "preempted", "failover"]
# After so many, which only a thrashing cache reaches, phases are added up but not kept.
_MOST_PHASES = 64


class Phase(NamedTuple):
    kind: Kind
    start: float
    end: float
    worker: int | None


class Timings(NamedTuple):
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    preemptions: int
    failovers: int
    cached_tokens: int


class Timeline:
    """Its times are of the monotonic clock. The last two kinds of phase are waits, like a queue."""

    __slots__ = "_ended", "_seconds", "_since", "_worker", "failovers", "kind", "preemptions"

    def __init__(self, now: float) -> None:
        self.kind: Kind = "queue"
        self.preemptions = self.failovers = 0
        self._since = now
        self._worker: int | None = None
        self._ended: list[Phase] = []
        self._seconds: dict[Kind, float] = {}

    def enter(self, kind: Kind, now: float, worker: int | None = None) -> None:
        now = max(now, self._since)
        self._seconds[self.kind] = self._seconds.get(self.kind, 0) + now - self._since
        if len(self._ended) < _MOST_PHASES:
            self._ended.append(Phase(self.kind, self._since, now, self._worker))
        self.kind, self._since, self._worker = kind, now, worker
        self.preemptions += kind == "preempted"
        self.failovers += kind == "failover"

    def phases(self, end: float) -> Iterator[Phase]:
        yield from self._ended
        if end > self._since:
            yield Phase(self.kind, self._since, end, self._worker)

    def timings(self, end: float, cached_tokens: int) -> Timings:
        seconds = self._seconds.copy()
        seconds[self.kind] = seconds.get(self.kind, 0) + max(0, end - self._since)
        prefill, decode = seconds.pop("prefill", 0.0), seconds.pop("decode", 0.0)
        times = (round(one, 4) for one in (sum(seconds.values(), 0.0), prefill, decode))
        queue, prefill, decode = times
        return Timings(queue, prefill, decode, self.preemptions, self.failovers, cached_tokens)
