"""Shares a model's tokens among keys. The key that has had least for its share goes next."""

import math
import time
from collections.abc import Iterable, Iterator

from paddock.controller.routing.job import Job
from paddock.controller.routing.queue import Queue
from paddock.controller.security.accounts import Account

# A job that has waited this long goes first among its key's.
_PATIENCE_SECONDS = 60
# For this long after a key's last token, others still count it as present.
_PRESENCE_SECONDS = 60


class _Line:
    def __init__(self) -> None:
        self.queue = Queue()
        self.served = 0.0  # tokens, over its share
        self.seen_at = 0.0


class Shares:
    def __init__(self) -> None:
        self._lines: dict[Account, _Line] = {}
        self._clock = 0.0  # what the line that last started a job had been served

    def __iter__(self) -> Iterator[Job]:
        return (job for line in self._lines.values() for job in line.queue.jobs)

    def __len__(self) -> int:
        return sum(len(line.queue.jobs) for line in self._lines.values())

    @property
    def requests(self) -> int:
        return sum(line.queue.requests for line in self._lines.values())

    @property
    def is_contested(self) -> bool:
        return len(self._lines) > 1

    def add(self, jobs: Iterable[Job]) -> None:
        """They are of one request."""
        for first in (listed := list(jobs))[:1]:
            line = self._line(first.account)
            if not line.queue.jobs:  # what it did not use while it was away is not saved up
                line.served = max(line.served, self._clock)
            line.queue.add(listed)

    def remove(self, job: Job) -> bool:
        line = self._lines.get(job.account)
        return line is not None and line.queue.remove(job)

    def take_to_start(self, job: Job) -> Job:
        line = self._lines[job.account]
        self._clock = max(self._clock, line.served)
        return line.queue.take_to_start(job)

    def charge(self, account: Account, tokens: int) -> None:
        self._line(account).served += tokens / account.terms.share

    def in_order(self, now: float) -> Iterator[Job]:
        """Each once. The caller may take the one that it was given."""
        places: dict[_Line, int] = {}
        for account, line in list(self._lines.items()):
            if line.queue.jobs:
                places[line] = 0
                line.queue.age(now - _PATIENCE_SECONDS)
            elif now - line.seen_at > _PRESENCE_SECONDS:
                del self._lines[account]
        while places:
            line = min(places, key=lambda one: one.served)
            jobs, at = line.queue.jobs, places[line]
            yield (job := jobs[at])
            places[line] = at = at + (at < len(jobs) and jobs[at] is job)
            if at >= len(jobs):
                del places[line]

    def to_turn_away(self, account: Account, priority: int) -> Job | None:
        """From a full queue: of the key that takes most of it, or else a less urgent of its own."""

        def taken(one: Account) -> float:
            waiting = len(self._lines[one].queue.jobs) if one in self._lines else 0
            return (waiting + (one is account)) / one.terms.share

        most = max([account, *self._lines], key=taken)
        if most not in self._lines:
            return None
        return self._lines[most].queue.least_urgent(priority if most is account else -math.inf)

    def _line(self, account: Account) -> _Line:
        if (line := self._lines.get(account)) is None:
            line = self._lines[account] = _Line()
            line.served = self._clock
        line.seen_at = time.monotonic()
        return line
