"""Divides a machine among several models. Each is then planned as if it were alone on its part."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine.cgroups import Bound
from paddock.affinity.machine.cores import Core
from paddock.affinity.machine.limits import Limits
from paddock.affinity.machine.topology import Topology
from paddock.affinity.placement import ModelSize, Placement, Plan, Wishes
from paddock.affinity.planning import splitting
from paddock.affinity.planning.spilling import without
from paddock.affinity.planning.usable_cores import usable_cores


class Tenant(NamedTuple):
    size: ModelSize
    wishes: Wishes  # its `cpuset`, `cores` and `memory` are the server's, and alike in all
    cost: float  # of a token
    share: float | None  # of the cores, if the operator has said
    plan: Callable[[Topology, Limits, Wishes], Plan]
    held: int = 0  # bytes that it has, and keeps


def plan_together(
    topology: Topology,
    limits: Limits,
    tenants: Sequence[Tenant],
    common_bytes: int = 0,
    beside: Sequence[Placement] = (),
) -> list[Plan]:
    """Each size's `controller` includes `common_bytes`, which the server needs only once.

    Workers `beside` are about to leave, and keep their memory until then.
    """
    if len(tenants) == 1 and not beside:
        return [tenants[0].plan(topology, limits, tenants[0].wishes)]
    whole = tenants[0].wishes
    if whole.gpus:
        raise PlacementError("a GPU holds one model, in one version")
    cores = usable_cores(topology, limits, whole, [])
    quota = limits.cpu_quota
    threads = min(len(cores), max(1, math.floor(quota.value))) if quota else len(cores)
    counts = _count_threads(tenants, threads)
    groups = _deal_cores(cores, counts, topology) if counts else [cores] * len(tenants)
    topology = without(topology, beside)
    room = _room(topology, limits, whole, beside) - common_bytes
    budgets = _budget_memory(tenants, groups, room, common_bytes)

    plans: dict[int, Plan] = {}
    for index in sorted(range(len(tenants)), key=lambda n: (not tenants[n].held, budgets[n])):
        tenant, budget = tenants[index], budgets[index] + common_bytes
        own = replace(
            limits,
            mask=frozenset(cpu for core in groups[index] for cpu in core.cpus),
            cpu_quota=replace(quota, value=counts[index]) if quota and counts else quota,
            free_memory=Bound(budget, "its part of the memory"),
        )
        wishes = replace(tenant.wishes, cpuset=None, cores=None, memory=whole.memory and budget)
        chosen = tenant.plan(topology, own, wishes)
        reasons = [one for one in chosen.reasons if "inherited affinity mask" not in one]
        if len(tenants) > 1:
            reasons.insert(0, _explain(tenant, counts[index] if counts else 0, threads))
        plans[index] = replace(chosen, reasons=tuple(reasons))
        topology = without(topology, chosen.workers)
    used = {cpu for one in plans.values() for worker in one.workers for cpu in worker.cpus}
    allowed = {cpu for core in cores for cpu in core.cpus}
    idle = tuple(sorted((threads == len(cores) and allowed - used) or allowed))
    return [replace(plans[index], controller_cpus=idle) for index in range(len(tenants))]


def _count_threads(tenants: Sequence[Tenant], threads: int) -> list[int]:
    """Empty if there are too few for each to have its own.

    A cheap model tends to get more tokens, so what no share claims goes by the root of the cost.
    """
    counts = [
        (one.wishes.workers or 1) * (one.wishes.cores_per_worker or one.wishes.teams or 1)
        for one in tenants
    ]
    if sum(counts) > threads:
        return []
    rest = max(1e-9, 1 - sum(one.share or 0 for one in tenants))
    roots = sum(math.sqrt(one.cost) for one in tenants if not one.share)
    weights = [one.share or rest * math.sqrt(one.cost) / roots for one in tenants]
    growing = [
        n
        for n, one in enumerate(tenants)
        if not (one.wishes.workers and one.wishes.cores_per_worker)
    ]
    for _ in range(threads - sum(counts) if growing else 0):
        counts[max(growing, key=lambda n: weights[n] / (counts[n] + 0.5))] += 1
    return counts


def _deal_cores(cores: list[Core], counts: list[int], topology: Topology) -> list[list[Core]]:
    """The small go first, into the tightest places, which leaves whole nodes to the large."""
    groups, left, spread = dict[int, list[Core]](), cores, len(cores) / sum(counts)
    for index in sorted(range(len(counts)), key=counts.__getitem__):
        # Under a quota there are more cores than threads, and each model gets a like part.
        count = int(counts[index] * spread)
        groups[index] = splitting.pick(splitting.find_domains(left), count, topology)
        left = [core for core in left if core not in groups[index]]
    return [groups[index] for index in range(len(counts))]


def _room(topology: Topology, limits: Limits, wishes: Wishes, beside: Sequence[Placement]) -> int:
    leaving = sum(one.peak_bytes for one in beside)
    if wishes.memory is not None:
        return wishes.memory - leaving
    allowed = topology.nodes.keys() if limits.memory_nodes is None else limits.memory_nodes
    nodes = [node for node in topology.nodes.values() if node.id in allowed]
    free = sum(node.free for node in nodes if node.kind in ("ddr", "hbm"))
    return min(free, int(limits.free_memory.value) - leaving) if limits.free_memory else free


def _budget_memory(
    tenants: Sequence[Tenant], groups: list[list[Core]], room: int, common_bytes: int
) -> list[int]:
    """Each gets what it needs, and of the rest, in proportion to what it could use."""
    needs, wants = [], []
    for (size, wishes, *_, held), cores in zip(tenants, groups, strict=True):
        cache, nodes = wishes.kv_bytes or size.kv_minimum, len(splitting.find_domains(cores))
        copies, workers = wishes.workers or nodes, wishes.workers or 1
        each = size.weights + cache + size.to_run(-(-len(cores) // workers), cache, nodes)
        needs.append(max(held, workers * each) + size.controller - common_bytes)
        wants.append(
            1 + (copies - workers) * each + copies * size.kv_plenty * (not wishes.kv_bytes)
        )
    if (spare := room - sum(needs)) < 0:  # then the last to come is told what is left for it
        return [*needs[:-1], max(0, needs[-1] + spare)]
    # None can use more than all of it, however long its context.
    wants = [min(want, spare + 1) for want in wants]
    return [need + spare * want // sum(wants) for need, want in zip(needs, wants, strict=True)]


def _explain(tenant: Tenant, count: int, threads: int) -> str:
    if not count:
        return "it takes turns with the other models: there are too few cores for each to have some"
    return f"{count} of {threads} cores, by its {'share' if tenant.share else 'cost'}"
