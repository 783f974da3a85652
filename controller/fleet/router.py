"""Sends each job to a worker, and again to another if that one is lost."""

from itertools import takewhile

from paddock.block_hash import extend_hashes
from paddock.controller.fleet.worker import Job, Worker
from paddock.controller.metrics import Metrics
from paddock.errors import RequestError

# A job that sees this many workers die without gaining a token may be what kills them.
_MAX_FRUITLESS_ATTEMPTS = 8


class Router:
    def __init__(self, workers: list[Worker], metrics: Metrics) -> None:
        self.workers = workers
        self._metrics = metrics
        self._queue: dict[int, Job] = {}
        self._assigned: dict[int, Worker] = {}
        # For jobs that lost a worker: how much output they had, and how often it happened there.
        self._setbacks: dict[int, tuple[int, int]] = {}
        self._refusal: RequestError | None = None

    @property
    def can_serve(self) -> bool:
        return any(worker.state == "ready" for worker in self.workers)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def submit(self, job: Job) -> None:
        """With no worker ready, the job waits for one."""
        if ready := [worker for worker in self.workers if worker.state == "ready"]:
            worker = self._assigned[job.request.id] = _choose(ready, job)
            worker.start(job)
        elif self._refusal:
            job.fail(self._refusal)
        else:
            self._queue[job.request.id] = job

    def cancel(self, job: Job) -> None:
        """Forgets a job, finished or not."""
        request_id = job.request.id
        self._queue.pop(request_id, None)
        self._setbacks.pop(request_id, None)
        if worker := self._assigned.pop(request_id, None):
            worker.abort(request_id)

    def worker_ready(self) -> None:
        self._refusal = None
        self._resubmit_queue()

    def worker_lost(self, worker: Worker) -> None:
        orphans, worker.jobs = worker.jobs, {}
        for request_id, job in orphans.items():
            del self._assigned[request_id]
            job.request.attempt += 1
            length, count = self._setbacks.get(request_id, (0, 0))
            count = count + 1 if length == len(job.request.output) else 1
            self._setbacks[request_id] = len(job.request.output), count
            if count >= _MAX_FRUITLESS_ATTEMPTS:
                job.fail(RequestError(f"{count} workers died on this request", "UNAVAILABLE"))
            else:
                self._metrics.failovers.inc()
                self.submit(job)

    def refuse(self, reason: str) -> None:
        """Until a worker is ready again, jobs that would wait for one fail instead."""
        self._refusal = RequestError(reason, "UNAVAILABLE")
        self._resubmit_queue()

    def _resubmit_queue(self) -> None:
        queue, self._queue = self._queue, {}
        for job in queue.values():
            self.submit(job)


def _choose(ready: list[Worker], job: Job) -> Worker:
    """The least loaded for its size. Among equals, the one that has most of the prompt cached."""
    loads = [(len(worker.jobs) + 1) / worker.placement.threads for worker in ready]
    least = min(loads)
    equals = [worker for worker, load in zip(ready, loads, strict=True) if load == least]
    if len(equals) == 1:
        return equals[0]
    hashes: list[bytes] = []
    extend_hashes(hashes, job.request.prompt, equals[0].load.block_size)
    return max(equals, key=lambda w: len(list(takewhile(w.cached_blocks.__contains__, hashes))))
