"""Keeps one place in the plan filled: starts its worker, and starts it again when it is lost."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from paddock.affinity import Placement
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import STUCK_SECONDS, Dial, HangUp, Notice, Repin, WorkerReport
from paddock.host.neighbours import Neighbours
from paddock.host.process import WorkerProcess
from paddock.models.files.handover import Handover

_log = logging.getLogger("paddock")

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
        changed: Callable[["Supervisor", int | None], None],
        neighbours: Neighbours,
    ) -> None:
        """`changed` gets the caller that a change concerns, or None for all."""
        self._neighbours = neighbours
        budget = config.max_num_batched_tokens
        self.report = WorkerReport(slot, "loading", placement, config.blocks, budget)
        self.has_served = self._was_serving = False
        self._config, self._models, self._changed = config, models, changed
        self._process: WorkerProcess | None = None
        self._callers: dict[str, int] = {}  # by the token of the last call to each
        self._served: set[int] = set()
        self.needed_by: set[int] = set()  # once it is to go, the callers that have yet to vacate it
        self._cause: str | None = None  # of its end, if we know better than its exit status

    @property
    def placement(self) -> Placement:
        return self.report.placement

    def update(self, **changes: Any) -> None:
        if self.report.state != "retired":
            self.report = self.report._replace(**changes)
            self._changed(self, None)

    def report_for(self, caller: int) -> WorkerReport:
        is_for_others = self.report.state == "serving" and caller not in self._served
        return self.report._replace(state="loaded") if is_for_others else self.report

    async def run(self, must_start: bool) -> None:
        """With `must_start`, raises if the first start fails. Cancelling it stops the worker."""
        try:
            await self._keep_filled(must_start)
        finally:
            await self._let_weights_go()

    async def _let_weights_go(self) -> None:
        if process := self._process:
            await process.close()
            self._process = None

    async def _keep_filled(self, must_start: bool) -> None:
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
            self.needed_by = set()
            self.update(
                state="exited", pid=0, cause=cause, failed_starts=failed_starts, is_restarting=False
            )
            if not self._was_serving:  # the keeper itself may be at fault
                await self._let_weights_go()
            if not cause or (self._was_serving and time.monotonic() - started > _HEALTHY_SECONDS):
                backoff = 0.0
            await asyncio.sleep(backoff)
            growth = 1.25 if self._was_serving else 2
            backoff = min(_MAX_BACKOFF_SECONDS, max(0.1, backoff * growth))
            self.report = self.report._replace(restarts=self.report.restarts + 1)

    def dial(self, dial: Dial) -> None:
        if self._process:
            self._forget_call(dial.caller)
            self._callers[dial.token] = dial.caller
            self._process.send(dial)

    def kill(self, reason: str) -> None:
        """Without a reason, it was asked for and is no failure."""
        if self._process:
            self._cause = reason and f"failed: {reason}"
            self._process.kill()

    def restart(self, callers: Iterable[int]) -> None:
        if not self.report.is_restarting and self.report.state != "retired":
            self.needed_by = set(callers)
            self.update(is_restarting=True)

    def retire(self, callers: Iterable[int]) -> None:
        if self.report.state != "retired":
            # They may not even know of one that has no process.
            self.needed_by = set(callers if self.report.pid else ())
            self.update(state="retired")

    def note_vacated(self, caller: int) -> None:
        if self.needed_by == {caller}:
            self.kill("")
        self.needed_by.discard(caller)

    def repin(self, placement: Placement) -> None:
        """Takes the CPUs of another with as many teams. Its memory and its cache's size stay."""
        teams = tuple(team.thread_cpus for team in placement.teams)
        if self._process and not self._process.exited.is_set():
            self._process.send(Repin(teams))
            self._neighbours.note(self._process, self.placement.repinned(teams).cpus)
        self.update(placement=self.placement.repinned(teams))

    def hang_up(self, caller: int) -> None:
        self._forget_call(caller)
        if self._process:
            self._process.send(HangUp(caller))

    def _forget_call(self, caller: int) -> None:
        """Whatever it says of that call no longer counts."""
        self._callers = {token: one for token, one in self._callers.items() if one != caller}
        self._served.discard(caller)
        if self.report.state == "serving" and not self._served:
            self.report = self.report._replace(state="loaded")

    async def _run_process(self) -> str:
        """Returns how it ended."""
        self._callers, self._served, self._cause, self._was_serving = {}, set(), None, False
        if self._process and not self._process.has_weights:
            await self._let_weights_go()
        try:
            if self._process:
                self._process.revive(self.placement)
            process = self._process or WorkerProcess(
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
            self._neighbours.note(process, ())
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
        elif notice.state == "warning":
            _log.warning("%s", notice.text)
        elif not notice.text:
            pid = notice.pid or self.report.pid
            self.update(state=notice.state, fraction=notice.fraction, pid=pid)
        elif (caller := self._callers.get(notice.text)) is not None and self.report.pid:
            if notice.state != "serving":
                self._forget_call(caller)
            elif self.report.state != "retired":
                self.has_served = self._was_serving = True
                self._served.add(caller)
                self.report = self.report._replace(state="serving")
            self._changed(self, caller)
