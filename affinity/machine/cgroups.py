"""Finds this process's cgroups, in v1, v2 or a mixture, and reads their limits."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from paddock.affinity.machine import free_memory, sysfs

# cgroup v1 writes "no limit" as a number near 2^63.
_NO_LIMIT = 1 << 60


@dataclass(frozen=True)
class Bound:
    value: float
    source: str  # such as "cpu.max of /pod"


@dataclass(frozen=True)
class MemoryGroup:
    """In bytes."""

    limit: Bound | None
    used: int  # without the caches that give way


def least(bounds: Iterable[Bound]) -> Bound | None:
    return min(bounds, key=lambda bound: bound.value, default=None)


def least_free(groups: Iterable[MemoryGroup]) -> Bound | None:
    limited = ((group.limit, group.used) for group in groups if group.limit)
    return least(Bound(max(0, limit.value - used), limit.source) for limit, used in limited)


@dataclass(frozen=True)
class _Mount:
    shown: PurePosixPath  # the part of the hierarchy that is mounted
    point: str
    kind: str
    options: list[str]


class Cgroups:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._mounts = list(_read_mounts(root))
        self._paths: dict[str, str] = {}
        for line in (sysfs.read(root / "proc/self/cgroup") or "").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            self._paths |= dict.fromkeys(controllers.split(","), path)

    def cpuset(self, resource: str) -> frozenset[int] | None:
        """`resource` is "cpus" or "mems"."""
        names = (f"{resource}.effective", resource, f"effective_{resource}")
        allowed = None
        for _, folder in self._lineage("cpuset"):
            files = (folder / f"{prefix}{name}" for name in names for prefix in ("cpuset.", ""))
            if ids := sysfs.read_ids(*files):
                allowed = ids if allowed is None else allowed & ids
                # The kernel has taken ancestors into account, and a partition is not among theirs.
                if sysfs.read_ids(folder / f"cpuset.{resource}.effective"):
                    break
        return allowed

    def cpu_quota(self) -> Bound | None:
        """In CPUs."""
        bounds = []
        for name, folder in self._lineage("cpu"):
            if match := re.fullmatch(r"(\d+) ([1-9]\d*)", sysfs.read(folder / "cpu.max") or ""):
                bounds.append(Bound(int(match[1]) / int(match[2]), f"cpu.max of {name}"))
            quota = sysfs.read_int(folder / "cpu.cfs_quota_us") or 0
            if quota > 0:
                period = sysfs.read_int(folder / "cpu.cfs_period_us") or 100_000
                bounds.append(Bound(quota / period, f"cpu.cfs_quota_us of {name}"))
        return least(bounds)

    def memory_groups(self) -> dict[str, MemoryGroup]:
        """Ours and its ancestors, by name."""
        groups = {}
        for name, folder in self._lineage("memory"):
            stat = sysfs.read_counters(folder / "memory.stat")
            files = ("memory.max", "memory.high", "memory.limit_in_bytes")
            limits = {file: sysfs.read_int(folder / file) for file in files}
            # In v1, this also tells of the ancestors that we cannot see.
            limits["hierarchical_memory_limit"] = stat.get("hierarchical_memory_limit")
            bounds = (
                Bound(limit, f"{source} of {name}")
                for source, limit in limits.items()
                if limit is not None and limit < _NO_LIMIT
            )
            group = MemoryGroup(least(bounds), _in_use(folder, stat))
            if group.limit or group.used:
                groups[str(name)] = group
        return groups

    def throttled_seconds(self) -> float:
        """How long quotas have held this process's groups back."""
        stats = [sysfs.read_counters(folder / "cpu.stat") for _, folder in self._lineage("cpu")]
        return sum(
            stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9
            for stat in stats
        )

    def folders(self) -> set[Path]:
        return {folder for name in ("cpuset", "cpu", "memory") for _, folder in self._lineage(name)}

    def _lineage(self, controller: str) -> Iterator[tuple[PurePosixPath, Path]]:
        """The name and folder of our group, then of each ancestor that is visible."""
        v1 = [m for m in self._mounts if controller in [m.kind, *m.options]]
        mounts = v1 or [mount for mount in self._mounts if mount.kind == "cgroup2"]
        named = self._paths.get(controller if v1 else "")
        path = PurePosixPath(named or sysfs.read(self._root / "proc/self/cpuset") or "/")
        if not mounts:
            return
        mount = next((m for m in mounts if path.is_relative_to(m.shown)), mounts[0])
        inside = path.is_relative_to(mount.shown) and ".." not in path.parts
        below = path.relative_to(mount.shown) if inside else PurePosixPath()
        for step in (below, *below.parents):
            yield mount.shown / step, self._root / mount.point.lstrip("/") / step


def _in_use(folder: Path, stat: dict[str, int]) -> int:
    used = sysfs.read_int(folder / "memory.current")
    used = used or sysfs.read_int(folder / "memory.usage_in_bytes") or 0
    return max(0, used - free_memory.of_cgroup(stat))


def _read_mounts(root: Path) -> Iterator[_Mount]:
    if mountinfo := sysfs.read(root / "proc/self/mountinfo"):
        pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .*?- (cgroup2?|cpuset) \S* (\S+)"
        rows = re.findall(pattern, mountinfo, re.MULTILINE)
    else:
        mounts = sysfs.read(root / "proc/mounts") or sysfs.read(root / "proc/self/mounts")
        rows = re.findall(r"^\S+ ()(\S+) (cgroup2?|cpuset) (\S+)", mounts or "", re.MULTILINE)
    for shown, point, kind, options in rows or [("/", "/sys/fs/cgroup", "cgroup2", "")]:
        yield _Mount(
            PurePosixPath(_unescape(shown) or "/"), _unescape(point), kind, options.split(",")
        )


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
