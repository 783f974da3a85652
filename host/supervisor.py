"""Keeps one place in the plan filled: starts its worker, and starts it again when it is lost."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from paddock.affinity import Placement
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import STUCK_SECONDS, Dial, Notice, Repin, WorkerReport
from paddock.host.neighbours import Neighbours
from paddock.host.process import WorkerProcess
from paddock.models.files.handover import Handover

# A worker that lived this long was not crashing in a loop, and comes back at once.
_HEALTHY_SECONDS = 5.0
_MAX_BACKOFF_SECONDS = 5.0


class Supervisor:
    def __init__(
        self,
        slot: int,
        placement: Placement,
        config: EngineConfig,
        models: Sequence[Handover],
        changed: Callable[[WorkerReport], None],
        neighbours: Neighbours,
    ) -> None:
        self._neighbours = neighbours
        budget = config.max_num_batched_tokens
        self.report = WorkerReport(slot, "loading", placement, config.blocks, budget)
        self.has_served = self.is_drained = False
        self._config, self._models, self._changed = config, models, changed
        self._process: WorkerProcess | None = None
        self._token, self._was_serving = "", False
        self._cause: str | None = None  # of its end, if we know better than its exit status

    @property
    def placement(self) -> Placement:
        return self.report.placement

    def update(self, **changes: Any) -> None:
        if self.report.state != "retired":
            self.report = self.report._replace(**changes)
            self._changed(self.report)

    async def run(self, must_start: bool) -> None:
        """With `must_start`, raises if the first start fails. Cancelling it stops the worker."""
        backoff = 0.0
        while True:
            started = time.monotonic()
            cause = await self._run_process()
            if self.report.state == "retired":
                return
            if must_start and not self.has_served:
                own = cause.removeprefix("failed: ")
                name = f"worker {self.report.slot}"
                raise PaddockError(own if own != cause else f"{name} {cause} while it loaded")
            failed_starts = 0 if self._was_serving else self.report.failed_starts + 1
            self.update(state="exited", pid=0, cause=cause, failed_starts=failed_starts)
            if not cause or (self._was_serving and time.monotonic() - started > _HEALTHY_SECONDS):
                backoff = 0.0
            await asyncio.sleep(backoff)
            growth = 1.25 if self._was_serving else 2
            backoff = min(_MAX_BACKOFF_SECONDS, max(0.1, backoff * growth))
            self.report = self.report._replace(restarts=self.report.restarts + 1)

    def dial(self, dial: Dial) -> None:
        if self._process:
            self._token = dial.token
            self._process.send(dial)

    def kill(self, reason: str) -> None:
        """Without a reason, it was asked for and is no failure."""
        if self._process:
            self._cause = reason and f"failed: {reason}"
            self._process.kill()

    def repin(self, placement: Placement) -> None:
        """Takes the CPUs of another with as many teams. Its memory and its cache's size stay."""
        teams = tuple(team.thread_cpus for team in placement.teams)
        if self._process:
            self._process.send(Repin(teams))
            self._neighbours.note(self._process, self.placement.repinned(teams).cpus)
        self.update(placement=self.placement.repinned(teams))

    def forget_controller(self) -> None:
        """Whatever it says of an earlier call no longer counts."""
        self._token, self.is_drained = "", False
        if self.report.state == "serving":
            self.report = self.report._replace(state="loaded")

    async def _run_process(self) -> str:
        """Returns how it ended."""
        self._token, self._cause, self._was_serving = "", None, False
        try:
            process = WorkerProcess(
                self.placement,
                self._config,
                self._models,
                self._take_notice,
                self._neighbours.descriptor,
            )
        except OSError as error:
            return f"could not be started ({error.strerror})"
        self._process = process
        self._neighbours.note(process, self.placement.cpus)
        self.update(state="loading", pid=process.pid, fraction=0.0)
        try:
            await self._wait_for(process)
        finally:
            self._process = None
            self._neighbours.note(process, ())
            process.kill()
            await process.exited.wait()
        return process.describe_exit() if self._cause is None else self._cause

    async def _wait_for(self, process: WorkerProcess) -> None:
        """Loading may wait for a disk for any length of time, so only a stopped process is stuck.

        Once it serves, the controller sees whether it gets anything done.
        """
        stopped_ticks = 0
        while not process.exited.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.exited.wait(), 1)
            is_stuck = self.report.state != "serving" and process.is_stopped()
            if (stopped_ticks := stopped_ticks + 1 if is_stuck else 0) >= STUCK_SECONDS:
                self.kill(f"it made no progress for {STUCK_SECONDS} s")

    def _take_notice(self, notice: Notice) -> None:
        if notice.state == "failed":
            self._cause = f"failed: {notice.text}"
        elif notice.text == self._token:
            if notice.state == "serving":
                self.has_served = self._was_serving = True
            self.update(state=notice.state, fraction=notice.fraction)
