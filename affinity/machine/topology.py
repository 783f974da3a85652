"""What a machine is: its cores and its memory nodes."""

from dataclasses import dataclass, field
from pathlib import Path

from paddock.affinity.machine.cores import Core, read_cores
from paddock.affinity.machine.nodes import FAR, Node, read_nodes
from paddock.affinity.machine.processor import Processor, read_processor


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]
    nodes: dict[int, Node]
    warnings: tuple[str, ...] = ()
    processor: Processor = field(default_factory=Processor)

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for core in self.cores for cpu in core.cpus)

    def distance(self, source: int | None, target: int | None) -> int:
        node = None if source is None else self.nodes.get(source)
        return FAR if node is None or target is None else node.distances.get(target, FAR)


def read_topology(root: Path = Path("/")) -> Topology:
    """`root` stands in for `/`. Nothing outside it is read."""
    processor = read_processor(root)
    nodes = read_nodes(root, processor)
    cores, warnings = read_cores(root, nodes)
    return Topology(cores, nodes, warnings, processor)
