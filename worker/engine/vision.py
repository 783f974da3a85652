"""Puts an image's tile through a model's encoder."""

import math
from collections.abc import Generator

import numpy as np

from paddock.contract.engine_config import EngineConfig
from paddock.models.checkpoint import Checkpoint
from paddock.models.images.tiling import Tile, Tiler
from paddock.worker.backends.interface import Adapter, Backend, Floats
from paddock.worker.backends.weights import WeightReader


class Vision:
    def __init__(
        self, tiler: Tiler, model: Checkpoint, backend: Backend, config: EngineConfig
    ) -> None:
        assert backend.graph.encoder is not None
        self.tiler, self._backend, self._encoder = tiler, backend, backend.graph.encoder
        self.cache_tokens = config.blocks * config.block_size
        self.most_pixels = config.max_image_megapixels * 10**6
        self._positions = WeightReader(model.tensors, 1, lambda _: None).tensor(
            self._encoder.positions
        )

    def encode(self, tile: Tile, adapter: Adapter | None = None) -> Generator[None, None, Floats]:
        """Returns a row for each of the tile's placeholders, and pauses often on the way.

        Only one tile can be under way; starting another abandons it.
        """
        encoder = self._encoder
        side, merge = encoder.patch_size, encoder.merge
        rows, columns = tile.shape[0] // side, tile.shape[1] // side
        pixels = self.tiler.levels[tile[: rows * side, : columns * side], np.arange(3)]
        order = (0, 2, 1, 3, 4) if encoder.has_colours_last else (0, 2, 4, 1, 3)
        grids = [
            pixels.reshape(rows, side, columns, side, 3).transpose(order),
            self._embed_positions(rows, columns),
        ]
        if encoder.rope_theta:
            grids.append(_turns(rows, columns, encoder.rope_theta, encoder.tower.inputs[2].width))
        squares = rows // merge, merge, columns // merge, merge, -1
        inputs = [
            grid.reshape(squares).swapaxes(1, 2).reshape(rows * columns, -1) for grid in grids
        ]
        results = yield from self._backend.encode(encoder.tower, inputs, adapter)
        inputs = [result.reshape(len(result) // merge**2, -1) for result in results]
        return np.hstack((yield from self._backend.encode(encoder.connector, inputs, adapter)))

    def _embed_positions(self, rows: int, columns: int) -> Floats:
        table = self._positions
        if table.ndim == 3:
            return np.asarray(table[1, :rows, None] + table[0, None, :columns])
        side = math.isqrt(len(table))
        grid = _stretch(table.reshape(side, side, -1), rows)
        return _stretch(grid.swapaxes(0, 1), columns).swapaxes(0, 1)


def _stretch(grid: Floats, length: int) -> Floats:
    """Along its first axis, linearly, with the ends kept."""
    places = np.arange(length) * (len(grid) - 1) / max(1, length - 1)
    before = places.astype(int)
    share = (places - before).astype(np.float32)[:, None, None]
    return np.asarray(
        grid[before] * (1 - share) + grid[np.minimum(before + 1, len(grid) - 1)] * share
    )


def _turns(rows: int, columns: int, theta: float, width: int) -> Floats:
    frequencies = theta ** -(np.arange(width // 4) / (width // 4))
    places = np.indices((rows, columns)).transpose(1, 2, 0)
    angles = (places[..., None] * frequencies).reshape(rows, columns, -1)
    return np.concatenate([np.cos(angles), np.sin(angles)], -1).astype(np.float32)
