"""Puts a process where the plan says."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine import sysfs
from paddock.affinity.machine.mempolicy import prefer_nodes
from paddock.affinity.notation import format_list
from paddock.affinity.placement import Placement


def confine(cpus: Collection[int]) -> None:
    """Confines every thread of this process, and checks that the kernel took it."""
    try:
        os.sched_setaffinity(0, cpus)
        for thread in sysfs.numbered(Path("/proc/self/task"), ""):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cpus)
    except OSError as error:
        raise PlacementError(f"cannot pin to CPUs {format_list(cpus)}: {error.strerror}") from None
    if (granted := os.sched_getaffinity(0)) != set(cpus):
        raise PlacementError(
            f"asked for CPUs {format_list(cpus)}, but the kernel granted {format_list(granted)}"
        )


def apply_placement(placement: Placement) -> list[str]:
    """Call it first, before anything starts threads or allocates. Returns warnings."""
    confine(placement.cpus)
    try:
        if placement.home_nodes:
            prefer_nodes(placement.home_nodes)
    except OSError as error:
        denied = f"cannot set a memory policy ({error.strerror}; in Docker, add CAP_SYS_NICE)"
        if placement.needs_policy:
            raise PlacementError(f"{denied}, so --memory-nodes cannot be honoured") from None
        return [f"{denied}, so memory stays on the node that first touches it"]
    return []
