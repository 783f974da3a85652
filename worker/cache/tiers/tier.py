"""What every tier offers. One thread writes, while any number read."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
ALIGNMENT = 4096


class Source(Protocol):
    def has(self, name: bytes) -> bool: ...

    def read(self, name: bytes, into: Bytes) -> bool:
        """Returns whether `into` now holds just what was written under that name."""


class Tier(Source, Protocol):
    capacity: int  # in bytes

    def renew(self, name: bytes) -> bool:
        """Counts it as just used. Returns whether it is there."""

    def write(self, name: bytes, data: Bytes) -> None:
        """It may fail, and then keeps nothing."""


def entry_buffer(size: int) -> Bytes:
    """Aligned for direct I/O."""
    spacious = np.zeros(size + ALIGNMENT, np.uint8)
    return spacious[-spacious.ctypes.data % ALIGNMENT :][:size]
