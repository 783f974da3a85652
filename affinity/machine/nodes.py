"""A machine's NUMA nodes, and what kind of memory each has."""

import os
import re
import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from paddock.affinity.machine import free_memory, sysfs
from paddock.affinity.machine.processor import Processor

Kind = Literal["ddr", "hbm", "cxl", "persistent", "gpu", "slow", "unknown", "none"]

LOCAL, FAR = 10, 255
# Stands in where a machine does not say how much memory it has.
UNKNOWN_SIZE = 1 << 50
# Where there is no HMAT table: how far HBM is from its cores, by Intel's model number.
_HBM_DISTANCE = {87: 31, 133: 31, 143: 13}
_PERSISTENT_DISTANCE = 17


@dataclass(frozen=True)
class Node:
    id: int
    cpus: frozenset[int]
    total: int
    free: int
    distances: dict[int, int] = field(default_factory=dict)
    kind: Kind = "ddr"
    owners: frozenset[int] = frozenset()  # the nodes whose CPUs it is closest to
    bandwidth: int = 0  # MB/s from its owners, by the HMAT table; 0 is unknown


def read_nodes(root: Path, processor: Processor) -> dict[int, Node]:
    folder = root / "sys/devices/system/node"
    paths = sysfs.numbered(folder, "node")
    host_total, host_free = _memory(root / "proc/meminfo") or (UNKNOWN_SIZE, UNKNOWN_SIZE)
    if not paths:  # a kernel without NUMA
        return _corrected({0: Node(0, frozenset(), host_total, host_free, {0: LOCAL})}, root)

    possible = sorted(sysfs.read_ids(folder / "possible") or [])
    nodes = {}
    for node_id, path in paths.items():
        cpus = sysfs.read_ids(path / "cpulist", path / "cpumap") or frozenset()
        guess = (host_total // len(paths), host_free // len(paths)) if cpus else (0, 0)
        total, free = _memory(path / "meminfo") or guess
        owners, bandwidth = _access(path)
        distances = {node_id: LOCAL} | _distances(path, list(paths), possible)
        nodes[node_id] = Node(node_id, cpus, total, free, distances, "unknown", owners, bandwidth)
    nodes = {node.id: replace(node, owners=_owners(node, nodes)) for node in nodes.values()}
    hbm = _HBM_DISTANCE.get(processor.model) if processor.vendor == "GenuineIntel" else None
    return _corrected(_with_kinds(nodes, _device_kinds(root), hbm), root)


def _memory(path: Path) -> tuple[int, int] | None:
    """Total and free."""
    counters = sysfs.read_counters(path)
    if "MemTotal" not in counters:
        return None
    return counters["MemTotal"], free_memory.of_meminfo(counters)


def _corrected(nodes: dict[int, Node], root: Path) -> dict[int, Node]:
    """For what meminfo leaves out. ZFS does not say where its cache is, so it goes by use."""
    reserved, cache = free_memory.reserved_by_node(root), free_memory.in_zfs_cache(root)
    used = {node.id: node.total - node.free for node in nodes.values() if node.kind == "ddr"}
    in_all = max(1, cache, sum(used.values()))

    def free(node: Node) -> int:
        return max(0, node.free + cache * used.get(node.id, 0) // in_all - reserved[node.id])

    return {node.id: replace(node, free=free(node)) for node in nodes.values()}


def _distances(path: Path, online: list[int], possible: list[int]) -> dict[int, int]:
    """The file lists distances by position, and node ids can be sparse."""
    values = [int(word) for word in re.findall(r"\d+", sysfs.read(path / "distance") or "")]
    ids = next((ids for ids in (online, possible) if len(ids) == len(values)), range(len(values)))
    return dict(zip(ids, values, strict=True))


def _access(path: Path) -> tuple[frozenset[int], int]:
    # access1 is from CPUs; access0 is from any initiator, and is all that older kernels have.
    for name in ("access1", "access0"):
        initiators = path / name / "initiators"
        if owners := frozenset(sysfs.numbered(initiators, "node")):
            return owners, sysfs.read_int(initiators / "read_bandwidth") or 0
        if bandwidth := sysfs.read_int(initiators / "read_bandwidth"):
            return frozenset(), bandwidth
    return frozenset(), 0


def _owners(node: Node, nodes: dict[int, Node]) -> frozenset[int]:
    if node.cpus:
        return frozenset([node.id])
    reach = {other.id: other.distances.get(node.id, FAR) for other in nodes.values() if other.cpus}
    nearest = min(reach.values(), default=FAR)
    return node.owners.intersection(reach) or frozenset(n for n in reach if reach[n] == nearest)


def _device_kinds(root: Path) -> dict[int, Kind]:
    kinds: dict[int, Kind] = {}
    for device in sysfs.entries(root / "sys/bus/dax/devices"):
        node = sysfs.read_int(device / "target_node")
        place = os.path.relpath(os.path.realpath(device), os.path.realpath(root))
        if node is not None and re.search(r"ACPI0017|cxl|dax_region", place):
            kinds[node] = "cxl"
        elif node is not None and "ndbus" in place:
            kinds[node] = "persistent"
    for gpu in sysfs.entries(root / "proc/driver/nvidia/gpus"):
        if (node := sysfs.read_counters(gpu / "numa_status").get("Node")) is not None:
            kinds[node] = "gpu"
    return kinds


def _with_kinds(
    nodes: dict[int, Node], devices: dict[int, Kind], hbm_distance: int | None
) -> dict[int, Node]:
    ordinary = [node.bandwidth for node in nodes.values() if node.cpus and node.bandwidth]
    dram_bandwidth = statistics.median_low(ordinary) if ordinary else 0
    candidates = [node.id for node in nodes.values() if node.total and node.id not in devices]
    # Where CPUs and DRAM are in separate nodes, a CPU node's nearest memory is its DRAM.
    homes = {
        min(candidates, key=lambda target: node.distances.get(target, FAR))
        for node in nodes.values()
        if node.cpus and not node.total and candidates
    }

    def kind(node: Node) -> Kind:
        distance = min((nodes[n].distances.get(node.id, FAR) for n in node.owners), default=FAR)
        if not node.total:
            return "none"
        if not node.cpus and node.id in devices:
            return devices[node.id]
        if dram_bandwidth and node.bandwidth > 2 * dram_bandwidth:
            return "hbm"
        if node.cpus or node.id in homes or len(nodes) == 1:
            return "ddr"
        if dram_bandwidth and node.bandwidth:
            return "slow" if node.bandwidth < dram_bandwidth else "unknown"
        if distance == hbm_distance:
            return "hbm"
        return "persistent" if distance == _PERSISTENT_DISTANCE else "unknown"

    return {node.id: replace(node, kind=kind(node)) for node in nodes.values()}
