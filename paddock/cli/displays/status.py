"""A server's status, as tables."""

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from paddock.affinity.notation import format_list, format_size
from paddock.proto import inference_pb2 as api


def snapshot(state: api.StatusResponse) -> RenderableType:
    headings = "worker", "pid", "state", "CPUs", "threads", "nodes", "running", "waiting", "KV used"
    table = Table(*headings, box=None, pad_edge=False)
    kernels = Table("worker", "really on CPUs", "resident memory", box=None, pad_edge=False)
    for worker in state.workers:
        cells = (
            _name(worker),
            worker.pid or "-",
            _state(worker),
            format_list(worker.cpus),
            worker.threads,
            ",".join(map(str, worker.memory_nodes)),
            worker.running,
            worker.waiting,
            _share(worker.kv_cache.used_blocks, worker.kv_cache.total_blocks),
        )
        table.add_row(*map(str, cells))
        for number, team in enumerate(worker.teams if len(worker.teams) > 1 else ()):
            nodes = ",".join(map(str, team.memory_nodes))
            place = format_list(team.cpus), str(team.threads), nodes
            table.add_row("", "", f"team {number}, {team.share:.0%}", *place, style="dim")
        shares = [f"{format_size(one.bytes)} on node {one.node}" for one in worker.resident_memory]
        strays = bool(set(worker.actual_cpus).difference(worker.cpus))
        cpus = format_list(worker.actual_cpus) + (" (outside the plan)" if strays else "")
        kernels.add_row(str(worker.id), cpus, ", ".join(shares), style="red" if strays else None)
    about = _models(state) if len(state.models) > 1 else Text(f"digest {state.model_digest}")
    parts: list[RenderableType] = [_headline(state), about, table, "", kernels]
    if state.cpu_throttled_seconds:
        parts.append(f"\nThe CPU quota has withheld {state.cpu_throttled_seconds:.1f} s so far.")
    return Group(*parts)


def live_view(
    state: api.StatusResponse, earlier: api.StatusResponse | None, seconds: float
) -> RenderableType:
    """Speeds are since the earlier reading, and prefix hits since the start."""
    headings = "worker", "state", "running", "waiting", "KV used", "cached", "hits", "in/s", "out/s"
    table = Table(*headings, box=None, pad_edge=False)
    before = {worker.id: worker for worker in earlier.workers} if earlier else {}
    for worker in state.workers:
        cache, speeds = worker.kv_cache, ["-", "-"]
        if old := before.get(worker.id):
            gains = (
                worker.prompt_tokens - old.prompt_tokens,
                worker.generated_tokens - old.generated_tokens,
            )
            speeds = [f"{max(0, gain) / seconds:.1f}" for gain in gains]
        table.add_row(
            *map(str, (_name(worker), _state(worker), worker.running, worker.waiting)),
            _share(cache.used_blocks, cache.total_blocks),
            _share(cache.cached_blocks, cache.total_blocks),
            _share(worker.cached_tokens, worker.prompt_tokens),
            *speeds,
        )
    return Group(_headline(state), table)


def _models(state: api.StatusResponse) -> Table:
    headings = "state", "weights", "context", "queued", "workers", "digest"
    # A name is never cut, since it is what requests and `unload` need.
    table = Table(Column("model", overflow="fold"), *headings, box=None, pad_edge=False)
    for model in state.models:
        workers = format_list(one.id for one in state.workers if one.model == model.name)
        cells = model.name, model.state, model.weights, model.max_model_len, model.queued
        table.add_row(*map(str, cells), workers, model.digest[:12])
        for name in model.adapters:
            table.add_row(f"  {name}", "adapter")
    return table


def _headline(state: api.StatusResponse) -> Text:
    isa = "/".join(sorted({worker.instruction_set for worker in state.workers} - {""}))
    condition = "shutting down" if state.draining else "ready" if state.ready else "not ready"
    queue = f", {state.queued} queued" if state.queued else ""
    kernels = isa or state.backend
    if len(state.models) != 1:
        return Text(f"{len({one.name for one in state.models})} models: {condition}{queue}")
    return Text(f"{state.model}: {condition}, {state.weights} weights, {kernels} kernels{queue}")


def _name(worker: api.WorkerStatus) -> str:
    return f"{worker.id} on {worker.host}" if worker.host else str(worker.id)


def _state(worker: api.WorkerStatus) -> str:
    return worker.state + (f" ({worker.restarts} restarts)" if worker.restarts else "")


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%}" if whole else "-"
