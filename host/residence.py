"""All the models of one host, each with its agent. It moves them as they come and go."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn, cast

from paddock.affinity import PlacementError, Plan, Wishes, read_limits
from paddock.affinity.pinning import confine
from paddock.affinity.planning.following import relax_wishes
from paddock.contract.errors import PaddockError
from paddock.host.agent import Agent
from paddock.host.neighbours import Neighbours
from paddock.host.planning import HostPlan, Machine, require_backend, settle
from paddock.host.replanner import FitsBeside, Replanner, followed, has_room_for
from paddock.host.sharing import Applicant, Arrangement, Incumbent, arrange
from paddock.limits.threads import in_thread
from paddock.models.checkpoint import Checkpoint

# Each with its share of the cores.
Residents = Mapping[Agent, float | None]
# It returns when the controllers can do without the worker in this slot of the old version.
Release = Callable[[int], Awaitable[None]]
REFUSALS = PaddockError, PlacementError

_log = logging.getLogger("paddock")

# How long a newcomer waits for the memory of versions that are finishing their requests.
_LEAVING_SECONDS, _POLL_SECONDS = 60, 0.25


class Room(NamedTuple):
    arrangement: Arrangement
    staying: list[Agent]  # whose moves it has
    in_place_of: Agent | None = None  # which must go worker by worker, since both do not fit


class Residence:
    def __init__(self, machine: Machine) -> None:
        """`machine` is as it was before any worker had started."""
        self.machine = machine
        self.residents: dict[Agent, float | None] = {}
        self.leaving: set[Agent] = set()  # they only finish their requests
        self._neighbours = Neighbours()
        self._turn = asyncio.Lock()
        self._follower: asyncio.Task[NoReturn] | None = None

    def arrange(
        self,
        applicants: Sequence[Applicant] = (),
        replaced: Agent | None = None,
        stays: bool = True,
        resizes: bool = False,
    ) -> Room:
        """It moves nothing, and takes long enough for a thread.

        If the `replaced` one `stays` for now, its memory is not to be had.
        """
        for one in applicants:
            require_backend(one.config)
        machine, staying = followed(self.machine, read_limits()), self.residents.copy()
        is_first, going = not staying, self.leaving.copy()
        if replaced:
            staying.pop(replaced, None)
            going = going | {replaced} if stays else going - {replaced}
        with machine.turn() as limits:
            made = _arrange(machine._replace(limits=limits), staying, going, applicants, resizes)
            if is_first:  # within the turn, since other servers may be starting too
                machine.claim(*made.plans)
        return Room(made, list(staying), None if stays else replaced)

    async def find_room(
        self,
        applicants: Sequence[Applicant],
        replaced: Agent | None = None,
        make_room: Callable[[], Awaitable[bool]] | None = None,
    ) -> Room:
        """The mildest way comes first. `make_room` says whether it has stopped an idle model."""
        attempt = partial(self.arrange, applicants, replaced)
        deadline = time.monotonic() + _LEAVING_SECONDS
        while True:
            found = []
            for stays in (True, False) if replaced else (True,):
                with contextlib.suppress(*REFUSALS):
                    found.append(await in_thread(partial(attempt, stays)))
            if found:  # a context is for good, and so counts for more than a smooth start
                return max(found, key=lambda one: one.arrangement.fitted[0].context)
            if make_room and await make_room():
                continue
            if not self.leaving or time.monotonic() > deadline:
                return await in_thread(partial(attempt, True, True))
            await asyncio.sleep(_POLL_SECONDS)

    def settle(self, applicant: Applicant, room: Room, index: int = 0) -> HostPlan:
        """This reads all the weights."""
        models = cast(Sequence[Checkpoint], applicant.models)
        machine = self.machine._replace(wishes=applicant.wishes)
        return settle(models, room.arrangement.fitted[index], machine, applicant.reserve)

    def plan_alone(self, applicant: Applicant) -> HostPlan:
        """For one that is loaded on demand: this decides its context."""
        alone = arrange(self.machine.topology, self.machine.limits, [applicant])
        return self.settle(applicant, Room(alone, []))

    def agent_for(self, plan: HostPlan) -> Agent:
        return Agent(plan, self._neighbours)

    async def move_in(
        self, agents: Residents, room: Room, release: Release
    ) -> dict[Agent, PaddockError]:
        """Returns those that could not start. The others move only once the newcomers serve,
        unless those need some of their memory.
        """

        async def start(agent: Agent) -> None:
            try:
                if room.in_place_of:
                    await _replace_in_place(room.in_place_of, agent, release)
                else:
                    await agent.start(agent.plan.plan.workers)
                self.residents[agent] = agents[agent]
            except PaddockError as error:
                failures[agent] = error

        failures: dict[Agent, PaddockError] = {}
        if room.arrangement.resizes:
            await self._make_way(room)
        await asyncio.gather(*map(start, agents))
        if not (room.arrangement.resizes or failures):
            await self._make_way(room)
        return failures

    def see_off(self, agent: Agent) -> None:
        self.residents.pop(agent, None)
        self.leaving.add(agent)

    async def stop(self, agent: Agent) -> None:
        self.see_off(agent)
        try:
            await agent.stop()
        finally:
            self.leaving.discard(agent)

    async def spread_out(self) -> None:
        """Gives the residents all that there is, and back any workers that a rollout took."""
        try:
            await self._make_way(await in_thread(self.arrange))
        except REFUSALS as error:
            _log.warning("the old plan stays: %s", error)

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """One change at a time. In between, it follows the cpuset and the other limits."""
        async with self._turn:
            self.stop_following()
            try:
                yield
            finally:
                if self.residents:
                    self._follower = asyncio.create_task(self._follow_limits(self.residents.copy()))

    def stop_following(self) -> None:
        if self._follower:
            self._follower.cancel()

    async def _make_way(self, room: Room) -> None:
        resizes, plans = room.arrangement.resizes, room.arrangement.plans
        fits = (lambda _: False) if resizes else partial(has_room_for, self.machine)
        self.machine.claim(*plans)
        await _move(room.staying, plans, fits, resizes)

    async def _follow_limits(self, residents: Residents) -> NoReturn:
        def plan(machine: Machine, resizes: bool) -> list[Plan]:
            is_alone = len(residents) == 1 and not self.leaving
            return _arrange(machine, residents, self.leaving, (), resizes or is_alone).plans

        async def move(plans: Sequence[Plan], fits: FitsBeside, resizes: bool) -> None:
            async with self._turn:
                await _move(list(residents), plans, fits, resizes)

        reserve = max(agent.plan.size.controller for agent in residents)
        await Replanner(
            self.machine,
            reserve,
            lambda: [worker for agent in residents for worker in agent.placements],
            plan,
            move,
        ).run()


def _arrange(
    machine: Machine,
    staying: Residents,
    going: set[Agent],
    applicants: Sequence[Applicant],
    resizes: bool,
) -> Arrangement:
    topology, limits = machine.topology, machine.limits

    def now(wishes: Wishes) -> Wishes:
        return replace(relax_wishes(wishes, limits, topology), memory=machine.wishes.memory)

    incumbents = [
        Incumbent(one.plan, now(one.plan.machine.wishes), share, one.placements)
        for one, share in staying.items()
    ]
    beside = [worker for one in going for worker in one.placements]
    return arrange(topology, limits, applicants, incumbents, beside, resizes)


async def _move(
    agents: Sequence[Agent], plans: Sequence[Plan], fits: FitsBeside, resizes: bool
) -> None:
    """One model after another. Where a worker needs a new process, its requests wait."""
    for agent, chosen in zip(agents, plans, strict=False):
        await agent.rearrange(chosen.workers, fits, resizes)
    if plans:
        confine(plans[0].controller_cpus)


async def _replace_in_place(old: Agent, new: Agent, release: Release) -> None:
    """Each new worker gets the memory of the old ones that are nearest to it."""
    lacking = 0
    for index, placement in enumerate(new.plan.plan.workers):
        lacking, cpus = lacking + placement.peak_bytes, set(placement.cpus)
        while lacking > 0 and old.supervisors:
            nearest = min(old.supervisors, key=lambda one: cpus.isdisjoint(one.placement.cpus))
            await release(nearest.report.slot)
            await old.retire([nearest])
            lacking -= nearest.placement.peak_bytes
        await (new.add_and_wait(placement) if index else new.start([placement]))
