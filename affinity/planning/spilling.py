"""Gives workers slower memory for the blocks that leave their KV caches, from what is left."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine.limits import Limits
from paddock.affinity.machine.topology import Topology
from paddock.affinity.notation import format_list, format_size
from paddock.affinity.placement import Extent, ModelSize, Placement, Wishes

# Of what is free: nodes that the operator has named are for this alone, and others are not.
_SHARE_OF_NAMED, _SHARE_OF_OTHERS = 0.9, 0.5
# It holds what the cache holds too, so it must be larger. Far larger gains little.
_LEAST_GAIN, _MOST_GAIN = 2, 16


def add_spills(
    workers: tuple[Placement, ...],
    topology: Topology,
    limits: Limits,
    wishes: Wishes,
    model: ModelSize,
) -> tuple[Placement, ...]:
    allowed = {n for n, node in topology.nodes.items() if node.total}
    allowed &= allowed if limits.memory_nodes is None else limits.memory_nodes
    if stray := (wishes.spill_nodes or frozenset()) - allowed:
        raise PlacementError(
            f"--cache-spill-nodes: this process has no memory on {format_list(stray)}"
        )
    if wishes.spill_bytes == 0 or model.uses_torch or model.work is None:
        return workers
    places = [_nodes_for(worker, topology, wishes) for worker in workers]
    users, left = Counter(node for nodes in places for node in nodes), without(topology, workers)
    limit = wishes.memory or (limits.free_memory.value if limits.free_memory else float("inf"))
    spare = (limit - model.controller - sum(one.peak_bytes for one in workers)) / len(workers)

    def add(worker: Placement, nodes: tuple[int, ...]) -> Placement:
        free = min(
            spare, len(nodes) * min((left.nodes[n].free / users[n] for n in nodes), default=0)
        )
        if (size := wishes.spill_bytes or 0) > free:
            raise PlacementError(
                f"--cache-spill-size is {format_size(size)}, but a worker has only "
                f"{format_size(max(0, int(free)))} to spare; lower that, or --kv-cache-size"
            )
        share = _SHARE_OF_NAMED if wishes.spill_nodes else _SHARE_OF_OTHERS
        usual = min(int(share * free), _MOST_GAIN * worker.kv_bytes)
        size = size or usual * (usual >= _LEAST_GAIN * worker.kv_bytes)
        return replace(worker, spill=Extent(nodes, size)) if size > 0 else worker

    return tuple(map(add, workers, places))


def _nodes_for(worker: Placement, topology: Topology, wishes: Wishes) -> tuple[int, ...]:
    if named := wishes.spill_nodes:
        homes = {core.node for core in topology.cores if set(core.cpus) & set(worker.cpus)}
        distances = {node: min(topology.distance(home, node) for home in homes) for node in named}
        return tuple(node for node in sorted(named) if distances[node] == min(distances.values()))
    kinds = {topology.nodes[node].kind for extent in worker.cache for node in extent.nodes}
    ddr = tuple(node for node in worker.memory_nodes if topology.nodes[node].kind == "ddr")
    return ddr if wishes.spill_bytes or kinds == {"hbm"} else ()


def without(topology: Topology, workers: Iterable[Placement]) -> Topology:
    taken = Counter[int]()
    for worker in workers:
        parts = [(one.nodes, one.size) for one in worker.extents]
        for nodes, size in [*parts, (worker.home_nodes or worker.memory_nodes, worker.overhead)]:
            taken.update(dict.fromkeys(nodes, size // max(1, len(nodes))))
    nodes_left = {
        key: replace(node, free=max(0, node.free - taken[key]))
        for key, node in topology.nodes.items()
    }
    return replace(topology, nodes=nodes_left)
