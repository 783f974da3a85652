"""Adapts a running server's limits and wishes to a changed cpuset, quota or memory limit."""

import math
from dataclasses import replace

from paddock.affinity.machine.cgroups import MemoryGroup, least_free
from paddock.affinity.machine.limits import Limits
from paddock.affinity.machine.topology import Topology
from paddock.affinity.placement import Wishes


def follow_limits(start: Limits, now: Limits, topology: Topology) -> Limits:
    """Takes the cgroup's CPUs, nodes, quota and memory limits from `now`.

    The mask and the memory in use stay as at the start, since we have changed those ourselves. A
    mask that was the whole cpuset said nothing of its own, and one that no longer meets it is void.
    """
    whole = topology.cpus if start.cpuset is None else topology.cpus & start.cpuset
    mask = start.mask
    if mask is not None and now.cpuset is not None and (mask >= whole or not mask & now.cpuset):
        mask = None
    groups = {
        name: MemoryGroup(group.limit, start.memory_groups.get(name, group).used)
        for name, group in now.memory_groups.items()
    }
    return replace(
        start,
        mask=mask,
        cpuset=now.cpuset,
        memory_nodes=now.memory_nodes,
        cpu_quota=now.cpu_quota,
        free_memory=least_free(groups.values()),
        memory_groups=groups,
    )


def stated_memory(stated: int | None, start: Limits, now: Limits) -> int | None:
    """`--memory` is trusted above the limits at the start, but not above one lowered since."""
    was = start.memory_limits
    lowered = [
        int(limit.value)
        for name, limit in now.memory_limits.items()
        if name not in was or limit.value < was[name].value
    ]
    return stated and min([stated, *lowered])


def relax_wishes(wishes: Wishes, limits: Limits, topology: Topology) -> Wishes:
    """Cuts wishes down to what can still be had. At start they would be refused instead."""
    allowed = limits.allowed(topology.cpus)
    cpuset = (wishes.cpuset or frozenset()) & allowed or None
    cores = sum(1 for core in topology.cores if (cpuset or allowed).intersection(core.cpus))
    kept = wishes.cores and min(wishes.cores, cores)
    room = max(1, kept or cores)
    if limits.cpu_quota:
        room = min(room, max(1, math.floor(limits.cpu_quota.value)))
    size = wishes.cores_per_worker and min(wishes.cores_per_worker, room)
    teams = wishes.teams and min(wishes.teams, size or room)

    nodes = wishes.memory_nodes
    if nodes is not None and limits.memory_nodes is not None:
        left = [node for node in topology.nodes.values() if node.id in limits.memory_nodes]
        if isinstance(nodes, frozenset):
            nodes = nodes & limits.memory_nodes or None
        elif not any(node.kind == nodes for node in left):
            nodes = None
    return replace(
        wishes,
        workers=wishes.workers and min(wishes.workers, room // (size or teams or 1)),
        teams=teams,
        cores_per_worker=size,
        cores=kept,
        cpuset=cpuset,
        memory_nodes=nodes,
    )
