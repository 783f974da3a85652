"""One key's jobs that wait in the controller, in the order that they will start."""

import itertools
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

from paddock.controller.routing.job import Group, Job

# A request with more choices than this takes turns with those that come after it.
_JOBS_A_TURN = 16

_rank = attrgetter("rank")


class Queue:
    """By priority, then by turn, then by arrival."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._by_age: dict[Job, None] = {}
        self._groups = Counter[Group | None]()
        self._arrivals = itertools.count(1)
        self._turn = 0  # the latest in which a job has started

    @property
    def requests(self) -> int:
        return len(self._groups)

    def add(self, jobs: Iterable[Job]) -> None:
        """They are of one request. Those that have waited before get their old places."""
        group = Group()
        for index, job in enumerate(jobs):
            if job.group is None:
                turn = self._turn + 1 + index // _JOBS_A_TURN
                job.group, job.rank = group, (job.priority, turn, next(self._arrivals))
            insort(self.jobs, job, key=_rank)
            self._groups[job.group] += 1
            self._by_age[job] = None

    def remove(self, job: Job) -> bool:
        at = bisect_left(self.jobs, job.rank, key=_rank)
        if at == len(self.jobs) or self.jobs[at] is not job:
            return False
        del self.jobs[at], self._by_age[job]
        self._groups[job.group] -= 1
        if not self._groups[job.group]:
            del self._groups[job.group]
        return True

    def take_to_start(self, job: Job) -> Job:
        self.remove(job)
        self._turn = max(self._turn, job.rank[1])
        return job

    def age(self, arrived_before: float) -> None:
        """The job that has waited longest becomes as urgent as any, if it has waited that long."""
        oldest = next(iter(self._by_age))
        if oldest.arrived < arrived_before and oldest.priority > self.jobs[0].priority:
            del self.jobs[bisect_left(self.jobs, oldest.rank, key=_rank)]
            oldest.priority = self.jobs[0].priority
            oldest.rank = oldest.priority, *oldest.rank[1:]
            insort(self.jobs, oldest, key=_rank)

    def least_urgent(self, priority: float) -> Job | None:
        """The last that is less urgent than `priority`, of a request that has not started."""
        for job in reversed(self.jobs):
            if job.priority <= priority:
                break
            if job.group and not job.group.has_started:
                return job
        return None
