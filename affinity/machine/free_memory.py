"""How much memory a new process can get: what is unused, and the caches that give way to it.

Shared memory and locked pages are on none of the kernel's lists of file pages, and a pool of huge
pages is not among the unused, so none of them counts.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from paddock.affinity.machine import sysfs

ARC_FILE = "proc/spl/kstat/zfs/arcstats"
# The same machine's totals differ by less than this, between /proc and /sys.
_SAME_TOTAL = 0.98


def of_meminfo(counters: Mapping[str, int]) -> int:
    """For a node's file, or the whole machine's."""
    total = counters["MemTotal"]
    if "Inactive(file)" not in counters:  # a sandbox that tells little
        return min(total, counters.get("MemAvailable", counters.get("MemFree", total)))
    files = counters.get("Active(file)", 0) + counters["Inactive(file)"]
    clean = max(0, files - counters.get("Dirty", 0) - counters.get("Writeback", 0))
    slab = counters.get("KReclaimable", counters.get("SReclaimable", 0))
    return min(total, counters.get("MemFree", total) + clean + slab)


def of_cgroup(stat: Mapping[str, int]) -> int:
    """The part of a group's usage that gives way. In v1, `total_` includes the groups below."""

    def count(*names: str) -> int:
        return sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in names)

    unwritten = count("file_dirty", "file_writeback", "dirty", "writeback")
    return max(0, count("active_file", "inactive_file") - unwritten) + count("slab_reclaimable")


def of_container(root: Path) -> tuple[int, int] | None:
    """Total and free. Under LXC, a limit may show only in /proc/meminfo, and in no cgroup."""
    counters = sysfs.read_counters(root / "proc/meminfo")
    if "MemTotal" not in counters:
        return None
    nodes = sysfs.numbered(root / "sys/devices/system/node", "node").values()
    on_nodes = sum(sysfs.read_counters(node / "meminfo").get("MemTotal", 0) for node in nodes)
    is_replaced = " /proc/meminfo " in (sysfs.read(root / "proc/self/mountinfo") or "")
    if not is_replaced and counters["MemTotal"] >= _SAME_TOTAL * on_nodes:
        return None
    # Some versions of LXCFS count shared memory as available, and some leave the host's slab in.
    total = counters["MemTotal"]
    return total, min(of_meminfo(counters), counters.get("MemAvailable", total))


def in_zfs_cache(root: Path) -> int:
    """What the ARC would give up. Linux counts it as in use, and in no cgroup."""
    rows = re.findall(r"^(\w+) +\d+ +(\d+)$", sysfs.read(root / ARC_FILE) or "", re.MULTILINE)
    stats = {name: int(value) for name, value in rows}
    above_least = max(0, stats.get("size", 0) - stats.get("c_min", 0))
    clean = [size for name, size in stats.items() if re.match("m[rf]u_evictable_", name)]
    return min(above_least, sum(clean)) if clean else above_least


def reserved_by_node(root: Path) -> Counter[int]:
    """Unused pages that the kernel keeps: each zone's high watermark, and its protection."""
    text, reserved = sysfs.read(root / "proc/zoneinfo") or "", Counter[int]()
    page = _page_size(root, text)
    for node, zone in re.findall(r"^Node (\d+), zone(.*?)(?=^Node |\Z)", text, re.M | re.S):
        pages = {name: int(n) for name, n in re.findall(r"^ +(high|managed) +(\d+)$", zone, re.M)}
        listed = re.search(r"protection: \((.*)\)", zone)
        protection = max(map(int, re.findall(r"\d+", listed[1] if listed else "")), default=0)
        kept = pages.get("high", 0) + protection
        reserved[int(node)] += page * min(kept, pages.get("managed", kept))
    return reserved


def _page_size(root: Path, zoneinfo: str) -> int:
    """A capture may be of a machine with other pages than ours."""
    if root == Path("/"):
        return os.sysconf("SC_PAGESIZE")
    total = sysfs.read_counters(root / "proc/meminfo").get("MemTotal", 0)
    pages = sum(map(int, re.findall(r"^ +managed +(\d+)$", zoneinfo, re.M)))
    return min((4 << 10, 16 << 10, 64 << 10), key=lambda size: abs(size * pages - total))
