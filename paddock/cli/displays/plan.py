"""A machine and its plan, for people and as JSON."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.tree import Tree

from paddock.affinity import Limits, Placement, Plan, Team, Topology
from paddock.affinity.machine.gpus import Gpu
from paddock.affinity.machine.nodes import UNKNOWN_SIZE, Node
from paddock.affinity.notation import counted, format_list, format_size
from paddock.affinity.placement import Extent
from paddock.affinity.planning.splitting import group_by
from paddock.affinity.speed import Alternative, Estimate
from paddock.host.fitting import Fitted

_KINDS = {"ddr": "DDR", "hbm": "HBM", "cxl": "CXL memory", "gpu": "GPU memory"}


class PlanView(NamedTuple):
    plan: Plan
    model: Fitted | None
    topology: Topology
    gpus: tuple[Gpu, ...]
    instruction_set: str | None  # PyTorch has none of ours


def plans_json(views: Mapping[str, PlanView]) -> dict[str, Any]:
    """The first model's plan. With several, `models` has each one's, by its name."""
    each = {name: _plan_json(view) for name, view in views.items()}
    return next(iter(each.values())) | ({"models": each} if len(each) > 1 else {})


def _plan_json(view: PlanView) -> dict[str, Any]:
    plan, model = view.plan, view.model
    return {
        "format_version": 1,
        "workers": [
            _holdings_json(worker)
            | {
                "overhead_bytes": worker.overhead,
                "peak_bytes": worker.peak_bytes,
                "spill": worker.spill and {"nodes": worker.spill.nodes, "bytes": worker.spill.size},
                "gpu": worker.gpu,
                "teams": [_holdings_json(team) | {"share": team.share} for team in worker.teams],
            }
            for worker in plan.workers
        ],
        "controller_cpus": plan.controller_cpus,
        "controller_bytes": plan.controller_bytes,
        "instruction_set": view.instruction_set,
        "estimate": model
        and _speed_json(plan.estimate)
        | {
            "stream_tokens": model.footprint.typical_context,
            "context_tokens": model.context,
            "contexts": model.contexts,
        },
        "alternatives": [
            {
                "workers": one.workers,
                "teams": one.teams,
                **_speed_json(one.estimate),
                "why": one.why,
            }
            for one in plan.alternatives
        ],
        "nodes": [
            {"id": node.id, "kind": node.kind, "free_bytes": node.free}
            for node in view.topology.nodes.values()
        ],
        "gpus": list(map(asdict, view.gpus)),
        "reasons": plan.reasons,
        "warnings": plan.warnings,
    }


def _holdings_json(holder: Placement | Team) -> dict[str, Any]:
    return {
        "cpus": holder.cpus,
        "threads": holder.threads,
        "memory_nodes": holder.memory_nodes,
        "weights": [{"nodes": e.nodes, "bytes": e.size} for e in holder.weights],
        "kv_cache": [{"nodes": e.nodes, "bytes": e.size} for e in holder.cache],
    }


def _speed_json(speed: Estimate | None) -> dict[str, Any]:
    return {
        "stream_tokens_per_second": speed and speed.stream,
        "loaded_tokens_per_second": speed and speed.loaded,
        "total_tokens_per_second": speed and speed.total,
        "streams": speed and speed.streams,
    }


def describe_placement(holder: Placement | Team) -> str:
    teams = len(holder.teams) if isinstance(holder, Placement) else 1
    return (
        f"CPUs {format_list(holder.cpus)}, {counted(holder.threads, 'thread')}"
        + (f" in {teams} teams" if teams > 1 else "")
        + f", memory on node {','.join(map(str, holder.memory_nodes))}"
    )


def draw(views: Mapping[str, PlanView], limits: Limits) -> None:
    first, console = next(iter(views.values())), Console(markup=False, highlight=False, emoji=False)
    console.print(_machine(first.topology, limits, first.gpus))
    for name, view in views.items():
        if len(views) > 1:
            console.print(f"\n{name}", style="bold")
        _draw_one(view, console)


def _draw_one(view: PlanView, console: Console) -> None:
    plan = view.plan
    console.print("", _workers(plan), "", sep="\n")
    if view.instruction_set:
        console.print(f"Instruction set: {view.instruction_set}")
    if model := view.model:
        room = counted(model.contexts, "full context")
        console.print(f"Context: {model.context} tokens, with KV cache for {room}")
    if model and plan.estimate:
        tokens = model.footprint.typical_context
        console.print(
            f"\nEstimated tokens/s, for streams of {tokens} tokens. These are not measurements.",
            _layouts(plan, plan.estimate),
            sep="\n",
        )
    console.print("\nWhy")
    for reason in plan.reasons:
        console.print(f"  - {reason}", soft_wrap=True)
    for warning in plan.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def _layouts(plan: Plan, speed: Estimate) -> Table:
    table = Table(box=None)
    for heading in (
        "workers",
        "teams\nin each",
        "one\nstream",
        "each, at\none a core",
        "all, at\nmost",
    ):
        table.add_column(heading, justify="right")
    table.add_column()
    teams = max(len(worker.teams) for worker in plan.workers)
    chosen = Alternative(len(plan.workers), teams, speed, "chosen")
    for layout in sorted([chosen, *plan.alternatives], key=lambda one: -one.workers):
        one = layout.estimate
        speeds = map(_rate, (one.stream, one.loaded, one.total)) if one else "---"
        cells = str(layout.workers), str(layout.teams or "-"), *speeds, layout.why
        table.add_row(*cells, style="bold" if layout is chosen else None)
    return table


def _rate(tokens: float) -> str:
    return f"{tokens:.{0 if tokens >= 10 else 1 if tokens >= 0.1 else 3}f}"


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
        for number, team in enumerate(worker.teams):
            twig = branch
            if len(worker.teams) > 1:
                twig = branch.add(f"team {number}, {team.share:.0%}: {describe_placement(team)}")
            for name, extents in (("weights", team.weights), ("KV cache", team.cache)):
                if extents:
                    twig.add(f"{name}: {', '.join(map(_extent, extents))}")
        if worker.overhead:
            peak = format_size(worker.peak_bytes)
            branch.add(f"to run: up to {format_size(worker.overhead)}, so {peak} at its peak")
    memory = f", up to {format_size(plan.controller_bytes)}" * bool(plan.controller_bytes)
    tree.add(f"controller: CPUs {format_list(plan.controller_cpus)}{memory}")
    return tree


def _extent(extent: Extent) -> str:
    return f"{format_size(extent.size)} on node {format_list(extent.nodes)}"
