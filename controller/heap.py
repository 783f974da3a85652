"""Makes what the controller has freed go back to the kernel, so that its budget means something."""

import contextlib
import ctypes
import os
from pathlib import Path

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_allocator() -> None:
    """Call it before any thread starts.

    Left alone, glibc keeps each thread's peak for that thread, and blocks of up to 32 MiB for good.
    """
    with contextlib.suppress(AttributeError):  # another C library, which does neither
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def trim() -> None:
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(ctypes.c_size_t(0))


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
