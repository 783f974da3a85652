"""Chooses each worker's memory nodes, and sizes its KV cache from what is free there."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine.cgroups import Bound
from paddock.affinity.machine.gpus import Gpu
from paddock.affinity.machine.limits import Limits
from paddock.affinity.machine.topology import Topology
from paddock.affinity.notation import counted, format_list, format_size
from paddock.affinity.placement import Extent, ModelSize, Wishes
from paddock.affinity.planning.splitting import Group

# Nodes that are used alike. A worker fills one tier before it goes on to the next.
Tier = tuple[int, ...]

# Page tables take some of the rest, and not every cache gives way in full.
_USABLE_SHARE = 0.95
# On a GPU, the rest is for attention's copies and the allocator's slack.
_GPU_SHARE = 0.9
# Its batches are larger, and its memory is of no use to the host.
_GPU_PLENTY = 16


class DoesNotFit(PlacementError):
    pass


@dataclass(frozen=True)
class WorkerMemory:
    nodes: tuple[int, ...]
    home: Tier
    weights: tuple[Extent, ...]
    cache: tuple[Extent, ...]
    needs_policy: bool
    overhead: int


def gpu_cache(gpu: Gpu, model: ModelSize, wanted: int | None) -> int:
    """The bytes of KV cache beside the weights. Where its memory is unknown, those asked for."""
    if not gpu.free_memory:
        return wanted or model.kv_one_context
    room = int(gpu.free_memory * _GPU_SHARE) - model.weights - model.overhead
    if room < (needed := wanted or model.kv_minimum):
        raise DoesNotFit(
            f"not enough memory on {gpu.name} ({gpu.uuid}): {format_size(gpu.free_memory)} is "
            f"free, and a worker needs {format_size(model.weights + model.overhead + needed)} "
            "and a tenth to spare"
        )
    return wanted or min(room, model.kv_plenty * _GPU_PLENTY)


class MemoryPlanner:
    def __init__(
        self, topology: Topology, limits: Limits, wishes: Wishes, model: ModelSize
    ) -> None:
        self._topology, self._limits, self._wishes, self._model = topology, limits, wishes, model
        self._given = {
            node.id
            for node in topology.nodes.values()
            if node.total and (limits.memory_nodes is None or node.id in limits.memory_nodes)
        }
        if not self._given:
            raise PlacementError("none of the memory nodes that this process may use has memory")
        policy = limits.policy
        self._allowed = (self._given & policy.nodes if policy else None) or self._given
        if wishes.memory_nodes is not None:
            self._allowed = self._narrow(wishes.memory_nodes)
        self.keeps_policy = policy is not None and wishes.memory_nodes is None
        self._known_tiers: dict[tuple[frozenset[int | None], bool], list[Tier]] = {}

    def fit(self, groups: list[Group], threads: list[int], go_far: bool) -> list[WorkerMemory]:
        """With `go_far`, workers may spill to other workers' nodes."""
        all_tiers = [self._tiers(frozenset(core.node for core in g), go_far) for g in groups]
        users = Counter(node for tiers in all_tiers for node in chain(*tiers))
        share = {node: usable // users[node] for node, usable in self._usable(users).items()}
        return [
            self._fit_one([Extent(t, sum(share[n] for n in t)) for t in tiers], count, len(groups))
            for tiers, count in zip(all_tiers, threads, strict=True)
        ]

    def _usable(self, ids: Iterable[int]) -> dict[int, int]:
        """If more is stated than seems free, the rest is taken to be among what seems in use."""
        nodes = [self._topology.nodes[node] for node in ids]
        free = {node.id: int(node.free * _USABLE_SHARE) for node in nodes}
        used = {node.id: node.total - free[node.id] for node in nodes}
        in_use = max(1, sum(used.values()))
        missing = min(in_use, max(0, (self._wishes.memory or 0) - sum(free.values())))
        return {node: free[node] + math.ceil(missing * used[node] / in_use) for node in free}

    def _narrow(self, wanted: str | frozenset[int]) -> set[int]:
        allowed = format_list(self._allowed)
        if isinstance(wanted, str):
            if nodes := self._of_kind(self._allowed, wanted):
                return nodes
            raise PlacementError(
                f"--memory-nodes {wanted}: there is no {wanted.upper()} among the nodes that "
                f"this process may use ({allowed})"
            )
        if not wanted or wanted - self._allowed:
            raise PlacementError(
                f"--memory-nodes names {format_list(wanted - self._allowed)}, but the nodes with "
                f"memory that this process may use are {allowed}"
            )
        return set(wanted)

    def _of_kind(self, nodes: Iterable[int], kind: str) -> set[int]:
        return {node for node in nodes if self._topology.nodes[node].kind == kind}

    def _nearest(self, homes: Iterable[int | None], candidates: Collection[int]) -> set[int]:
        nearest = set()
        for home in homes:
            reach = {node: self._topology.distance(home, node) for node in candidates}
            least = min(reach.values(), default=0)
            nearest |= {node for node in reach if reach[node] == least}
        return nearest

    def _tiers(self, homes: frozenset[int | None], go_far: bool) -> list[Tier]:
        if (homes, go_far) not in self._known_tiers:
            choose = self._tiers_of_policy if self.keeps_policy else self._own_tiers
            tiers, seen = [], set[int]()
            for nodes in choose(homes, go_far):
                if nodes - seen:
                    tiers.append(tuple(sorted(nodes - seen)))
                    seen |= nodes
            self._known_tiers[homes, go_far] = tiers
        return self._known_tiers[homes, go_far]

    def _own_tiers(self, homes: frozenset[int | None], go_far: bool) -> list[set[int]]:
        hbm, ddr = self._of_kind(self._allowed, "hbm"), self._of_kind(self._allowed, "ddr")
        own_hbm = {node for node in hbm if self._topology.nodes[node].owners & homes}
        # Other kinds of memory are slow or unknown: used only if named, or if nothing else is left.
        named = isinstance(self._wishes.memory_nodes, frozenset)
        others = self._allowed - hbm - ddr if named or not (hbm or ddr) else set()
        return [
            own_hbm or (set() if ddr else self._nearest(homes, hbm)),
            self._nearest(homes, ddr),
            self._nearest(homes, others),
            ddr | hbm | others if go_far else set(),
        ]

    def _tiers_of_policy(self, homes: frozenset[int | None], go_far: bool) -> list[set[int]]:
        """Where the kernel will put things, under a policy that we leave alone."""
        policy = self._limits.policy
        assert policy is not None
        if "interleave" in policy.mode:
            return [self._allowed]
        spill = self._of_kind(self._given, "ddr") if policy.may_spill else self._allowed
        own = {node for node in self._allowed if self._topology.nodes[node].owners & homes}
        return [self._nearest(homes, self._allowed), own, spill if go_far else set()]

    def _fit_one(self, rooms: list[Extent], threads: int, workers: int) -> WorkerMemory:
        model, stated = self._model, self._wishes.memory
        limit = self._limits.free_memory if stated is None else Bound(stated, "--memory")
        nodes = tuple(node for room in rooms for node in room.nodes)
        room, where = sum(room.size for room in rooms), f"on node {format_list(nodes)}"
        if limit and limit.value / workers <= room:
            room, where = int(limit.value / workers), f"under {limit.source}"
        controller, least = model.controller // workers, self._wishes.kv_bytes or model.kv_minimum
        to_run = model.to_run(threads, least)
        if (needed := model.weights + least + to_run + controller) > room:
            each = "each of " + counted(workers, "worker") if workers > 1 else "a worker"
            raise DoesNotFit(
                f"not enough memory: {each} needs {format_size(needed)} "
                f"({format_size(model.weights)} of weights, {format_size(least)} of KV cache, "
                f"{format_size(to_run)} to run, {format_size(controller)} for the controller), "
                f"but has {format_size(room)} free {where}"
            )
        spare = least + ((room - needed) << 20) // ((1 << 20) + model.kv_upkeep)
        # Half is left for the page cache and the neighbours, unless one context needs more.
        generous = max(spare // 2, min(model.kv_one_context, spare * 9 // 10))
        kv_bytes = self._wishes.kv_bytes or max(least, min(generous, model.kv_plenty))
        to_run = model.to_run(threads, kv_bytes)

        home = next((r.nodes for r in rooms if self._of_kind(r.nodes, "ddr")), rooms[0].nodes)
        left = {r.nodes: max(0, r.size - (to_run + controller) * (r.nodes == home)) for r in rooms}
        beyond_touch = any(not self._topology.nodes[node].cpus for node in rooms[0].nodes)
        return WorkerMemory(
            nodes=nodes,
            home=() if self.keeps_policy else home,
            weights=_fill(left, model.weights),
            cache=_fill(left, kv_bytes),
            needs_policy=beyond_touch and self._wishes.memory_nodes not in (None, "ddr"),
            overhead=to_run,
        )


def _fill(left: dict[Tier, int], size: int) -> tuple[Extent, ...]:
    extents = []
    for nodes in left:
        if taken := min(size, left[nodes]):
            extents.append(Extent(nodes, taken))
            left[nodes] -= taken
            size -= taken
    return tuple(extents)
