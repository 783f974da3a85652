"""All the models of one host, each with its agent. It moves them as they come and go."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn, cast

from paddock.affinity import Limits, PlacementError, Wishes, read_limits
from paddock.affinity.pinning import confine
from paddock.affinity.planning.following import relax_wishes
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import Dial
from paddock.host.agent import Agent
from paddock.host.neighbours import Neighbours
from paddock.host.planning import HostPlan, Machine, require_backend, settle
from paddock.host.replanner import POLL_SECONDS, cpu_limits, followed, has_room_for
from paddock.host.sharing import Applicant, Arrangement, Incumbent, arrange
from paddock.limits.threads import in_thread
from paddock.models.checkpoint import Checkpoint

_log = logging.getLogger("paddock")


class Residence:
    def __init__(self, machine: Machine) -> None:
        """`machine` is as it was before any worker had started."""
        self.machine = machine
        # With each one's share of the cores.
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
    ) -> Arrangement:
        """It moves nothing, and takes long enough for a thread. `moves` are for those that remain.

        If the `replaced` one `stays` for now, its memory is not to be had.
        """
        for one in applicants:
            require_backend(one.config)
        machine = followed(self.machine, read_limits())
        topology, memory = machine.topology, machine.wishes.memory

        def now(wishes: Wishes) -> Wishes:
            return replace(relax_wishes(wishes, machine.limits, topology), memory=memory)

        incumbents = [
            Incumbent(one.plan, now(one.plan.machine.wishes), share, one.placements)
            for one, share in self.residents.items()
            if one is not replaced
        ]
        going = [*self.leaving, *([replaced] if replaced and stays else [])]
        beside = [worker for one in going for worker in one.placements]
        with machine.turn() as limits:
            made = arrange(topology, limits, applicants, incumbents, beside, resizes)
            if not self.residents:  # within the turn, since other servers may be starting too
                machine.claim(*made.plans)
        return made

    def settle(self, applicant: Applicant, arrangement: Arrangement, index: int = 0) -> HostPlan:
        """This reads all the weights."""
        models = cast(Sequence[Checkpoint], applicant.models)
        machine = self.machine._replace(wishes=applicant.wishes)
        return settle(models, arrangement.fitted[index], machine, applicant.reserve)

    def plan_alone(self, applicant: Applicant) -> HostPlan:
        """For one that is loaded on demand: this decides its context."""
        return self.settle(
            applicant, arrange(self.machine.topology, self.machine.limits, [applicant])
        )

    def agent_for(self, plan: HostPlan, dial: Callable[[str], Dial], starts_all: bool) -> Agent:
        return Agent(plan, dial, self._neighbours, starts_all)

    async def move(self, agents: Sequence[Agent], arrangement: Arrangement) -> None:
        """One model after another. Where a worker needs a new process, its requests wait."""
        resizes = arrangement.resizes
        fits = (lambda _: False) if resizes else partial(has_room_for, self.machine)
        self.machine.claim(*arrangement.plans)
        for agent, chosen in zip(agents, arrangement.moves, strict=True):
            await agent.rearrange(chosen.workers, fits, resizes)
        if arrangement.plans:
            confine(arrangement.plans[0].controller_cpus)

    async def spread_out(self, resizes: bool = False) -> None:
        """Gives the residents all that there is."""
        try:
            arrangement = await in_thread(partial(self.arrange, resizes=resizes))
            await self.move(list(self.residents), arrangement)
        except (PaddockError, PlacementError) as error:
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
                    self._follower = asyncio.create_task(self._follow_limits())

    def stop_following(self) -> None:
        if self._follower:
            self._follower.cancel()

    async def _follow_limits(self) -> NoReturn:
        if len(self.residents) == 1 and not self.leaving:
            await next(iter(self.residents)).follow_limits(self._turn)
        last = self.machine.limits
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = read_limits()
            is_over = now.memory_limits != last.memory_limits and self._is_over(now)
            if is_over or cpu_limits(now) != cpu_limits(last):
                _log.info("the limits have changed, so the models are planned again")
                async with self._turn:
                    await self.spread_out(resizes=is_over)
            last = now

    def _is_over(self, now: Limits) -> bool:
        _, limits, wishes, _ = followed(self.machine, now)
        room = wishes.memory or (limits.free_memory.value if limits.free_memory else None)
        held = sum(one.peak_bytes for agent in self.residents for one in agent.placements)
        held += max(agent.plan.size.controller for agent in self.residents)
        return room is not None and held > room
