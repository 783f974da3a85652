"""Runs a host's workers, and moves them when its plan changes. They outlast any one controller.

Every worker starts here: under `paddock serve`, under `paddock worker` and on Ray alike.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

from paddock.affinity import Placement
from paddock.affinity.observing import Whereabouts, observe
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import HANDOVER_SECONDS, Command, Dial, WorkerReport
from paddock.host.neighbours import Neighbours
from paddock.host.planning import HostPlan
from paddock.host.rearranging import compare, stand_ins
from paddock.host.replanner import FitsBeside
from paddock.host.supervisor import Supervisor
from paddock.models.files.handover import Handover

_log = logging.getLogger("paddock")

# The first and the longest wait before a plan whose workers could not start is tried again.
_RETRY_SECONDS = 30.0, 1800.0
# For the controller to take a retired worker's requests away, so that none counts as lost.
_EVACUATION_SECONDS = HANDOVER_SECONDS + 2
_POLL_SECONDS = 0.02
_STOPPED = "the model was stopped as it started"
_CALLERS = itertools.count()


class Attachment:
    """One controller's hold on an agent. `dial` says how a worker with some token reaches it."""

    name = ""  # to a controller in the same process

    def __init__(
        self,
        agent: "Agent",
        dial: Callable[[str], Dial],
        listener: Callable[["Attachment", WorkerReport], None],
    ) -> None:
        self.agent, self.listener, self.number = agent, listener, next(_CALLERS)
        self._dial = dial
        agent.attach(self)

    def command(self, command: Command) -> None:
        slot, pid, kind, text = command
        if (supervisor := self.agent.at(slot)) is None:
            return
        if kind in ("drain", "resume"):
            if supervisor.report.is_drained != (kind == "drain"):
                supervisor.update(is_drained=kind == "drain")
        elif supervisor.report.pid != pid:
            pass  # it was meant for an earlier process
        elif kind == "call":
            supervisor.dial(self._dial(text)._replace(caller=self.number))
        elif kind == "kill":
            supervisor.kill(text)
        elif kind == "restart":
            supervisor.restart(self.agent.callers)
        elif kind == "vacated":
            supervisor.note_vacated(self.number)

    async def observe(self) -> dict[int, Whereabouts]:
        return await observe_all([self.agent])


async def observe_all(agents: Iterable["Agent"]) -> dict[int, Whereabouts]:
    pids = [one.report.pid for agent in agents for one in agent.supervisors if one.report.pid]
    return await asyncio.to_thread(lambda: {pid: observe(pid) for pid in pids})


class Agent:
    def __init__(self, plan: HostPlan, neighbours: Neighbours | None = None) -> None:
        self.plan, self._neighbours = plan, neighbours or Neighbours()
        self._models = list(map(Handover, plan.models))
        self._slots = itertools.count()
        self._tasks: dict[Supervisor, asyncio.Task[None]] = {}
        self._attached: list[Attachment] = []
        self._changed = asyncio.Event()
        self._moving = asyncio.Lock()
        self._retry: asyncio.Task[None] | None = None
        self._has_stopped = False

    @property
    def supervisors(self) -> list[Supervisor]:
        return [one for one in self._tasks if one.report.state != "retired"]

    @property
    def placements(self) -> list[Placement]:
        return [one.placement for one in self.supervisors]

    @property
    def callers(self) -> list[int]:
        return [one.number for one in self._attached]

    def at(self, slot: int) -> Supervisor | None:
        return next((one for one in self._tasks if one.report.slot == slot), None)

    def attach(self, attachment: Attachment) -> None:
        self._attached.append(attachment)
        for supervisor in self.supervisors:
            self._report(supervisor, attachment.number)

    def detach(self, attachment: Attachment) -> None:
        """What was drained stays so for as long as any controller does."""
        if attachment in self._attached:
            self._attached.remove(attachment)
        for supervisor in list(self._tasks):
            supervisor.hang_up(attachment.number)
            supervisor.note_vacated(attachment.number)
            if not self._attached:
                supervisor.update(is_drained=False)

    def start(self, placements: Sequence[Placement]) -> Awaitable[None]:
        """It can be awaited until each of these workers has served, and raises if one cannot."""

        async def started() -> None:
            while not all(supervisor.has_served for supervisor in tasks):
                for task in tasks.values():
                    if task.done():
                        raise (not task.cancelled() and task.exception()) or PaddockError(_STOPPED)
                await self._next_change()

        tasks = {one: self._tasks[one] for one in [self.add(n, True) for n in placements]}
        return started()

    async def add_and_wait(self, placement: Placement) -> None:
        """Until it is up, or has failed once. It is then started again, like any other."""
        added = self.add(placement, must_start=False)
        while not (self._is_up(added) or added.report.state in ("exited", "retired")):
            await self._next_change()

    async def stop(self) -> None:
        self._attached, self._has_stopped = [], True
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
        if self._has_stopped:
            return True
        change = compare(self.supervisors, placements, resize)
        for supervisor, placement in change.kept.items():
            supervisor.repin(placement)
        if change.added and not fits_beside(change.added):
            await self.retire(change.leaving)
        added = [self.add(placement, must_start=True) for placement in change.added]
        if (cause := await self._first_failure(added)) is None:
            await self.retire(change.leaving)
            return True
        if self._has_stopped:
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
                if supervisor.report.state == "retired":
                    return _STOPPED
                if self._tasks[supervisor].done():
                    return str(self._tasks[supervisor].exception())
                if supervisor.report.state == "exited" or supervisor.report.restarts:
                    return f"worker {supervisor.report.slot} was lost as soon as it had started"
            await self._next_change()
        return None

    def _is_up(self, supervisor: Supervisor) -> bool:
        return supervisor.report.state == ("serving" if self._attached else "loaded")

    def add(self, placement: Placement, must_start: bool) -> Supervisor:
        config = self.plan.config_for(placement)
        supervisor = Supervisor(
            next(self._slots), placement, config, self._models, self._report, self._neighbours
        )
        task = self._tasks[supervisor] = asyncio.create_task(supervisor.run(must_start))
        if self._has_stopped:  # while a move was waiting
            supervisor.update(state="retired")
            task.cancel()
        task.add_done_callback(lambda _: self._changed.set())
        return supervisor

    async def retire(self, supervisors: list[Supervisor]) -> None:
        running = [one for one in supervisors if one in self._tasks]
        tasks = [self._tasks[one] for one in running]
        for supervisor in supervisors:
            supervisor.retire(self.callers)
        deadline = time.monotonic() + _EVACUATION_SECONDS
        while any(one.needed_by for one in running) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._tasks = {one: task for one, task in self._tasks.items() if task not in tasks}

    def _report(self, supervisor: Supervisor, caller: int | None) -> None:
        self._changed.set()
        for one in list(self._attached):
            if caller in (None, one.number):
                one.listener(one, supervisor.report_for(one.number))

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _stop_retrying(self) -> None:
        if self._retry:
            self._retry.cancel()
