"""A machine's rates: measured where they have been, else from its HMAT table, else typical."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from paddock.affinity.machine.cores import Core
from paddock.affinity.machine.nodes import Node
from paddock.affinity.machine.topology import Topology
from paddock.affinity.planning import typical
from paddock.affinity.speed import Rates

# What streaming reads reach of a memory's peak, which is what HMAT and data sheets state.
_OF_PEAK = 0.8
# An unknown socket's peak: two channels of DDR4, or on a large one, so much for each core.
_LEAST_SOCKET, _SOCKET_PER_CORE = 50e9, 4e9
# CXL and persistent memory against DDR, and an efficiency core against a fast one.
_SLOW_MEMORY, _SLOW_CORE = 0.25, 0.5


class Link(NamedTuple):
    """Between the farthest two of some cores."""

    barrier_seconds: float
    bandwidth: float  # at which a team reads what other teams have just written


_IN_CACHE, _IN_SOCKET, _ACROSS_SOCKETS = Link(2e-6, 400e9), Link(5e-6, 100e9), Link(10e-6, 40e9)


class Hardware:
    def __init__(self, topology: Topology, measured: Rates, instruction_set: str) -> None:
        self._topology, self._measured = topology, measured
        self._cpu = cpu = typical.typical_cpu(topology.processor)
        if instruction_set not in typical.INSTRUCTION_SETS:  # "auto", or one that workers refuse
            instruction_set = typical.best_instruction_set(topology.processor)
        self.core_products = typical.products_per_second(cpu, instruction_set)
        if measured.instruction_set == instruction_set:
            self.core_products |= measured.core_products
        self.core_bandwidth = measured.core_bandwidth or cpu.core * 1e9
        self._sockets = len({core.package for core in topology.cores})
        self._kinds = Counter(node.kind for node in topology.nodes.values())
        self.node_bandwidth = {node.id: self._bandwidth(node) for node in topology.nodes.values()}
        homes = {core.node for core in topology.cores}
        self._nearest = {n: min(topology.distance(h, n) for h in homes) for n in topology.nodes}
        self._core_of = {cpu: core for core in topology.cores for cpu in core.cpus}
        self._widest = _link(topology.cores)

    def cores(self, cpus: Iterable[int]) -> list[Core]:
        return list(dict.fromkeys(self._core_of[cpu] for cpu in cpus))

    def speed(self, core: Core) -> float:
        """Against one of the fastest."""
        return _SLOW_CORE if core.speed_class else 1

    def reach(self, home: int | None, node: int) -> float:
        """The share of their bandwidth that cores keep when they read this node from theirs."""
        if home is None:
            return 1
        return max(1, self._nearest[node]) / max(1, self._topology.distance(home, node))

    def link(self, cores: Collection[Core]) -> Link:
        link = _link(cores)
        scale = (self._measured.barrier_seconds or 0) / self._widest.barrier_seconds or 1
        return link._replace(barrier_seconds=link.barrier_seconds * scale)

    def source(self, nodes: Iterable[int]) -> str:
        """Where these nodes' bandwidths come from."""
        sources = {self._source(self._topology.nodes[node]): None for node in nodes}
        return " and ".join(sources)

    def _source(self, node: Node) -> str:
        if node.id in self._measured.node_bandwidth:
            return "the doctor's report"
        return "the HMAT table" if node.bandwidth else f"typical figures for {self._cpu.name}"

    def _bandwidth(self, node: Node) -> float:
        if node.id in self._measured.node_bandwidth:
            return self._measured.node_bandwidth[node.id]
        if node.bandwidth:
            return node.bandwidth * 1e6 * _OF_PEAK
        guess = max(_LEAST_SOCKET, _SOCKET_PER_CORE * len(self._topology.cores) / self._sockets)
        socket = self._cpu.socket * 1e9 or guess
        if node.kind == "hbm":
            socket = self._cpu.hbm * 1e9 or 3 * socket
        elif node.kind != "ddr":
            socket *= _SLOW_MEMORY
        return socket * _OF_PEAK * self._sockets / self._kinds[node.kind]


def _link(cores: Collection[Core]) -> Link:
    if len({core.package for core in cores}) > 1:
        return _ACROSS_SOCKETS
    return _IN_SOCKET if len({(core.node, core.l3) for core in cores}) > 1 else _IN_CACHE
