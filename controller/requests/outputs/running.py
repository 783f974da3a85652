"""What every request under way has: its jobs with the router, its deadline and its outcome."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

from paddock.contract.errors import RequestError
from paddock.controller.requests.call import current_call
from paddock.controller.requests.request import BaseRequest, Usage
from paddock.controller.routing.job import Job
from paddock.controller.routing.timeline import Timeline, Timings

if TYPE_CHECKING:
    from paddock.controller.served_model import ServedModel


class RunningRequest(ABC):
    """Runs inside a `with` block. Leaving it aborts what is unfinished."""

    def __init__(
        self,
        model: "ServedModel",
        request: BaseRequest,
        jobs: Sequence[Job],
        jobs_a_prompt: int,
        on_change: Callable[["RunningRequest"], None],
    ) -> None:
        self.call = current_call.get()
        self.id, self.account, self.model = self.call.id, self.call.account, model
        self.started = time.monotonic()
        self.first_output_at: float | None = None
        self.outcome: str | None = None
        self.error_code: str | None = None
        self.completion_tokens = 0  # that have been handed out

        self._jobs, self._first_jobs = jobs, jobs[::jobs_a_prompt]
        self.prompts = [job.request.prompt for job in self._first_jobs]
        self._priority, self._timeout = request.priority, request.timeout
        self._on_change = on_change
        self._error: RequestError | None = None
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether all of it has been handed out."""

    @property
    def usage(self) -> Usage:
        cached = sum(job.cached_tokens or 0 for job in self._first_jobs)
        return Usage(sum(map(len, self.prompts)), self.completion_tokens, cached)

    @property
    def last_job(self) -> tuple[Job, float]:
        """The one that decides how long the request takes, and its end."""
        job = max(self._jobs, key=lambda one: one.last_token_at or math.inf)
        return job, (self.is_finished and job.last_token_at) or time.monotonic()

    @property
    def timings(self) -> Timings:
        job, end = self.last_job
        return job.timeline.timings(end, self.usage.cached_tokens)

    def __enter__(self) -> Self:
        router = self.model.router
        router.make_room(self._priority, len(self._jobs), self.account)
        self.account.spend(sum(map(len, self.prompts)) + self.completion_tokens)
        self.call.charge.is_under_way = True
        if self._timeout:
            left = self.call.arrived + self._timeout - time.monotonic()
            self._deadline = self._loop.call_later(left, self.fail, timed_out(self._timeout))
        for job in self._jobs:
            job.fail, job.account = self.fail, self.account
            job.timeline = Timeline(self.call.arrived)
        self._start()
        self._on_change(self)
        router.submit(job for job in self._jobs if not job.is_finished)
        return self

    def __exit__(self, *_: object) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._withdraw()
        for job in self._jobs:  # cycles, which would keep it all until a full collection
            del job.fail
            job.__dict__.pop("deliver", None)
        has_failed = self._error and self._error.code not in ("CANCELLED", "DEADLINE_EXCEEDED")
        self.outcome = "completed" if self.is_finished else "failed" if has_failed else "cancelled"
        self.error_code = self._error.code if self._error and not self.is_finished else None
        self._error = None  # its traceback is another cycle
        self._on_change(self)

    def fail(self, error: RequestError) -> None:
        if self._error is None:
            self._error = error
            self._withdraw()
        self._wake_reader()

    @abstractmethod
    def _start(self) -> None:
        """Gives each job its `deliver`."""

    def _note_output(self) -> None:
        if self.first_output_at is None:
            self.first_output_at = time.monotonic()
            self._on_change(self)

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
        self._reader = None

    def _withdraw(self) -> None:
        for job in self._jobs:
            self.model.router.withdraw(job)


def timed_out(seconds: float) -> RequestError:
    return RequestError(f"the timeout of {seconds:g} s has passed", "DEADLINE_EXCEEDED")
