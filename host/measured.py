"""The part of a report of `paddock doctor` that plans use."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from paddock.affinity import Topology
from paddock.affinity.notation import counted, format_list
from paddock.affinity.speed import Rates
from paddock.contract.errors import PaddockError
from paddock.models.files.schema import Count, Index, Schema

# No machine is outside these bounds, but a figure in GB/s or microseconds is.
_Rate = Annotated[float, Field(gt=1e6, lt=1e15)]
_Seconds = Annotated[float, Field(gt=0, lt=0.5)]


class MachineIdentity(Schema):
    """The same for hosts of one kind, and whatever limits a process has."""

    processor: str
    cpus: Count
    nodes: tuple[Index, ...]

    @classmethod
    def of(cls, topology: Topology) -> Self:
        name, nodes = topology.processor.name, tuple(topology.nodes)
        return cls(processor=name, cpus=len(topology.cpus), nodes=nodes)

    def __str__(self) -> str:
        name = self.processor or "an unnamed processor"
        return f"{name} with {counted(self.cpus, 'CPU')} and node {format_list(self.nodes)}"


class Measured(Schema):
    """A plan takes typical figures for the nodes, formats and barrier that are left out."""

    machine: MachineIdentity
    instruction_set: str
    # Read by all of the node's nearest cores at once.
    node_bytes_per_second: dict[Index, _Rate]
    core_bytes_per_second: _Rate
    # Multiply-adds in a product with many rows.
    core_products_per_second: dict[Literal["f32", "f16", "bf16", "int8", "int4"], _Rate]
    barrier_seconds: _Seconds | None = None  # with all cores

    @property
    def rates(self) -> Rates:
        return Rates(
            node_bandwidth=self.node_bytes_per_second,
            core_bandwidth=self.core_bytes_per_second,
            instruction_set=self.instruction_set,
            core_products={str(form): n for form, n in self.core_products_per_second.items()},
            barrier_seconds=self.barrier_seconds,
        )


class DoctorReport(Schema):
    """Its other keys are for people."""

    format_version: Literal[1]
    measured: Measured


def read_rates(path: Path, topology: Topology) -> Rates:
    """For the machine with this topology."""
    measured, here = DoctorReport.read(path).measured, MachineIdentity.of(topology)
    if measured.machine != here:
        raise PaddockError(
            f"{path} is a report of another machine: {measured.machine}, not {here}; "
            "run `paddock doctor` on this one"
        )
    if unknown := measured.node_bytes_per_second.keys() - topology.nodes.keys():
        raise PaddockError(f"{path} has a bandwidth for node {min(unknown)}, which does not exist")
    return measured.rates
