"""Saves the files that placement reads, so that a host's plan can be made again elsewhere."""

import io
import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from paddock.affinity.machine import sysfs
from paddock.affinity.machine.cgroups import Cgroups
from paddock.affinity.machine.free_memory import ARC_FILE

_VERSION_FILE, _VERSION = "paddock-capture-version", "1"
_CPU, _NODE = "sys/devices/system/cpu", "sys/devices/system/node"
_PATTERNS = [
    *(f"proc/{name}" for name in ("cpuinfo", "meminfo", "self/cgroup", "self/cpuset")),
    *(f"proc/driver/nvidia/gpus/*/{name}" for name in ("information", "numa_status")),
    ARC_FILE,
    "sys/bus/pci/devices/*/numa_node",
    "sys/devices/cpu_atom/cpus",
    *(f"{folder}/{name}" for folder in (_CPU, _NODE) for name in ("online", "possible")),
    *(f"{_CPU}/cpu[0-9]*/{name}" for name in ("online", "cpu_capacity", "acpi_cppc/nominal_perf")),
    *(f"{_CPU}/cpu[0-9]*/cpufreq/{name}" for name in ("cpuinfo_max_freq", "base_frequency")),
    *(f"{_CPU}/cpu[0-9]*/topology/{name}" for name in ("*_siblings*", "core_cpus*", "*_id")),
    *(f"{_CPU}/cpu[0-9]*/cache/index*/{name}" for name in ("level", "shared_cpu_*")),
    *(f"{_NODE}/node*/{name}" for name in ("cpulist", "cpumap", "distance", "meminfo")),
    f"{_NODE}/node*/access*/initiators/*",
]
# These files also tell of paths and addresses, which are nobody's business.
_EXCERPTS = {
    "proc/self/status": r"^(?:Cpus|Mems)_allowed.*",
    "proc/self/mountinfo": r"^.* - (?:cgroup2?|cpuset) .*|^.* /proc/meminfo .*",
    "proc/zoneinfo": r"^Node .*|^ +(?:high|managed|protection:) .*",
    "proc/mounts": r"^\S+ \S+ (?:cgroup2?|cpuset) .*",
    "proc/self/numa_maps": r"(?<=\w) (?:prefer \(many\)|weighted interleave|\w+)\S*",
}
_CGROUP_FILE = re.compile(
    r"(cpuset\.)?(effective_)?(cpus|mems)(\.effective)?|cpu\.(max|cfs_\w+|stat)"
    r"|memory\.(max|high|current|stat|limit_in_bytes|usage_in_bytes)"
)


def capture(root: Path, archive: Path) -> None:
    """Writes a tar file, compressed as its name says; it unpacks to a stand-in for `/`."""
    options = {
        "name": archive,
        "mode": {".gz": "w:gz", ".tgz": "w:gz", ".tar": "w"}.get(archive.suffix, "w:xz"),
    }
    with tarfile.open(**options) as tar:  # type: ignore[call-overload]
        for name, text in dict(_files(root)).items():
            data, entry = f"{text}\n".encode(), tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
        for device, place in _dax_devices(root):
            link = tarfile.TarInfo(f"sys/bus/dax/devices/{device.name}")
            link.type, link.linkname = tarfile.SYMTYPE, f"../../../../{place}"
            tar.addfile(link)


def _files(root: Path) -> Iterator[tuple[str, str]]:
    yield _VERSION_FILE, _VERSION
    paths = [path for pattern in _PATTERNS for path in root.glob(pattern)]
    for folder in Cgroups(root).folders():
        paths += [path for path in sysfs.entries(folder) if _CGROUP_FILE.fullmatch(path.name)]
    for path in paths:
        yield str(path.relative_to(root)), sysfs.read(path) or ""
    for name, pattern in _EXCERPTS.items():
        lines = re.findall(pattern, sysfs.read(root / name) or "", re.MULTILINE)
        if lines:
            yield name, f"0{lines[0]}" if name.endswith("numa_maps") else "\n".join(lines)
    for device, place in _dax_devices(root):
        yield f"{place}/target_node", sysfs.read(device / "target_node") or ""


def _dax_devices(root: Path) -> Iterator[tuple[Path, str]]:
    """A device's place in the tree tells what kind of memory it is."""
    for device in sysfs.entries(root / "sys/bus/dax/devices"):
        if device.is_symlink():
            yield device, os.path.relpath(os.path.realpath(device), os.path.realpath(root))
