"""A machine's cores, from sysfs."""

import re
from dataclasses import dataclass
from pathlib import Path

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine import sysfs
from paddock.affinity.machine.limits import read_mask
from paddock.affinity.machine.nodes import Node

_SIBLING_FILES = ("core_cpus_list", "thread_siblings_list", "core_cpus", "thread_siblings")
# The first that every CPU has is believed. Base frequency comes late, because Speed Select gives
# identical Xeon cores different ones.
_SPEED_FILES = (
    "cpu_capacity",
    "cpufreq/cpuinfo_max_freq",
    "acpi_cppc/nominal_perf",
    "cpufreq/base_frequency",
)
# Favoured cores of one design turbo a few percent above the rest.
_SAME_SPEED = 0.85


@dataclass(frozen=True)
class Core:
    """A set of sibling CPUs. Core ids are not used, since they repeat."""

    cpus: tuple[int, ...]
    node: int | None
    package: int = 0
    l3: int = 0  # the lowest CPU that shares its last-level cache
    speed_class: int = 0  # 0 is the fastest


def read_cores(root: Path, nodes: dict[int, Node]) -> tuple[tuple[Core, ...], tuple[str, ...]]:
    """Returns the online cores, and warnings."""
    folder = root / "sys/devices/system/cpu"
    online = _online_cpus(root, folder)
    speed_classes = _speed_classes(root, folder, online)
    # Faulty firmware lists a CPU in several nodes. The lowest one gets it.
    node_of = {cpu: node.id for node in reversed(nodes.values()) for cpu in node.cpus}
    cores, unplaced, guessed = [], set(online), 0
    for cpu in sorted(online):
        if cpu not in unplaced:
            continue
        topology = folder / f"cpu{cpu}/topology"
        siblings = sysfs.read_ids(*(topology / name for name in _SIBLING_FILES))
        guessed += siblings is None
        cpus = tuple(sorted(unplaced & (siblings or set()) | {cpu}))
        unplaced.difference_update(cpus)
        package = sysfs.read_int(topology / "physical_package_id") or 0
        node = node_of.get(cpu, None if node_of else min(nodes))
        cores.append(Core(cpus, node, package, _l3(folder / f"cpu{cpu}"), speed_classes[cpu]))
    warning = f"cannot read the CPU topology in {folder}, so each CPU counts as a core"
    return tuple(cores), (warning,) if guessed else ()


def l3_of(cpu: int) -> int:
    """On this machine: the lowest CPU that shares this one's L3 cache, or 0 if Linux cannot say."""
    return _l3(Path(f"/sys/devices/system/cpu/cpu{cpu}"))


def _online_cpus(root: Path, folder: Path) -> frozenset[int]:
    listed = sysfs.numbered(folder, "cpu")
    cpuinfo = sysfs.read(root / "proc/cpuinfo") if not listed else None
    online = (
        sysfs.read_ids(folder / "online")
        or frozenset(cpu for cpu, path in listed.items() if sysfs.read(path / "online") != "0")
        or read_mask(root)
        or frozenset(map(int, re.findall(r"^processor\s*: (\d+)", cpuinfo or "", re.MULTILINE)))
    )
    if not online:
        raise PlacementError(f"found no CPUs in {folder}")
    return online


def _l3(cpu_folder: Path) -> int:
    for cache in reversed(sysfs.numbered(cpu_folder / "cache", "index").values()):
        if sysfs.read_int(cache / "level") == 3:
            return min(sysfs.read_ids(cache / "shared_cpu_list", cache / "shared_cpu_map") or [0])
    return 0


def _speed_classes(root: Path, folder: Path, cpus: frozenset[int]) -> dict[int, int]:
    if efficient := sysfs.read_ids(root / "sys/devices/cpu_atom/cpus"):
        return {cpu: int(cpu in efficient) for cpu in cpus}
    for name in _SPEED_FILES:
        speeds = _read_for_all(folder, name, cpus)
        # x86 kernels report one capacity for all cores, hybrid or not.
        if speeds is None or (name == "cpu_capacity" and len(set(speeds.values())) == 1):
            continue
        leaders: list[int] = []
        class_of = {}
        for speed in sorted(set(speeds.values()), reverse=True):
            if not leaders or speed < _SAME_SPEED * leaders[-1]:
                leaders.append(speed)
            class_of[speed] = len(leaders) - 1
        return {cpu: class_of[speed] for cpu, speed in speeds.items()}
    return dict.fromkeys(cpus, 0)


def _read_for_all(folder: Path, name: str, cpus: frozenset[int]) -> dict[int, int] | None:
    values = {}
    for cpu in cpus:
        if not (value := sysfs.read_int(folder / f"cpu{cpu}" / name)):
            return None
        values[cpu] = value
    return values
