"""Finds the settings of a host that cost speed."""

import re
from collections.abc import Iterator
from pathlib import Path

from paddock.affinity import Limits, Topology
from paddock.affinity.machine import sysfs
from paddock.affinity.notation import counted, format_list, format_size
from paddock.doctor.report import Finding

_HUGE_PAGES = "sys/kernel/mm/transparent_hugepage"
_CPU = "sys/devices/system/cpu"
# A limit on the clock that is closer to the CPU's own is only rounding.
_FULL_CLOCK = 0.9


def find_costly_settings(
    root: Path, topology: Topology, limits: Limits, is_policy_denied: bool
) -> list[Finding]:
    """`root` stands in for `/`. No file shows whether the memory-policy calls are denied."""
    cpus = limits.allowed(topology.cpus)
    found = [*_huge_pages(root), *_clock(root, cpus), *_cores(topology, limits, cpus)]
    if sum(node.total > 0 for node in topology.nodes.values()) > 1:
        found += [*_placement(topology, limits, cpus, is_policy_denied), *_numa(root, topology)]
    elif (sockets := len({core.package for core in topology.cores})) > 1:
        problem = f"{sockets} sockets show as one NUMA node, so most reads may be remote"
        remedy = "turn node interleaving off in the firmware, or give the VM the host's NUMA nodes"
        found.append(Finding("numa_nodes", problem, remedy))
    return found


def _chosen(path: Path) -> str:
    """Of "always [madvise] never"."""
    match = re.search(r"\[(\S+)\]", sysfs.read(path) or "")
    return match[1] if match else ""


def _huge_pages(root: Path) -> Iterator[Finding]:
    folder, slower = root / _HUGE_PAGES, "so reading weights misses the TLB"
    # Since Linux 6.8, each size has a switch that may overrule the general one.
    own = f"hugepages-{(sysfs.read_int(folder / 'hpage_pmd_size') or 0) >> 10}kB/enabled"
    switch = "enabled" if _chosen(folder / own) in ("", "inherit") else own
    if _chosen(folder / switch) == "never":
        problem = f"transparent huge pages are off, {slower}"
        yield Finding("huge_pages", problem, f"echo madvise > /{_HUGE_PAGES}/{switch}")
    elif sysfs.read_counters(root / "proc/self/status").get("THP_enabled") == 0:
        problem = f"transparent huge pages are off for this process, {slower}"
        remedy = "start Paddock from a parent that does not set PR_SET_THP_DISABLE"
        yield Finding("huge_pages", problem, remedy)
    elif (defrag := _chosen(folder / "defrag")) in ("never", "defer"):
        problem = f"defrag is {defrag}, so weights get small pages where memory is fragmented"
        yield Finding("huge_pages", problem, f"echo madvise > /{_HUGE_PAGES}/defrag")


def _clock(root: Path, cpus: frozenset[int]) -> Iterator[Finding]:
    folders = {cpu: root / _CPU / f"cpu{cpu}/cpufreq" for cpu in cpus}
    governors = {cpu: sysfs.read(folder / "scaling_governor") for cpu, folder in folders.items()}
    if slow := {cpu: name for cpu, name in governors.items() if name and name != "performance"}:
        names = " or ".join(sorted(set(slow.values())))
        problem = f"the governor of CPUs {format_list(slow)} is {names}, which lowers their clock"
        yield Finding("governor", problem, "cpupower frequency-set --governor performance")

    def is_capped(folder: Path) -> bool:
        cap, most = (sysfs.read_int(folder / f"{one}_max_freq") for one in ("scaling", "cpuinfo"))
        return cap is not None and most is not None and cap < _FULL_CLOCK * most

    for switch, on in (("intel_pstate/no_turbo", 0), ("cpufreq/boost", 1)):
        if sysfs.read_int(root / _CPU / switch) == 1 - on:
            yield Finding("turbo", "turbo is off", f"echo {on} > /{_CPU}/{switch}")
            return  # which explains a cap
    if capped := [cpu for cpu, folder in folders.items() if is_capped(folder)]:
        problem = f"the clock of CPUs {format_list(capped)} is capped"
        yield Finding("clock_limit", problem, "raise scaling_max_freq to cpuinfo_max_freq")


def _cores(topology: Topology, limits: Limits, cpus: frozenset[int]) -> Iterator[Finding]:
    cores = [core for core in topology.cores if cpus.intersection(core.cpus)]
    if (quota := limits.cpu_quota) and quota.value < len(cores):
        yield Finding(
            "cpu_quota",
            f"a quota allows {quota.value:g} CPUs of {counted(len(cores), 'core')}, so threads "
            "are not pinned and may be throttled",
            "give whole cores: Docker's --cpuset-cpus, or Kubernetes' static CPU manager",
        )
    if siblings := {cpu for core in cores for cpu in core.cpus} - cpus:
        yield Finding(
            "shared_cores",
            f"CPUs {format_list(siblings)} are hyperthreads of our cores, and others may use them",
            "add them to the cpuset; in Kubernetes, set the CPU manager's full-pcpus-only",
        )


def _placement(
    topology: Topology, limits: Limits, cpus: frozenset[int], is_policy_denied: bool
) -> Iterator[Finding]:
    if is_policy_denied:
        yield Finding(
            "seccomp",
            "the memory-policy calls are denied, so weights cannot be put in HBM or on any node "
            "but the one that first touches them",
            "run with the profile deploy/seccomp.json, or in Docker add CAP_SYS_NICE",
        )
    if (policy := limits.policy) and len(policy.nodes) > 1 and "interleave" in policy.mode:
        yield Finding(
            "memory_policy",
            f"memory is interleaved over nodes {format_list(policy.nodes)}, so reads are remote",
            "start Paddock without numactl --interleave; it places its own memory",
        )
    nodes = [node for node in topology.nodes.values() if node.total]
    served = {home for one in nodes if may_use(one.id, limits) for home in one.owners}
    if remote := [node.id for node in nodes if node.cpus & cpus and node.id not in served]:
        yield Finding(
            "remote_memory",
            f"the cores of node {format_list(remote)} may use only other nodes' memory",
            "allow their own in cpuset.mems or numactl --membind",
        )


def may_use(node: int, limits: Limits) -> bool:
    bounds = limits.memory_nodes, limits.policy.nodes if limits.policy else None
    return all(node in nodes for nodes in bounds if nodes is not None)


def _numa(root: Path, topology: Topology) -> Iterator[Finding]:
    if sysfs.read_int(root / "proc/sys/kernel/numa_balancing"):
        yield Finding(
            "numa_balancing",
            "NUMA balancing is on, so Linux unmaps and moves pages that several nodes read",
            "sysctl kernel.numa_balancing=0",
        )
    if sysfs.read_int(root / "proc/sys/vm/zone_reclaim_mode"):
        return
    cached = {}
    for node in topology.nodes.values():
        counters = sysfs.read_counters(root / f"sys/devices/system/node/node{node.id}/meminfo")
        if (size := node.free - counters.get("MemFree", node.free)) > node.total / 2:
            cached[node.id] = size
    if cached:
        yield Finding(
            "page_cache",
            f"{format_size(sum(cached.values()))} of page cache fills node {format_list(cached)}, "
            "and Linux puts new pages on other nodes before it drops any",
            "sync; echo 1 > /proc/sys/vm/drop_caches, before a server starts",
        )
