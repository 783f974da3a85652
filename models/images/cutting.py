"""From an image's file to its tiles, in a child process whose memory is capped."""

from hashlib import sha256

import numpy as np

from paddock.models.images.decoding import bytes_to_decode, decode, read_capped
from paddock.models.images.tiling import MOST_TILES, Tile, Tiler

_NUMPY_BYTES = 64 << 20
# Scaling up to the largest tiling holds less than decoding this many pixels.
_LEAST_PIXELS = 4_000_000
# Only small tiles come in grids.
_MOST_TILED_PIXELS = MOST_TILES * 512**2


def bytes_to_cut(most_pixels: int) -> int:
    return bytes_to_decode(max(most_pixels, _LEAST_PIXELS)) + _NUMPY_BYTES


def bytes_of_tiles(pixels: int) -> int:
    """In the worker: those of one image, and those of the next as they arrive."""
    return 3 * 3 * min(MOST_TILES * pixels, max(pixels, _MOST_TILED_PIXELS))


def cut(tiler: Tiler, file: bytes, longest_edge: int, most_pixels: int) -> list[tuple[bytes, Tile]]:
    """Each with the digest of its pixels."""
    return read_capped(bytes_to_cut(most_pixels) - _NUMPY_BYTES, _cut, tiler, file, longest_edge)


def _cut(tiler: Tiler, file: bytes, longest_edge: int) -> list[tuple[bytes, Tile]]:
    tiles = map(np.ascontiguousarray, tiler.cut(decode(file), longest_edge))
    return [(sha256(repr(tile.shape).encode() + tile.tobytes()).digest(), tile) for tile in tiles]
