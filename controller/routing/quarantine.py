"""Finds the request that kills workers, by running each suspect on a worker of its own."""

import logging
import random
import time
from collections.abc import Callable, Sequence

from paddock.contract.errors import RequestError
from paddock.controller.routing.job import Job
from paddock.controller.routing.worker import Worker

_log = logging.getLogger("paddock")

# Workers that a job may see die without gaining a token: before it is a suspect, and then alone.
_LOSSES_IN_COMPANY, _LOSSES_ALONE = 2, 3
# Workers may be dying of something else. So for each trial that a suspect has lost, the next
# worker must first have lived this long without it.
_CALM_SECONDS = 1.5
# A worker that is restarting will come back empty. After this long, a busy one is emptied.
_PATIENCE_SECONDS = 30.0


class Quarantine:
    def __init__(self) -> None:
        self.suspects: dict[Job, float] = {}  # with how long its next worker must have lived
        self.trials: dict[Worker, Job] = {}
        self._waiting_since = 0.0

    def judge(self, job: Job, lost: Worker) -> bool:
        """Returns whether a job whose worker has died may just go back into the queue."""
        was_alone = self.trials.pop(lost, None) is job
        if job.length > job.length_at_last_loss:
            job.losses = job.losses_alone = 0
        job.length_at_last_loss = job.length
        job.losses += 1
        job.losses_alone += was_alone
        if job.losses_alone >= _LOSSES_ALONE:
            _log.error(
                "a request has killed %d workers while it ran alone; it fails", _LOSSES_ALONE
            )
            job.fail(RequestError("this request kills the worker that runs it", "INTERNAL"))
        elif job.losses >= _LOSSES_IN_COMPANY:
            # Another controller's suspect may be on trial too, and must not always come along.
            spread = random.uniform(1, 4) if lost.stats.controllers > 1 else 1
            self.suspects[job] = _CALM_SECONDS * job.losses_alone * spread
            self._waiting_since = time.monotonic()
        return job.losses < _LOSSES_IN_COMPANY

    def forget(self, job: Job) -> None:
        self.suspects.pop(job, None)
        if job.worker and self.trials.get(job.worker) is job:
            del self.trials[job.worker]

    def advance(self, workers: Sequence[Worker], requeue: Callable[[Job], None]) -> None:
        """Clears the suspects that have gained a token, and starts the next."""
        for worker, job in list(self.trials.items()):
            if job.worker is not worker or job.length > job.length_at_last_loss:
                del self.trials[worker]
                if job.worker is worker and self.suspects:
                    requeue(job)
        for job in list(self.suspects):
            if free := self._empty_worker(workers, job, requeue):
                del self.suspects[job]
                self.trials[free] = job
                free.start(job)
                self._waiting_since = time.monotonic()

    def _empty_worker(
        self, workers: Sequence[Worker], suspect: Job, requeue: Callable[[Job], None]
    ) -> Worker | None:
        least_age = self.suspects[suspect]
        usable = [
            one
            for one in suspect.heirs([one for one in workers if one.serves])
            if one not in self.trials and one.age_at_last_step >= least_age
        ]
        worker = min(usable, key=lambda one: len(one.jobs), default=None)
        if worker is None or not worker.jobs:
            return worker
        is_one_coming = any(one.state in ("starting", "restarting") for one in workers)
        is_patient = time.monotonic() - self._waiting_since < _PATIENCE_SECONDS
        if self.trials or (is_one_coming and is_patient):
            return None
        for job in list(worker.jobs.values()):
            requeue(job)
        return worker
