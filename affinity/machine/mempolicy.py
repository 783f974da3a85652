"""The kernel's NUMA memory policy, without libnuma."""

import ctypes
import os
import platform
import re
from collections.abc import Collection
from dataclasses import dataclass
from errno import ENOSYS
from pathlib import Path

from paddock.affinity.notation import parse_list

_MPOL_PREFERRED, _MPOL_INTERLEAVE = 1, 3
# glibc has no wrapper. The others use the generic table, in which it is 237.
_SET_MEMPOLICY = {"x86_64": 238, "ppc64le": 261, "s390x": 270}
_POLICY = re.compile(
    r"\S+ (default|local|bind|prefer \(many\)|prefer|(?:weighted )?interleave)(?:=[\w|]+)?"
    r"(?::([\d,-]+))?"
)


@dataclass(frozen=True)
class MemoryPolicy:
    mode: str  # as numa_maps spells it
    nodes: frozenset[int]

    @property
    def may_spill(self) -> bool:
        return self.mode.startswith("prefer")


def read_policy(root: Path) -> MemoryPolicy | None:
    """The policy that numactl left us, which does not show in Mems_allowed.

    A mapping without a policy of its own shows the process's, and the first is the program's text.
    """
    try:
        with (root / "proc/self/numa_maps").open(errors="replace") as maps:
            match = _POLICY.match(maps.readline())
    except OSError:
        return None
    return MemoryPolicy(match[1], parse_list(match[2])) if match and match[2] else None


def prefer_nodes(nodes: Collection[int]) -> None:
    """Sets the policy of this thread and those it starts. Several nodes are interleaved.

    Neither mode is a bind: when the nodes are full, the kernel goes on to others.
    """
    words = (ctypes.c_uint64 * (max(nodes) // 64 + 1))()
    for node in nodes:
        words[node // 64] |= 1 << node % 64
    number = ctypes.c_long(_SET_MEMPOLICY.get(platform.machine(), 237))
    mode = ctypes.c_long(_MPOL_PREFERRED if len(nodes) == 1 else _MPOL_INTERLEAVE)
    # The kernel reads one bit fewer than it is told.
    bits = ctypes.c_ulong(64 * len(words) + 1)
    failed = ctypes.CDLL(None, use_errno=True).syscall(number, mode, words, bits)
    if failed and (code := ctypes.get_errno()) != ENOSYS:  # without NUMA, all memory is local
        raise OSError(code, os.strerror(code))
