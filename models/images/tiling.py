"""The ways to scale an image and cut it into tiles, each of which the encoder takes alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# By row, column and colour.
Tile = NDArray[np.uint8]
Size = tuple[int, int]
# Vocabularies have tokens for this many rows and columns.
MOST_TILES_A_SIDE = 6
MOST_TILES = MOST_TILES_A_SIDE**2 + 1


@dataclass(frozen=True)
class Tiler(ABC):
    # What a request may ask for, up to the model's own: the length of an image's longer side, or
    # where images keep their shape, that of a square of the same area.
    edges: range
    resample: int
    levels: NDArray[np.float32]  # the encoder's input for each level of each colour
    mark: str  # what a chat template writes for an image
    placeholder: str  # the token that holds the place of each row

    @abstractmethod
    def spell(self, size: Size, longest_edge: int) -> tuple[str, list[Size]]:
        """For an image of this width and height: its text, with a run of placeholders for each
        tile, and each tile's width and height in tokens.
        """

    @abstractmethod
    def cut(self, image: Image.Image, longest_edge: int) -> list[Tile]:
        """In the order of their runs."""


@dataclass(frozen=True)
class WholeTiler(Tiler):
    """The image is one tile."""

    token_side: int  # in pixels
    most_tokens: int
    around: tuple[str, str]
    # With this it keeps its size if that is within limits. Otherwise it is as large as it may be.
    least_pixels: int = 0
    is_square: bool = False

    def spell(self, size: Size, longest_edge: int) -> tuple[str, list[Size]]:
        columns, rows = self._grid(size, longest_edge)
        return (self.placeholder * columns * rows).join(self.around), [(columns, rows)]

    def cut(self, image: Image.Image, longest_edge: int) -> list[Tile]:
        columns, rows = self._grid(image.size, longest_edge)
        size = columns * self.token_side, rows * self.token_side
        return [np.asarray(image.resize(size, self.resample))]

    def _grid(self, size: Size, longest_edge: int) -> Size:
        """Rounded as transformers rounds it."""
        side, area = self.token_side, size[0] * size[1]
        most = min(self.most_tokens, longest_edge**2 // side**2)
        grid = [round(length / side) for length in size]
        if self.is_square:
            grid = [math.isqrt(most)] * 2
        elif not self.least_pixels:
            grid = [math.floor(math.sqrt(most * side**2 / area) * one / side) for one in size]
        elif grid[0] * grid[1] > most:
            grid = [math.floor(one / math.sqrt(area / (most * side**2)) / side) for one in size]
        elif grid[0] * grid[1] * side**2 < self.least_pixels:
            grid = [math.ceil(one * math.sqrt(self.least_pixels / area) / side) for one in size]
        # A sliver of an image is still a token thick.
        columns, rows = (min(max(1, one), most) for one in grid)
        return min(columns, most // rows), rows


@dataclass(frozen=True)
class GridTiler(Tiler):
    """A grid of square tiles, and then the whole image in one more."""

    tokens_a_side: int
    splits: bool
    before_tile: str
    around_whole: tuple[str, str]

    def spell(self, size: Size, longest_edge: int) -> tuple[str, list[Size]]:
        columns, rows = self._grid(_fit(size, longest_edge))
        whole = (run := self.placeholder * self.tokens_a_side**2).join(self.around_whole)
        tile = self.tokens_a_side, self.tokens_a_side
        if columns * rows == 1:
            return whole, [tile]
        lines = [
            "".join(self.before_tile.format(row=row, column=n + 1) + run for n in range(columns))
            for row in range(1, rows + 1)
        ]
        return "\n".join([*lines, "", whole]), [tile] * (columns * rows + 1)

    def cut(self, image: Image.Image, longest_edge: int) -> list[Tile]:
        # The models were trained on images that were scaled twice, so once would not do.
        image, side = image.resize(_fit(image.size, longest_edge), self.resample), self.edges[0]
        columns, rows = self._grid(image.size)
        image = image.resize((columns * side, rows * side), self.resample)
        whole = np.asarray(image.resize((side, side), self.resample))
        if columns * rows == 1:
            return [whole]
        bands = np.split(np.asarray(image), rows)
        return [*(tile for band in bands for tile in np.split(band, columns, axis=1)), whole]

    def _grid(self, size: Size) -> Size:
        if not self.splits:
            return 1, 1
        tiles = math.ceil(max(size) / (side := self.edges[0]))
        shorter = max(1, math.ceil(_shorter_side(size, tiles * side) / side))
        return (tiles, shorter) if size[0] >= size[1] else (shorter, tiles)


def levels(scale: float, mean: Sequence[float], deviation: Sequence[float]) -> NDArray[np.float32]:
    scaled = (np.arange(256) * scale).astype(np.float32)
    centred = scaled[:, None] - np.array(mean, np.float32)
    return np.asarray(centred / np.array(deviation, np.float32), np.float32)


def _fit(size: Size, longest_edge: int) -> Size:
    shorter = _shorter_side(size, longest_edge)
    shorter = max(1, shorter + shorter % 2)
    return (longest_edge, shorter) if size[0] >= size[1] else (shorter, longest_edge)


def _shorter_side(size: Size, longer: int) -> int:
    """Rounded as transformers rounds it, since one pixel can decide a row of tiles."""
    aspect = size[0] / size[1]
    return int(longer / aspect if size[0] >= size[1] else longer * aspect)
