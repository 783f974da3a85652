"""Where a process really is, by the kernel's account."""

import contextlib
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from paddock.affinity.machine import sysfs


@dataclass(frozen=True)
class Whereabouts:
    cpus: frozenset[int]  # that any of its threads may run on
    bytes_by_node: dict[int, int]


def observe(pid: int) -> Whereabouts:
    """Empty for a process that has gone. The kernel walks its pages, which can take a while."""
    cpus: set[int] = set()
    for thread in sysfs.numbered(Path(f"/proc/{pid}/task"), ""):
        with contextlib.suppress(OSError):
            cpus |= os.sched_getaffinity(thread)
    resident = Counter[int]()
    for line in (sysfs.read(Path(f"/proc/{pid}/numa_maps")) or "").splitlines():
        if page := re.search(r"kernelpagesize_kB=(\d+)$", line):
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                resident[int(node)] += int(pages) * int(page[1]) * 1024
    return Whereabouts(frozenset(cpus), dict(sorted(resident.items())))
