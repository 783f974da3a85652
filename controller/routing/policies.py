"""The ways to choose a worker for a job."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from paddock.controller.routing.job import Job
from paddock.controller.routing.worker import Need, Worker

# A guess for one thread, until any worker has been measured. Only its proportions matter.
_GUESSED_PACE = 0.05, 0.01
_STALE_SECONDS = 10.0


class Policy(ABC):
    # How many tokens answers have had of late.
    typical_output = 128.0

    @abstractmethod
    def choose(
        self, job: Job, with_room: Sequence[Worker], full: Sequence[Worker], now: float
    ) -> Worker:
        """A full worker means that the job should wait for it."""

    def note_finished(self, job: Job) -> None:
        self.typical_output += 0.05 * (len(job.output) - self.typical_output)


class RoundRobin(Policy):
    _last = -1

    def choose(
        self, job: Job, with_room: Sequence[Worker], full: Sequence[Worker], now: float
    ) -> Worker:
        chosen = next((one for one in with_room if one.id > self._last), with_room[0])
        self._last = chosen.id
        return chosen


class LeastLoaded(Policy):
    def choose(
        self, job: Job, with_room: Sequence[Worker], full: Sequence[Worker], now: float
    ) -> Worker:
        return min(with_room, key=lambda one: (one.company + 1) / one.placement.threads)


class Cheapest(Policy):
    """The fewest seconds until the job ends, plus those by which it holds up a worker's others."""

    def choose(
        self, job: Job, with_room: Sequence[Worker], full: Sequence[Worker], now: float
    ) -> Worker:
        if len(with_room) + len(full) == 1:
            return with_room[0]
        length, left = job.length, job.max_tokens - len(job.output)
        output = max(1.0, min(left, self.typical_output))
        fastest: tuple[float, float] | None = None

        def estimate(worker: Worker) -> tuple[float, float, Need, float]:
            """The cost, the wait before its prefill starts, its need, and a token's time."""
            nonlocal fastest
            least, per_token = worker.least_seconds, worker.token_seconds
            if not worker.paced_at or now - worker.paced_at >= _STALE_SECONDS:
                fastest = fastest or _fastest_for_one_thread([*with_room, *full])
                least, per_token = _presumed_pace(worker, fastest)
            tokens, blocks, _ = need = worker.need(job, length)
            company, backlog = worker.company, worker.backlog + worker.image_backlog
            if awaiting := worker.awaiting:
                company, backlog = company + len(awaiting), backlog + sum(awaiting.values())
            step, wait = least + per_token * (company + 1), backlog * per_token
            if worker.company and (
                awaiting or blocks > worker.spare_blocks or worker.spare_places < 1
            ):
                wait += (
                    _must_leave_first(worker, need) * self.typical_output * step / worker.company
                )
            own = wait + tokens * per_token + output * step
            return own + company * (tokens + output) * per_token, wait, need, per_token

        estimates = list(map(estimate, with_room))
        best = min(range(len(with_room)), key=estimates.__getitem__)
        chosen, (lowest, its_wait, its_need, per_token) = with_room[best], estimates[best]
        if job.patient_until is not None and now >= job.patient_until:
            return chosen
        patience = None
        for worker in full:
            saved = (its_need.tokens - worker.need(job, length).tokens) * per_token
            if saved > 0:
                cost, wait, _, _ = estimate(worker)
                if cost < lowest and wait - its_wait < saved:
                    chosen, lowest, patience = worker, cost, its_wait + saved
        if patience is not None and job.patient_until is None:
            job.patient_until = now + patience
        return chosen


POLICIES: dict[str, type[Policy]] = {
    "cost": Cheapest,
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
}


def _must_leave_first(worker: Worker, need: Need) -> float:
    """How many of its sequences must finish before there is a place and blocks for one more."""
    blocks_each = max(1, worker.config.blocks - worker.spare_blocks) / worker.company
    for_blocks = (need.blocks - worker.spare_blocks) / blocks_each
    return max(0, len(worker.awaiting) + max(for_blocks, 1 - worker.spare_places))


def _fastest_for_one_thread(workers: Sequence[Worker]) -> tuple[float, float]:
    measured = [worker for worker in workers if worker.paced_at]
    if not measured:
        return _GUESSED_PACE
    best = min(measured, key=lambda one: one.token_seconds * one.placement.threads)
    threads = best.placement.threads
    return best.least_seconds * threads, best.token_seconds * threads


def _presumed_pace(worker: Worker, fastest: tuple[float, float]) -> tuple[float, float]:
    """An old measurement gets the benefit of the doubt, or one bad step would shun a worker."""
    weight, threads = 0.1 if worker.paced_at else 0, worker.placement.threads
    return (
        weight * worker.least_seconds + (1 - weight) * fastest[0] / threads,
        weight * worker.token_seconds + (1 - weight) * fastest[1] / threads,
    )
