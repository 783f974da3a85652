"""Chooses the measurements for a machine, and runs them within a time limit."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from paddock.affinity import Placement, Wishes
from paddock.affinity.machine.nodes import Node
from paddock.affinity.notation import counted, format_size
from paddock.affinity.planning.splitting import Group
from paddock.affinity.speed import Rates
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.doctor import measurements
from paddock.doctor.host_settings import find_costly_settings
from paddock.doctor.isolation import isolated
from paddock.doctor.machine import Machine
from paddock.doctor.random_models import LLAMA_3_8B, QWEN3_30B_A3B
from paddock.doctor.report import Bandwidth, Barrier, Failure, Finding, Kernels, Report, Scaling
from paddock.doctor.scaling import ScaledModel
from paddock.host.measured import MachineIdentity, Measured
from paddock.worker import _kernels

_Result = TypeVar("_Result")

# Filling more would take a few cores too long.
_MOST_BYTES, _MOST_BYTES_A_THREAD = 3 << 30, 256 << 20
_BUSY_SHARE, _ESTIMATE_ERROR = 0.1, 0.25


@dataclass(frozen=True)
class Workload:
    models: Mapping[str, Mapping[str, Any]]
    product_shapes: Mapping[str, Any]  # a model that times an instruction set
    # A pass reads so many bytes, and so many times the L3 caches, so that they come from memory.
    least_bytes: int
    times_l3: int
    seconds: float  # for which one figure is timed


REAL_SHAPES = Workload(
    models={"Llama-3-8B": LLAMA_3_8B, "Qwen3-30B-A3B": QWEN3_30B_A3B},
    product_shapes=LLAMA_3_8B
    | {"num_hidden_layers": 2, "vocab_size": 256, "hidden_size": 2048, "intermediate_size": 2048}
    | {"num_attention_heads": 8, "num_key_value_heads": 4},
    least_bytes=1 << 30,
    times_l3=8,
    seconds=1.0,
)


class Examination:
    """What plans need comes first, so that a time limit cuts off what matters least."""

    def __init__(
        self,
        machine: Machine,
        workload: Workload,
        config: EngineConfig,
        time_limit: float,
        announce: Callable[[str], None],
    ) -> None:
        """Of `config`, it takes the weights' format and the instruction set."""
        offered = _kernels.instruction_sets()
        if config.instruction_set not in ("auto", *offered):
            raise PaddockError(
                f"this CPU cannot run the instruction set '{config.instruction_set}'; "
                f"it offers {', '.join(offered)}"
            )
        self._machine, self._workload, self._config = machine, workload, config
        self._time_limit, self._announce = time_limit, announce
        self._deadline = time.monotonic() + time_limit
        self._report = Report(machine.describe(), config.weights)

    def run(self) -> Report:
        self._check_host()
        self._check_kernels()
        if self._report.instruction_set:
            self._measure_bandwidths()
            self._measure_barriers()
            self._sum_up()
            self._measure_scaling()
            self._measure_remote_bandwidths()
        return self._report

    def _try(self, name: str, measure: Callable[[], _Result]) -> _Result | None:
        try:
            if (left := self._deadline - time.monotonic()) <= 0:
                raise PaddockError("no time was left; raise --time-limit")
            self._announce(name)
            # One that hangs must leave time for the others.
            return isolated(measure, min(left, self._time_limit / 3))
        except PaddockError as error:
            self._report.failures.append(Failure(name, str(error)))
            return None

    def _check_host(self) -> None:
        machine, report = self._machine, self._report
        ask = partial(measurements.is_policy_denied, machine.nodes[0].id)
        is_denied = bool(self._try("the memory-policy calls", ask))
        report.findings = find_costly_settings(
            machine.root, machine.topology, machine.limits, is_denied
        )
        if (busy := machine.busy_share(self._workload.seconds)) > _BUSY_SHARE:
            problem = f"other work takes {busy:.0%} of these CPUs, which lowers every figure"
            report.findings.append(Finding("busy", problem, "stop it, and run the doctor again"))
        if len(machine.paid_for(machine.cores)) < len(machine.topology.cores):
            report.notes.append(
                "only some of the machine's cores were ours, so a node may have more bandwidth "
                "than this report says"
            )

    def _check_kernels(self) -> None:
        report, workload = self._report, self._workload
        core = self._machine.on(self._machine.reaches()["machine"][:1])
        timing = partial(
            measurements.time_products,
            core,
            shapes=workload.product_shapes,
            seconds=workload.seconds / 3,
        )
        for name in _kernels.instruction_sets():  # best first
            what = f"the {name} kernels"
            defect = self._try(
                f"the check of {what}", partial(_kernels.check_instruction_set, name)
            )
            if defect:
                report.failures.append(Failure(f"the check of {what}", defect))
            rates = self._try(f"the speed of {what}", partial(timing, name)) if defect == "" else {}
            defect = report.failures[-1].cause if defect is None else defect
            report.kernels.append(Kernels(name, defect, rates or {}))
            if (
                rates
                and not report.instruction_set
                and self._config.instruction_set in ("auto", name)
            ):
                report.instruction_set = name

    def _bytes_for(self, worker: Placement, nodes: tuple[int, ...]) -> tuple[int, int]:
        """What a pass should read, and the most memory to take for that."""
        workload = self._workload
        wanted = max(workload.least_bytes, workload.times_l3 * self._machine.l3_bytes(worker.cpus))
        most = _MOST_BYTES + _MOST_BYTES_A_THREAD * worker.threads
        return wanted, min(most, self._machine.free_bytes(nodes) // 2)

    def _is_cached(self, size: int, worker: Placement) -> bool:
        """A third of what is wanted still does."""
        return 3 * size < self._workload.times_l3 * self._machine.l3_bytes(worker.cpus)

    def _read(self, name: str, node: Node, cores: Group) -> Bandwidth | None:
        planned = self._machine.on(cores)
        worker = Placement.of_threads(planned.thread_cpus)  # whose memory has no other home
        size = min(self._bytes_for(worker, (node.id,)))
        if self._is_cached(size, worker):
            cause = f"the {format_size(size)} that is free for it would be read from the L3 cache"
            self._report.failures.append(Failure(name, cause))
            return None
        isa, seconds = self._report.instruction_set, self._workload.seconds / 2
        speed = self._try(
            name, partial(measurements.read_node, worker, isa, node.id, size, seconds)
        )
        if speed is None:
            return None
        home = cores[0].node
        is_remote = home is not None and home not in node.owners
        return Bandwidth(node.id, node.kind, home, is_remote, worker.threads, size, speed)

    def _measure_bandwidths(self) -> None:
        machine, report = self._machine, self._report
        for node in machine.nodes:
            cores = machine.readers(node)
            if cores and (found := self._read(f"the bandwidth of node {node.id}", node, cores)):
                report.bandwidths.append(found)
        # From the fastest node, so that the core is what limits it.
        best = max(report.bandwidths, key=lambda one: one.bytes_per_second, default=None)
        node = machine.topology.nodes[best.node] if best else machine.nodes[0]
        core = (machine.readers(node) or machine.cores)[:1]
        if found := self._read("the bandwidth of one core", node, core):
            report.core_bytes_per_second = found.bytes_per_second

    def _measure_remote_bandwidths(self) -> None:
        """From one node's cores, to one node of each kind at each distance."""
        machine, cores = self._machine, self._machine.reaches()["node"]
        home = cores[0].node
        others = [node for node in machine.nodes if home is not None and home not in node.owners]
        chosen = {(n.kind, machine.topology.distance(home, n.id)): n for n in reversed(others)}
        for node in sorted(chosen.values(), key=lambda node: node.id):
            if found := self._read(f"the bandwidth of node {node.id} from {home}", node, cores):
                self._report.bandwidths.append(found)

    def _measure_barriers(self) -> None:
        report, threads = self._report, 1
        for reach, cores in self._machine.reaches().items():
            if (worker := self._machine.on(cores)).threads > threads:
                threads = worker.threads
                timing = partial(measurements.time_barrier, worker, report.instruction_set)
                if seconds := self._try(f"the barrier of one {reach}", timing):
                    report.barriers.append(Barrier(reach, threads, seconds))

    def _sum_up(self) -> None:
        report, topology = self._report, self._machine.topology
        if report.core_bytes_per_second is None:
            return
        [kernels] = (one for one in report.kernels if one.instruction_set == report.instruction_set)
        # A plan scales all barriers by that of the whole machine.
        everyone = sum(core.speed_class == 0 for core in topology.cores)
        widest = [one.seconds for one in report.barriers if one.threads == everyone]
        figures = {
            "machine": MachineIdentity.of(topology),
            "instruction_set": report.instruction_set,
            "node_bytes_per_second": {one.node: one.bytes_per_second for one in report.bandwidths},
            "core_bytes_per_second": report.core_bytes_per_second,
            "core_products_per_second": kernels.core_products_per_second,
            "barrier_seconds": widest[0] if widest else None,
        }
        try:
            report.measured = Measured.parse(figures, "a figure is not credible")
        except PaddockError as error:
            report.failures.append(Failure("the figures for plans", str(error)))

    def _measure_scaling(self) -> None:
        machine, report = self._machine, self._report
        config = replace(self._config, instruction_set=report.instruction_set)
        models = [ScaledModel(*named, config, machine) for named in self._workload.models.items()]
        rates = report.measured.rates if report.measured else Rates()
        for cores in core_counts(machine):
            worker = machine.place(wishes := Wishes(cores=cores, rates=rates))
            for model in models:
                layers = model.layers_for(*self._bytes_for(worker, worker.memory_nodes))
                name = f"{model.name} on {counted(worker.threads, 'core')}"
                timing = partial(model.measure, wishes, layers, self._workload.seconds)
                if point := self._try(name, timing):
                    report.scaling.append(point)
                    self._judge(name, point, worker)

    def _judge(self, name: str, point: Scaling, worker: Placement) -> None:
        if self._is_cached(point.step_bytes, worker):
            self._report.notes.append(
                f"{name} may seem too fast: the layers that fit are partly read from the L3 cache"
            )
        elif (estimate := point.stream.estimated) is not None:
            ratio = point.stream.measured / estimate
            if abs(1 / ratio - 1) > _ESTIMATE_ERROR:
                self._report.notes.append(f"{name} gives one stream {ratio:.0%} of its estimate")


def core_counts(machine: Machine) -> list[int | None]:
    """The most telling first. None is all that one worker of `serve` would get."""
    most, reaches = machine.place(Wishes()).threads, machine.reaches()
    counts = [1, len(reaches["node"]), len(reaches["socket"]), 4 if most > 4 else 2, 16, 64]
    chosen = [most]
    for count in counts:  # one that is close to another would tell little
        if count < most and all(max(count, n) >= 1.5 * min(count, n) for n in chosen):
            chosen.append(count)
    return [None, *chosen[1:]]
