"""Holds jobs until a worker has room, and sends them again if that worker is lost."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from paddock.contract.errors import RequestError
from paddock.contract.outputs import StepOutput
from paddock.controller.metrics.prometheus import Metrics, ModelMetrics
from paddock.controller.routing.job import Job
from paddock.controller.routing.policies import POLICIES
from paddock.controller.routing.quarantine import Quarantine
from paddock.controller.routing.shares import Shares
from paddock.controller.routing.worker import Worker
from paddock.controller.security.accounts import ANYONE, Account

_QUEUED_PER_WORKER = 1024
# OpenAI's clients disregard a hint of more than a minute.
_LONGEST_HINT_SECONDS = 30


class Router:
    def __init__(
        self,
        metrics: Metrics,
        routing: str = "cost",
        max_queued: int | None = None,
        model: str = "",
    ) -> None:
        self.workers: list[Worker] = []
        self.metrics = ModelMetrics(metrics, model)
        self._policy = POLICIES[routing]()
        self._max_queued = max_queued
        self._queue = Shares()
        self._quarantine = Quarantine()
        self._refusal: RequestError | None = None
        self._adapters: Collection[bytes] = ()

    @property
    def can_serve(self) -> bool:
        return any(worker.serves for worker in self.workers)

    @property
    def waiting(self) -> list[Job]:
        return [*self._queue, *self._quarantine.suspects]

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._quarantine.suspects)

    def check_room(
        self, priority: int, jobs: int = 1, on_their_way: int = 0, account: Account = ANYONE
    ) -> Job | None:
        """Raises if the queue is full, unless there is another job to be turned away.

        To a single job each waiting request counts as one, so many choices cannot shut it out.
        """
        queue = self._queue
        limit = self._max_queued or _QUEUED_PER_WORKER * max(1, len(self.workers))
        waiting = queue.requests + len(self._quarantine.suspects) if jobs == 1 else self.queued
        if waiting + on_their_way < limit:
            return None
        if last := queue.to_turn_away(account, priority):
            return last
        raise self._reject(on_their_way)

    def make_room(self, priority: int, jobs: int = 1, account: Account = ANYONE) -> None:
        """Only for a request that has passed every other check."""
        if last := self.check_room(priority, jobs, 0, account):
            error = self._reject()
            self.withdraw(last)
            last.fail(error)

    def _reject(self, on_their_way: int = 0) -> RequestError:
        self.metrics.rejected.inc()
        waited = next((time.monotonic() - job.arrived for job in self._queue), 0)
        return RequestError(
            f"the server is overloaded: {self.queued + on_their_way} sequences are waiting",
            "RESOURCE_EXHAUSTED",
            retry_after=max(1, min(_LONGEST_HINT_SECONDS, math.ceil(waited / 2))),
        )

    def submit(self, jobs: Iterable[Job]) -> None:
        """They are of one request."""
        was_contested = self._queue.is_contested
        self._queue.add(jobs)
        if self._queue.is_contested and not was_contested:
            # In a worker, one that has offered to wait would now wait for others' without end.
            for job in [
                job for one in self.workers for job in one.jobs.values() if job.urgency > 0
            ]:
                self._requeue(job)
        self.dispatch()

    def withdraw(self, job: Job) -> None:
        """Takes a job back from wherever it is. It can be submitted again."""
        self._quarantine.forget(job)
        job.leave_donor()
        if job.worker:
            job.worker.abort(job)
            if job.timeline.kind in ("prefill", "decode"):
                job.timeline.enter("queue", time.monotonic())
        if self._queue.remove(job):
            _stop_waiting(job)

    def dispatch(self) -> None:
        """Starts what can start. A job that waits for one worker holds up none behind it."""
        quarantine, queue = self._quarantine, self._queue
        if self._refusal and not self.can_serve:
            for job in self.waiting:
                self.withdraw(job)
                job.fail(self._refusal)
        if quarantine.suspects or quarantine.trials:
            quarantine.advance(self.workers, self._requeue)
        if not queue:
            return
        serving = [one for one in self.workers if one.serves]
        usable = [one for one in serving if one not in quarantine.trials]
        closing: dict[bytes, tuple[Worker, bytes]] = {}
        for job in queue.in_order(now := time.monotonic()):
            # Priority orders a key's own jobs, and takes no room from another key's.
            job.urgency = 0 if queue.is_contested else job.priority
            if _is_still_waiting(job, now):
                continue
            with_room, full = list[Worker](), list[Worker]()
            for worker in usable:
                (with_room if worker.has_room(job.urgency) else full).append(worker)
            if not with_room:
                return  # nor is there any for the rest, which are no more urgent
            _stop_waiting(job)
            if job.output:
                heirs = set(job.heirs(serving))
                with_room, full = (
                    [one for one in part if one in heirs] for part in (with_room, full)
                )
            if job.adapter and with_room:
                with_room = _with_a_slot(with_room, job.adapter.digest, closing)
            if not with_room:
                continue
            worker = self._policy.choose(job, with_room, full, now)
            if worker in with_room:
                worker.start(queue.take_to_start(job))
                queue.charge(job.account, worker.tokens_to_compute(job))
            else:
                job.awaited, worker.awaiting[job] = worker, worker.need(job, job.length).tokens

    def take_step(self, worker: Worker, step: StepOutput) -> None:
        now, jobs, earlier_tokens = time.monotonic(), worker.jobs, list[float]()
        worker.report_step(step)
        generated = defaultdict[Account, int](int)
        job: Job | None
        for job in filter(None, map(jobs.get, step.preempted)):
            job.timeline.enter("preempted", now - step.seconds)
        for job in filter(None, map(jobs.get, step.admitted)):
            worker.count_as_started(job.id)
            job.leave_donor()
            job.timeline.enter("prefill", now - step.seconds, worker.id)
            if not job.has_started:
                job.has_started = True
                if job.group:
                    job.group.has_started = True
                self.metrics.queue_time.observe(now - job.arrived)
        for output in step.outputs:
            job = jobs.get(output.id)
            if job is None or output.attempt != job.attempt:
                continue
            if output.error or output.position != job.prompt_length + len(job.output):
                worker.abort(job)
                code = "INVALID_ARGUMENT" if output.finish == "refused" else "INTERNAL"
                job.fail(RequestError(output.error or "a worker sent tokens out of order", code))
                continue
            if job.last_token_at:
                earlier_tokens.append(job.last_token_at)
            else:
                job.cached_tokens = output.cached_tokens
                worker.prompt_tokens += job.prompt_length
                worker.cached_tokens += output.cached_tokens
            job.last_token_at = now
            if job.timeline.kind != "decode":
                job.timeline.enter("decode", now, worker.id)
            generated[job.account] += len(output.tokens)
            if not job.accept(output) and job.worker is worker:
                self._policy.note_finished(job)
                (worker.release if output.finish else worker.abort)(job)
        for account, count in generated.items():
            worker.generated_tokens += count
            account.spend(count)
            self._queue.charge(account, count)
        for earlier, count in Counter(earlier_tokens).items():
            self.metrics.token_gap.observe(now - earlier, count)
        if worker.adapters.jobs:
            worker.drop_unused_adapters(self._adapters)
        self.dispatch()

    def keep_adapters(self, digests: Collection[bytes]) -> None:
        """Workers free any other as soon as it has no jobs."""
        self._adapters = digests
        for worker in self.workers:
            worker.drop_unused_adapters(digests)

    def stop_refusing(self) -> None:
        self._refusal = None
        self.dispatch()

    def worker_lost(self, worker: Worker) -> None:
        for job in list(worker.jobs.values()):
            if job.worker is worker:  # else it has gone with a failed choice of its request
                worker.abort(job)
                self.metrics.failovers.inc()
                job.timeline.enter(
                    "failover",
                    job.last_token_at if job.timeline.kind == "decode" else time.monotonic(),
                )
                if self._quarantine.judge(job, worker):
                    self._queue.add([job])
        worker.forget_engine()
        self.dispatch()

    def evacuate(self, worker: Worker) -> None:
        """Moves a worker's jobs to others, which read their blocks from it. It must not serve."""
        has_heir = any(one.serves and one.can_read(worker) for one in self.workers)
        for job in list(worker.jobs.values()):
            donor = job.donor or (worker if job.has_started else None)
            self._requeue(job)
            if donor and has_heir and not job.scores_prompt:
                donor.donate_to(job)
        self.dispatch()

    def refuse(self, reason: str) -> None:
        """Until `stop_refusing`, jobs that would wait for a worker fail instead."""
        self._refusal = RequestError(reason, "UNAVAILABLE")
        self.dispatch()

    def _requeue(self, job: Job) -> None:
        self.withdraw(job)
        self._queue.add([job])


def _with_a_slot(
    workers: list[Worker], adapter: bytes, closing: dict[bytes, tuple[Worker, bytes]]
) -> list[Worker]:
    """If none has, one slot takes no later jobs, so that it comes free. `closing` has those."""
    able = [one for one in workers if one.adapters.can_take(adapter)]
    if not able and adapter not in closing:
        worker = min(workers, key=lambda one: one.adapters.least_busy()[0])
        closing[adapter] = worker, worker.adapters.least_busy()[1]
    return [one for one in able if (one, adapter) not in closing.values()]


def _is_still_waiting(job: Job, now: float) -> bool:
    awaited = job.awaited
    if awaited is None or now >= (job.patient_until or 0):
        return False
    return awaited.serves and not awaited.has_room(job.urgency)


def _stop_waiting(job: Job) -> None:
    if job.awaited:
        del job.awaited.awaiting[job]
        job.awaited = None
