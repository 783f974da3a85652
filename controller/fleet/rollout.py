"""Replaces a model's version where two copies do not fit: one worker after another."""

import asyncio
from collections.abc import Callable

from paddock.contract.errors import PaddockError
from paddock.controller.fleet.deployment import Deployment
from paddock.host.agent import Agent


async def replace_in_place(old: Deployment, new: Agent, switch: Callable[[], None]) -> None:
    """`switch` sends new requests to the new version. If that cannot start, the old comes back.

    An old worker's streams move to the other old ones. The last stays until they have all ended,
    and if the new version has no worker by then, new requests wait, up to --shutdown-timeout.
    """
    agent = old.agent
    assert agent is not None
    reopened, needed, freed = asyncio.Event(), 0, 0

    async def see_the_last_off() -> None:
        old.model.gate, seconds = reopened.wait, old.listed.settings.service.shutdown_timeout
        try:
            await asyncio.wait_for(old.model.emptied(), None if reopened.is_set() else seconds)
        except TimeoutError:
            raise PaddockError(
                f"two copies do not fit, and the old one still has requests after {seconds:g} s; "
                "try again, or give the server a longer --shutdown-timeout"
            ) from None

    async def make_room(size: int, cpus: set[int]) -> None:
        nonlocal needed, freed
        needed += size
        while freed < needed and agent.supervisors:
            if len(agent.supervisors) == 1:
                await see_the_last_off()
            nearest = sorted(agent.supervisors, key=lambda one: cpus.isdisjoint(one.placement.cpus))
            freed += sum(one.placement.peak_bytes for one in nearest[:1])
            await agent.retire(nearest[:1])

    before, (first, *rest) = agent.placements, new.plan.plan.workers
    try:
        await make_room(first.peak_bytes, set(first.cpus))
        await new.started([new.add(first, must_start=True)])
        switch()
    except PaddockError:
        await new.retire(new.supervisors)
        for placement in before:
            if placement not in agent.placements:
                agent.add(placement, must_start=False)
        raise
    finally:
        old.model.gate = None
        reopened.set()
    for placement in rest:
        await make_room(placement.peak_bytes, set(placement.cpus))
        new.add(placement, must_start=False)
