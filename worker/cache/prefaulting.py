"""Maps the KV cache's first pages ahead of a restore.

Prefill touches new memory slowly, but a restore needs a whole context at once. A virtual machine
may take 3 s a gigabyte to supply that, which is longer than the disk takes.
"""

import ctypes
import mmap
import threading

from paddock.worker.cache.kv_store import Array

# It changes no byte, so steps may run meanwhile. Linux before 5.14 refuses it, which does no harm.
_MADV_POPULATE_WRITE = 23
_CHUNK = 8 << 20


def prefault(ranges: list[Array]) -> None:
    """In the background."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int

    def run() -> None:
        for memory in ranges:
            first, end = memory.ctypes.data, memory.ctypes.data + memory.nbytes
            for start in range(first - first % mmap.PAGESIZE, end, _CHUNK):
                madvise(start, min(_CHUNK, end - start), _MADV_POPULATE_WRITE)

    threading.Thread(target=run, name="prefault", daemon=True).start()
