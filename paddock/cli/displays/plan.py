"""A machine and its plan, for people and as JSON."""

from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.tree import Tree

from paddock.affinity import Limits, Placement, Plan, Topology
from paddock.affinity.machine.gpus import Gpu
from paddock.affinity.machine.nodes import UNKNOWN_SIZE, Node
from paddock.affinity.notation import counted, format_list, format_size
from paddock.affinity.placement import Extent
from paddock.affinity.planning.splitting import group_by

_KINDS = {"ddr": "DDR", "hbm": "HBM", "cxl": "CXL memory", "gpu": "GPU memory"}


def plan_json(plan: Plan, topology: Topology, gpus: tuple[Gpu, ...]) -> dict[str, Any]:
    return {
        "format_version": 1,
        "workers": [
            {
                "cpus": worker.cpus,
                "threads": worker.threads,
                "memory_nodes": worker.memory_nodes,
                "weights": [{"nodes": e.nodes, "bytes": e.size} for e in worker.weights],
                "kv_cache": [{"nodes": e.nodes, "bytes": e.size} for e in worker.cache],
                "overhead_bytes": worker.overhead,
                "peak_bytes": worker.peak_bytes,
                "gpu": worker.gpu,
            }
            for worker in plan.workers
        ],
        "controller_cpus": plan.controller_cpus,
        "controller_bytes": plan.controller_bytes,
        "nodes": [
            {"id": node.id, "kind": node.kind, "free_bytes": node.free}
            for node in topology.nodes.values()
        ],
        "gpus": list(map(asdict, gpus)),
        "reasons": plan.reasons,
        "warnings": plan.warnings,
    }


def describe_placement(placement: Placement) -> str:
    return (
        f"CPUs {format_list(placement.cpus)}, {counted(placement.threads, 'thread')}, "
        f"memory on node {','.join(map(str, placement.memory_nodes))}"
    )


def draw(plan: Plan, topology: Topology, limits: Limits, gpus: tuple[Gpu, ...]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_machine(topology, limits, gpus), "", _workers(plan), "", "Why", sep="\n")
    for reason in plan.reasons:
        console.print(f"  - {reason}", soft_wrap=True)
    for warning in plan.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def _machine(topology: Topology, limits: Limits, gpus: tuple[Gpu, ...]) -> Tree:
    allowed = limits.allowed(topology.cpus)
    tree = Tree(
        f"Machine: {counted(len(topology.cores), 'core')}, {counted(len(topology.cpus), 'CPU')}, "
        f"allowed on CPUs {format_list(allowed)}"
    )
    if limit := limits.free_memory:
        tree.add(f"{format_size(limit.value)} free under {limit.source}")
    branches: dict[int | None, Tree] = {}
    for package in group_by(topology.cores, lambda core: core.package):
        socket = tree.add(f"socket {max(0, package[0].package)}")
        for cores in group_by(package, lambda core: core.node):
            home = cores[0].node
            caches = len({core.l3 for core in cores})
            slow = sum(core.speed_class > 0 for core in cores)
            facts = [
                f"CPUs {format_list(cpu for core in cores for cpu in core.cpus)}",
                counted(len(cores), "core") + (f" ({slow} slow)" if slow else ""),
                *([f"{caches} L3 caches"] if caches > 1 else []),
                *([] if home is None else [_memory(topology.nodes[home])]),
            ]
            name = "no node" if home is None else f"node {home}"
            branches[home] = socket.add(f"{name}: {', '.join(facts)}")
    for node in topology.nodes.values():
        if node.id not in branches:
            parent = branches.get(min(node.owners), tree) if len(node.owners) == 1 else tree
            parent.add(f"node {node.id}: {_memory(node)}")
    for gpu in gpus:
        (tree if gpu.node is None else branches.get(gpu.node, tree)).add(f"{gpu.name}: {gpu.uuid}")
    return tree


def _memory(node: Node) -> str:
    if not node.total:
        return "no memory"
    kind = _KINDS.get(node.kind, f"{node.kind} memory")
    known = node.total < UNKNOWN_SIZE // 1024
    return f"{kind}, {format_size(node.free)} free" if known else f"{kind} of unknown size"


def _workers(plan: Plan) -> Tree:
    tree = Tree("Plan")
    for index, worker in enumerate(plan.workers):
        branch = tree.add(f"worker {index}: {describe_placement(worker)}")
        if worker.gpu:
            cache = f", with {format_size(worker.kv_bytes)} of KV cache" * bool(worker.kv_bytes)
            branch.add(f"GPU: {worker.gpu}{cache}")
        for name, extents in (("weights", worker.weights), ("KV cache", worker.cache)):
            if extents:
                branch.add(f"{name}: {', '.join(map(_extent, extents))}")
        if worker.overhead:
            peak = format_size(worker.peak_bytes)
            branch.add(f"to run: up to {format_size(worker.overhead)}, so {peak} at its peak")
    memory = f", up to {format_size(plan.controller_bytes)}" * bool(plan.controller_bytes)
    tree.add(f"controller: CPUs {format_list(plan.controller_cpus)}{memory}")
    return tree


def _extent(extent: Extent) -> str:
    return f"{format_size(extent.size)} on node {format_list(extent.nodes)}"
