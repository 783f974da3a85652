"""What this process was given."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from paddock.affinity.machine import free_memory, sysfs
from paddock.affinity.machine.cgroups import Bound, Cgroups, MemoryGroup, least_free
from paddock.affinity.machine.mempolicy import MemoryPolicy, read_policy
from paddock.affinity.notation import parse_list, parse_mask


@dataclass(frozen=True)
class Limits:
    """None means no restriction."""

    mask: frozenset[int] | None = None
    cpuset: frozenset[int] | None = None
    memory_nodes: frozenset[int] | None = None
    cpu_quota: Bound | None = None
    free_memory: Bound | None = None
    policy: MemoryPolicy | None = None
    # CPUs that other Paddocks are using, and the pid of each one's holder.
    claimed: dict[int, int] = field(default_factory=dict)
    # What `free_memory` was worked out from, so that a changed limit can be followed.
    memory_groups: dict[str, MemoryGroup] = field(default_factory=dict)

    @property
    def memory_limits(self) -> dict[str, Bound]:
        return {name: group.limit for name, group in self.memory_groups.items() if group.limit}

    def allowed(self, online: frozenset[int]) -> frozenset[int]:
        return online.intersection(*(ids for ids in (self.mask, self.cpuset) if ids is not None))


def read_limits(root: Path = Path("/")) -> Limits:
    """Call it before importing an OpenMP library, which may shrink the mask to one core."""
    cgroups = Cgroups(root)
    groups = cgroups.memory_groups()
    if shown := free_memory.of_container(root):
        total, free = shown
        groups["/proc/meminfo"] = MemoryGroup(Bound(total, "/proc/meminfo"), total - free)
    return Limits(
        mask=read_mask(root),
        cpuset=cgroups.cpuset("cpus"),
        memory_nodes=_common(_status_ids(root, "Mems_allowed"), cgroups.cpuset("mems")),
        cpu_quota=cgroups.cpu_quota(),
        free_memory=least_free(groups.values()),
        policy=read_policy(root),
        memory_groups=groups,
    )


def read_mask(root: Path) -> frozenset[int] | None:
    if root == Path("/"):  # sandboxed kernels leave the mask out of /proc
        return frozenset(os.sched_getaffinity(0))
    return _status_ids(root, "Cpus_allowed")


def _status_ids(root: Path, key: str) -> frozenset[int] | None:
    status = sysfs.read(root / "proc/self/status") or ""
    if listed := re.search(rf"^{key}_list:[ \t]*([\d,-]+)", status, re.MULTILINE):
        return parse_list(listed[1])
    mask = re.search(rf"^{key}:[ \t]*([\da-f][\da-f,]*)", status, re.MULTILINE)
    return parse_mask(mask[1]) if mask else None


def _common(one: frozenset[int] | None, other: frozenset[int] | None) -> frozenset[int] | None:
    return other if one is None else one if other is None else one & other
