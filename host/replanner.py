"""Plans again when the cpuset, the CPU quota or a memory limit changes under a running server."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from paddock.affinity import (
    Limits,
    ModelSize,
    Placement,
    PlacementError,
    Plan,
    Topology,
    Wishes,
    plan,
    read_limits,
    read_topology,
)
from paddock.affinity.notation import counted, format_list, format_size
from paddock.affinity.planning.following import follow_limits, relax_wishes, stated_memory
from paddock.contract.errors import PaddockError
from paddock.host.planning import Machine
from paddock.host.rearranging import WORTHWHILE_GROWTH

# Whether these new workers have room while the old ones still run.
FitsBeside = Callable[[list[Placement]], bool]

_log = logging.getLogger("paddock")

# cgroup files send no notice of a change that comes from an ancestor, so they are polled.
_POLL_SECONDS = 2
# More memory is used only once the limits have stood for a minute, since that takes a reload.
_SETTLING_POLLS = 30


@dataclass(frozen=True)
class Replanner:
    """Takes what the first plan was made from."""

    machine: Machine
    reserve: int  # bytes, beside the workers
    running: Callable[[], Sequence[Placement]]
    # One for each model. It is told whether their caches may change in size.
    plan: Callable[[Machine, bool], Sequence[Plan]]
    move: Callable[[Sequence[Plan], FitsBeside, bool], Awaitable[None]]

    async def run(self) -> NoReturn:
        last = self.machine.limits
        until_growth = -1
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = read_limits()
            cpus_changed = _cpu_limits(now) != _cpu_limits(last)
            memory_changed = now.memory_limits != last.memory_limits
            last, until_growth = now, _SETTLING_POLLS if memory_changed else until_growth - 1
            try:
                if cpus_changed or (memory_changed and self._is_over(now)):
                    await self._replan(now, is_growing=False)
                elif until_growth == 0 and self._is_worth_growing(now):
                    await self._replan(now, is_growing=True)
            except (PaddockError, PlacementError) as error:
                _log.warning("the limits have changed, but the old plan stays: %s", error)

    def _is_over(self, now: Limits) -> bool:
        """Whether the running workers could outgrow the memory limit. Below it, they can stay."""
        _, limits, wishes, _ = followed(self.machine, now)
        room = wishes.memory or (limits.free_memory.value if limits.free_memory else math.inf)
        held = self.reserve + sum(one.peak_bytes for one in self.running())
        return held > room

    def _is_worth_growing(self, now: Limits) -> bool:
        machine = followed(self.machine, now)
        with machine.turn() as limits:
            plans = self.plan(machine._replace(limits=limits), True)
        new, old = [worker for one in plans for worker in one.workers], self.running()
        has_more = sum(w.kv_bytes for w in new) >= WORTHWHILE_GROWTH * sum(w.kv_bytes for w in old)
        return has_more or len(new) > len(old)

    async def _replan(self, now: Limits, is_growing: bool) -> None:
        machine, is_over = followed(self.machine, now), self._is_over(now)
        with machine.turn() as limits:
            plans = self.plan(machine._replace(limits=limits), is_over or is_growing)
            machine.claim(*plans)
        _log.info(
            "the limits have changed; the new plan has %s",
            "; ".join(
                f"{counted(one.threads, 'thread')} on CPUs {format_list(one.cpus)} "
                f"with {format_size(one.kv_bytes)} of KV cache"
                for chosen in plans
                for one in chosen.workers
            ),
        )
        for warning in dict.fromkeys(text for chosen in plans for text in chosen.warnings):
            _log.warning("%s", warning)

        def fits_beside_the_old(added: list[Placement]) -> bool:
            """It may be asked again much later."""
            return not is_over and has_room_for(machine, added)

        await self.move(plans, fits_beside_the_old, is_over or is_growing)


def followed(start: Machine, now: Limits) -> Machine:
    # Memory counts as it stood at the start: what we hold now would be given back.
    topology = replace(start.topology, cores=read_topology().cores)
    limits = follow_limits(start.limits, now, topology)
    wishes = relax_wishes(start.wishes, limits, topology)
    memory = stated_memory(wishes.memory, start.limits, now)
    return Machine(topology, limits, replace(wishes, memory=memory), start.claims)


def plan_leniently(topology: Topology, limits: Limits, wishes: Wishes, size: ModelSize) -> Plan:
    """If the machine's shape, the neighbours or memory rule wishes out, serving comes first."""
    plain = replace(wishes, workers=None, cores_per_worker=None, cores=None, teams=None)
    plain = replace(plain, spill_nodes=None, spill_bytes=None)
    for own in (wishes, plain):
        for kv_bytes in dict.fromkeys((own.kv_bytes, None)):
            with contextlib.suppress(PlacementError):
                return plan(topology, limits, replace(own, kv_bytes=kv_bytes), size)
    # The smallest plan is safer than a larger one, and a worker seldom reaches its peak.
    least = replace(plain, workers=len(plain.gpus) or 1, kv_bytes=size.kv_minimum, memory=None)
    chosen = plan(topology, replace(limits, free_memory=None), least, size)
    needed = format_size(size.controller + sum(one.peak_bytes for one in chosen.workers))
    warning = f"the memory limit is too low: even the smallest plan may need {needed}"
    return replace(chosen, warnings=(*chosen.warnings, warning))


def has_room_for(machine: Machine, added: list[Placement]) -> bool:
    """Right now, beside all that runs."""
    if machine.wishes.memory is not None:  # either plan may take all of it
        return False
    nodes, limit = read_topology().nodes, read_limits().free_memory
    used = {node for one in added for node in one.memory_nodes}
    free = sum(nodes[node].free for node in used if node in nodes)
    if limit:
        free = min(free, int(limit.value))
    return sum(one.peak_bytes for one in added) <= free


def _cpu_limits(limits: Limits) -> tuple[object, ...]:
    return limits.cpuset, limits.memory_nodes, limits.cpu_quota
