"""Runs a host's workers, and moves them when its plan changes. They outlast any one controller.

Every worker starts here: under `paddock serve`, under `paddock worker` and on Ray alike.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import NoReturn

from paddock.affinity import Placement
from paddock.affinity.observing import Whereabouts, observe
from paddock.contract.supervision import Command, Dial, WorkerReport
from paddock.host.neighbours import Neighbours
from paddock.host.planning import HostPlan
from paddock.host.rearranging import compare, stand_ins
from paddock.host.replanner import FitsBeside, Replanner
from paddock.host.supervisor import Supervisor
from paddock.models.files.handover import Handover

_log = logging.getLogger("paddock")

# The first and the longest wait before a plan whose workers could not start is tried again.
_RETRY_SECONDS = 30.0, 1800.0
# For the controller to take a retired worker's requests away, so that none counts as lost.
_EVACUATION_SECONDS = 2.0


class Agent:
    name = ""  # to the controller in the same process

    def __init__(
        self,
        plan: HostPlan,
        dial: Callable[[str], Dial],
        neighbours: Neighbours | None = None,
        starts_all: bool = True,
    ) -> None:
        """`dial` says how a worker with some token reaches the controller."""
        self.plan, self._dial, self._neighbours = plan, dial, neighbours or Neighbours()
        self._models = list(map(Handover, plan.models))
        self._slots = itertools.count()
        self._tasks: dict[Supervisor, asyncio.Task[None]] = {}
        self._listener: Callable[[WorkerReport], None] | None = None
        self._changed = asyncio.Event()
        self._moving = asyncio.Lock()
        self._retry: asyncio.Task[None] | None = None
        self._first = [self.add(one, must_start=True) for one in plan.plan.workers if starts_all]

    @property
    def model_digest(self) -> str:
        return self._models[0].digest

    @property
    def supervisors(self) -> list[Supervisor]:
        return [one for one in self._tasks if one.report.state != "retired"]

    def attach(self, listener: Callable[[WorkerReport], None] | None) -> None:
        """A new controller hears of every worker. None is for one that has gone."""
        self._listener = listener
        for supervisor in self.supervisors:
            supervisor.forget_controller()
            self._report(supervisor.report)

    def command(self, command: Command) -> None:
        slot, pid, kind, text = command
        for supervisor in (one for one in self._tasks if one.report.slot == slot):
            if kind in ("drain", "resume"):
                supervisor.is_drained = kind == "drain"
            elif supervisor.report.pid != pid:
                pass  # it was meant for an earlier process
            elif kind == "call":
                supervisor.dial(self._dial(text))
            else:
                supervisor.kill(text)

    async def observe(self) -> dict[int, Whereabouts]:
        pids = [one.report.pid for one in self.supervisors if one.report.pid]
        return await asyncio.to_thread(lambda: {pid: observe(pid) for pid in pids})

    @property
    def placements(self) -> list[Placement]:
        return [one.placement for one in self.supervisors]

    async def started(self, later: Sequence[Supervisor] = ()) -> None:
        """Waits until each of these workers, or of the plan's, has served. Raises if one cannot."""
        awaited = later or self._first
        while not all(supervisor.has_served for supervisor in awaited):
            for supervisor in awaited:
                if self._tasks[supervisor].done():
                    self._tasks[supervisor].result()
            await self._next_change()

    async def follow_limits(self, turn: asyncio.Lock | None = None) -> NoReturn:
        """It holds `turn` while it moves workers."""

        async def rearrange(
            placements: Sequence[Placement], fits: FitsBeside, resize: bool
        ) -> None:
            async with turn or contextlib.nullcontext():
                await self.rearrange(placements, fits, resize)

        plan = self.plan
        await Replanner(plan.machine, plan.size, lambda: self.placements, rearrange).run()

    async def stop(self) -> None:
        self._listener = None
        self._stop_retrying()
        await self.retire(list(self._tasks))

    async def rearrange(
        self, placements: Sequence[Placement], fits_beside: FitsBeside, resize: bool = False
    ) -> None:
        """Moves to a new plan. Requests on a worker that goes are replayed, as after a crash.

        With `resize`, a worker also goes if the plan has another size of cache for it.
        If a new worker cannot start, the old ones stay or come back, and it is tried again later.
        """

        async def retry() -> None:
            seconds, longest = _RETRY_SECONDS
            while True:
                await asyncio.sleep(seconds)
                async with self._moving:
                    if await self._move(placements, fits_beside, resize):
                        return
                seconds = min(2 * seconds, longest)

        async with self._moving:
            self._stop_retrying()
            if not await self._move(placements, fits_beside, resize):
                self._retry = asyncio.create_task(retry())

    async def _move(
        self, placements: Sequence[Placement], fits_beside: FitsBeside, resize: bool
    ) -> bool:
        """Returns whether there is nothing left to try."""
        change = compare(self.supervisors, placements, resize)
        for supervisor, placement in change.kept.items():
            supervisor.repin(placement)
        if change.added and not fits_beside(change.added):
            await self.retire(change.leaving)
        added = [self.add(placement, must_start=True) for placement in change.added]
        if (cause := await self._first_failure(added)) is None:
            await self.retire(change.leaving)
            return True
        _log.warning("the old workers stay for now, since under the new plan, %s", cause)
        if not change.leaving:
            await self.retire([one for one in added if not self._is_up(one)])
            return False
        await self.retire(added)
        for supervisor, placement in zip(change.leaving, stand_ins(change), strict=True):
            if supervisor in self._tasks:
                supervisor.repin(placement)
            else:
                self.add(placement, must_start=False)
        return False

    async def _first_failure(self, added: list[Supervisor]) -> str | None:
        """Waits until all these new workers are up at once, or one is lost."""
        while not all(map(self._is_up, added)):
            for supervisor in added:
                if self._tasks[supervisor].done():
                    return str(self._tasks[supervisor].exception())
                if supervisor.report.state == "exited" or supervisor.report.restarts:
                    return f"worker {supervisor.report.slot} was lost as soon as it had started"
            await self._next_change()
        return None

    def _is_up(self, supervisor: Supervisor) -> bool:
        return supervisor.report.state == ("serving" if self._listener else "loaded")

    def add(self, placement: Placement, must_start: bool) -> Supervisor:
        config = self.plan.config_for(placement)
        supervisor = Supervisor(
            next(self._slots), placement, config, self._models, self._report, self._neighbours
        )
        task = self._tasks[supervisor] = asyncio.create_task(supervisor.run(must_start))
        task.add_done_callback(lambda _: self._changed.set())
        return supervisor

    async def retire(self, supervisors: list[Supervisor]) -> None:
        tasks = [self._tasks[one] for one in supervisors if one in self._tasks]
        for supervisor in supervisors:
            supervisor.update(state="retired")
        if tasks and self._listener:
            await asyncio.wait(tasks, timeout=_EVACUATION_SECONDS)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._tasks = {one: task for one, task in self._tasks.items() if task not in tasks}

    def _report(self, report: WorkerReport) -> None:
        self._changed.set()
        if self._listener:
            self._listener(report)

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _stop_retrying(self) -> None:
        if self._retry:
            self._retry.cancel()
