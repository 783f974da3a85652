"""The machine under examination: which cores and memory a measurement may have."""

import platform
import re
import time
from collections.abc import Collection
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from paddock.affinity import ModelSize, Placement, Wishes, plan, read_limits, read_topology
from paddock.affinity.machine import sysfs
from paddock.affinity.machine.cgroups import Bound
from paddock.affinity.machine.nodes import Node
from paddock.affinity.notation import format_list, parse_size
from paddock.affinity.planning.splitting import Group, group_by
from paddock.affinity.planning.usable_cores import usable_cores
from paddock.doctor.host_settings import may_use


class Machine:
    def __init__(self, root: Path = Path("/")) -> None:
        self.root, self.topology, limits = root, read_topology(root), read_limits(root)
        # Errors quote a limit's source, and a cgroup's name may hold a user's or a pod's.
        quota, memory = limits.cpu_quota, limits.free_memory
        self.limits = replace(
            limits,
            cpu_quota=quota and Bound(quota.value, "the CPU quota"),
            free_memory=memory and Bound(memory.value, "the memory limit"),
            memory_groups={},
        )
        self.cores = usable_cores(self.topology, self.limits, Wishes(), [])
        nodes = self.topology.nodes.values()
        self.nodes = [n for n in nodes if n.total and n.kind != "gpu" and may_use(n.id, limits)]

    def describe(self) -> dict[str, Any]:
        limits, processor = self.limits, self.topology.processor
        return {
            "paddock": version("paddock"),
            # The rest of a release may name whoever built it.
            "linux": re.split(r"[^\d.]", platform.release())[0],
            "architecture": platform.machine(),
            "processor": processor.name,
            "processor_flags": " ".join(sorted(processor.flags)),
            "sockets": len({core.package for core in self.topology.cores}),
            "cores": len(self.topology.cores),
            "allowed_cores": len(self.cores),
            "allowed_cpus": format_list(limits.allowed(self.topology.cpus)),
            "cpu_quota": limits.cpu_quota and limits.cpu_quota.value,
            "free_bytes": self.free_bytes([node.id for node in self.nodes]),
            "nodes": [
                {
                    "id": node.id,
                    "kind": node.kind,
                    "cpus": format_list(node.cpus),
                    "total_bytes": node.total,
                    "free_bytes": node.free,
                    "distances": node.distances,
                }
                for node in self.topology.nodes.values()
            ],
        }

    def place(self, wishes: Wishes, size: ModelSize | None = None) -> Placement:
        """One worker, with the teams and memory that `serve` would give it."""
        return plan(self.topology, self.limits, replace(wishes, workers=1), size).workers[0]

    def paid_for(self, cores: Group) -> Group:
        """As many of them as a quota lets run."""
        quota = self.limits.cpu_quota
        return cores[: max(1, int(quota.value))] if quota else cores

    def on(self, cores: Group) -> Placement:
        cores = self.paid_for(cores)
        cpus = frozenset(cpu for core in cores for cpu in core.cpus)
        return self.place(Wishes(cpuset=cpus, cores=len(cores)))

    def readers(self, node: Node) -> Group:
        """Our cores that it is closest to, fastest first."""
        near = [core for core in self.cores if core.node is None or core.node in node.owners]
        return sorted(near, key=lambda core: core.speed_class)

    def reaches(self) -> dict[str, Group]:
        """The largest group of our cores in each, from the narrowest to the widest."""
        fastest = min(core.speed_class for core in self.cores)
        cores = [core for core in self.cores if core.speed_class == fastest]
        return {
            "L3 cache": max(group_by(cores, lambda core: (core.node, core.l3)), key=len),
            "node": max(group_by(cores, lambda core: core.node), key=len),
            "socket": max(group_by(cores, lambda core: core.package), key=len),
            "machine": cores,
        }

    def free_bytes(self, nodes: Collection[int]) -> int:
        free, limit = sum(self.topology.nodes[n].free for n in nodes), self.limits.free_memory
        return int(min(free, limit.value)) if limit else free

    def l3_bytes(self, cpus: Collection[int]) -> int:
        """Of all the caches that these CPUs use, or 0 if Linux does not say."""
        total, used = 0, (core for core in self.cores if core.cpus[0] in cpus)
        for first, *_ in group_by(used, lambda core: core.l3):
            folder = self.root / f"sys/devices/system/cpu/cpu{first.cpus[0]}/cache"
            for cache in sysfs.numbered(folder, "index").values():
                if sysfs.read_int(cache / "level") == 3:
                    total += parse_size(sysfs.read(cache / "size") or "0")
        return total

    def busy_share(self, seconds: float) -> float:
        """How much of our CPUs' time goes to others, while this process sleeps."""
        cpus = self.limits.allowed(self.topology.cpus)

        def ticks() -> tuple[int, int]:
            lines = re.findall(r"^cpu(\d+) (.*)", sysfs.read(self.root / "proc/stat") or "", re.M)
            rows = [list(map(int, row.split()[:8])) for cpu, row in lines if int(cpu) in cpus]
            return sum(map(sum, rows)), sum(sum(row[3:5]) for row in rows)  # idle, and iowait

        total, idle = ticks()
        time.sleep(seconds)
        later_total, later_idle = ticks()
        return 1 - (later_idle - idle) / (later_total - total) if later_total > total else 0
