"""Narrows a machine's cores to those that we were given, were asked to use, and find free."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine.cores import Core
from paddock.affinity.machine.limits import Limits
from paddock.affinity.machine.topology import Topology
from paddock.affinity.notation import counted, format_list
from paddock.affinity.placement import Wishes
from paddock.affinity.planning import splitting


def usable_cores(
    topology: Topology, limits: Limits, wishes: Wishes, reasons: list[str]
) -> list[Core]:
    """Each core keeps only its allowed CPUs. Appends to `reasons`."""
    allowed = _allowed_cpus(topology.cpus, limits, wishes.cpuset, reasons)
    cores = {
        core: replace(core, cpus=cpus)
        for core in topology.cores
        if (cpus := tuple(cpu for cpu in core.cpus if cpu in allowed))
    }
    if wishes.cores is None:
        return list(cores.values())
    free = [cores[core] for core in cores if limits.claimed.keys().isdisjoint(core.cpus)]
    if not 0 < wishes.cores <= len(free):
        holders = describe_holders(limits.claimed, (cpu for core in cores for cpu in core.cpus))
        raise PlacementError(
            f"--cores {wishes.cores}: of {counted(len(cores), 'core')}, {len(free)} are free"
            + (f" ({holders})" if holders else "")
        )
    reasons.append(f"{counted(wishes.cores, 'core')} that no other Paddock holds, as --cores asks")
    return splitting.pick(splitting.find_domains(free), wishes.cores, topology)


def describe_holders(claimed: dict[int, int], cpus: Iterable[int]) -> str:
    """Empty if none of the CPUs is claimed."""
    by_holder = defaultdict(list)
    for cpu in claimed.keys() & set(cpus):
        by_holder[claimed[cpu]].append(cpu)
    return ", ".join(
        f"CPUs {format_list(held)} are held by the Paddock "
        + (f"with pid {pid}" if pid else "in another container")
        for pid, held in sorted(by_holder.items())
    )


def _allowed_cpus(
    online: frozenset[int], limits: Limits, wanted: frozenset[int] | None, reasons: list[str]
) -> frozenset[int]:
    allowed = limits.allowed(online)
    if not allowed:
        raise PlacementError("none of the CPUs that this process may use is online")
    if allowed != online:
        by_cpuset = limits.cpuset and online & limits.cpuset == allowed
        source = "the cgroup's cpuset" if by_cpuset else "the inherited affinity mask"
        reasons.append(f"CPUs {format_list(allowed)}: all that {source} allows")
    if wanted is None:
        return allowed
    if not wanted or wanted - allowed:
        raise PlacementError(
            f"--cpuset names CPUs that are not allowed ({format_list(wanted - allowed)}): "
            f"this process may use {format_list(allowed)}"
        )
    reasons.append(f"CPUs {format_list(wanted)}, as --cpuset asks")
    return wanted
