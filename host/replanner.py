"""Plans again when the cpuset or the CPU quota changes under a running server."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from paddock.affinity import (
    Limits,
    ModelSize,
    Placement,
    PlacementError,
    read_limits,
    read_topology,
)
from paddock.affinity.notation import counted, format_list
from paddock.affinity.pinning import confine
from paddock.affinity.planning.following import follow_limits, relax_wishes
from paddock.host.planning import Machine

# Whether these new workers have room while the old ones still run.
FitsBeside = Callable[[list[Placement]], bool]

_log = logging.getLogger("paddock")

# cgroup files send no notice of a change that comes from an ancestor, so they are polled.
_POLL_SECONDS = 2


@dataclass(frozen=True)
class Replanner:
    """Takes what the first plan was made from."""

    machine: Machine
    size: ModelSize
    rearrange: Callable[[Sequence[Placement], FitsBeside], Awaitable[None]]

    async def run(self) -> NoReturn:
        planned_for = _watched(self.machine.limits)
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = read_limits()
            if _watched(now) != planned_for:
                planned_for = _watched(now)
                try:
                    await self._replan(now)
                except PlacementError as error:
                    _log.warning("the limits have changed, but the old plan stays: %s", error)

    async def _replan(self, now: Limits) -> None:
        size, claims, fresh = self.size, self.machine.claims, read_topology()
        # Memory counts as it stood at the start: what we hold now would be given back.
        topology = replace(self.machine.topology, cores=fresh.cores)
        limits = follow_limits(self.machine.limits, now, topology)
        wishes = relax_wishes(self.machine.wishes, limits, topology)
        try:
            chosen = Machine(topology, limits, wishes, claims).plan_and_claim(size)
        except PlacementError:
            # The machine's shape or the neighbours rule our wishes out. Serving comes first.
            plain = replace(wishes, workers=None, cores_per_worker=None, cores=None)
            chosen = Machine(topology, limits, plain, claims).plan_and_claim(size)
        _log.info(
            "the limits have changed; the new plan has %s",
            "; ".join(
                f"{counted(one.threads, 'thread')} on CPUs {format_list(one.cpus)}"
                for one in chosen.workers
            ),
        )
        for warning in chosen.warnings:
            _log.warning("%s", warning)

        def fits_beside_the_old(added: list[Placement]) -> bool:
            """It may be asked again much later."""
            if wishes.memory is not None:  # either plan may take all of it
                return False
            nodes, limit = read_topology().nodes, read_limits().free_memory
            used = {node for one in added for node in one.memory_nodes}
            free = sum(nodes[node].free for node in used if node in nodes)
            if limit:
                free = min(free, int(limit.value))
            return sum(one.peak_bytes for one in added) <= free

        await self.rearrange(chosen.workers, fits_beside_the_old)
        confine(chosen.controller_cpus)


def _watched(limits: Limits) -> tuple[object, ...]:
    return limits.cpuset, limits.memory_nodes, limits.cpu_quota
