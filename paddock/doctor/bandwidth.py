"""How fast some cores read memory."""

import itertools
from collections.abc import Callable
from functools import partial

from paddock.worker._kernels import BandwidthProbe, Runtime

# Streams a thread, and bytes to prefetch ahead. Which is fastest depends on the CPU.
_PATTERNS = list(itertools.product((1, 2, 4, 8), (0, 256, 512, 2048)))


def fastest_reader(runtime: Runtime, size: int, rounds: int) -> Callable[[], float]:
    """Each call reads so many bytes on all the runtime's threads, and gives bytes a second."""
    probe, speeds = BandwidthProbe(runtime, size), dict.fromkeys(_PATTERNS, 0.0)
    # In turns, so that a neighbour's burst counts against all alike.
    for pattern in _PATTERNS * rounds:
        speeds[pattern] += probe.read(*pattern)
    return partial(probe.read, *max(speeds, key=speeds.__getitem__))
