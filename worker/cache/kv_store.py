"""The memory of the KV cache and of the recurrent states."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddock.models.graph.cache import CacheSpec, padded, state_parts
from paddock.models.graph.ops import CachedLayer, Recurrent
from paddock.worker.cache.sharding import Sharding

# Of bytes: numpy's for the kernels, or torch's on its device.
Array = Any


class Slices(NamedTuple):
    """Of one layer. Each has some of its heads, and a row for each page or slot."""

    arrays: list[Array]
    owners: list[int]  # by slice and then by stripe


class KvStore:
    """Layers get views of it. What lies in a page is for the back end to say."""

    def __init__(
        self,
        spec: CacheSpec,
        blocks: int,
        allocate: Callable[[int, list[int]], Array],
        shares: Sequence[float] = (1.0,),
    ) -> None:
        """`allocate` takes a size, and the teams that hold its equal pieces."""
        self.spec, self._count = spec, blocks * len(spec.windows)
        slices, self.stripes, self._page_owners = Sharding.of_pages(spec, shares)
        pages, slots = padded(self._count, self.stripes), spec.state_slots(blocks)
        owners = self._page_owners * spec.columns
        self._pages = allocate(spec.columns * pages * spec.column_bytes, owners).reshape(
            spec.columns, slices, pages, spec.column_bytes // slices
        )
        parts = math.gcd(*map(state_parts, spec.states))
        slices, _, self._state_owners = Sharding.of_heads(parts, shares)
        self._states = allocate(4 * slots * spec.state_floats, self._state_owners).reshape(
            slices, slots, 4 * spec.state_floats // slices
        )

    def layer(self, layer: CachedLayer) -> Slices:
        _, column, start, end = self.spec.places[layer]
        size = self._pages.shape[-1]
        used = range(start // size, -(-end // size))
        return Slices(
            [
                self._pages[column, n, : self._count, max(0, start - n * size) : end - n * size]
                for n in used
            ],
            self._page_owners[used.start * self.stripes : used.stop * self.stripes],
        )

    def states(self, op: Recurrent) -> Slices:
        return Slices(list(self._states_of(op)), self._state_owners)

    def entry(self, is_state: bool, block: int) -> list[Array]:
        """Views of a page or a state. Their bytes come in one order, whatever the teams."""
        if is_state:
            return [self._states_of(op)[:, block] for op in self.spec.states]
        return [self._pages[:, :, block]]

    def first_pages(self, count: int) -> list[Array]:
        """As contiguous ranges."""
        return [part[:count] for column in self._pages for part in column]

    def entry_bytes(self, is_state: bool) -> int:
        return 4 * self.spec.state_floats if is_state else self.spec.page_bytes

    def _states_of(self, op: Recurrent) -> Array:
        floats, slices = self.spec.states[op], len(self._states)
        return self._states[:, :, 4 * floats.start // slices : 4 * floats.stop // slices]


def gather(views: list[Array], into: Array) -> None:
    for view, part in zip(views, _shaped_like(views, into), strict=True):
        part[...] = view


def scatter(data: Array, views: list[Array]) -> None:
    for view, part in zip(views, _shaped_like(views, data), strict=True):
        view[...] = part


def byte_range(views: list[Array], start: int, size: int) -> bytes:
    """That part of what `gather` gives."""
    parts = []
    for view in views:
        width, first, end = view.shape[-1], max(0, start), min(view.size, start + size)
        for row in range(first // width, -(-end // width)) if first < end else ():
            own = view[np.unravel_index(row, view.shape[:-1])]
            parts.append(own[max(0, first - row * width) : end - row * width].data)
        start -= view.size
    return b"".join(parts)


def _shaped_like(views: list[Array], data: Array) -> Iterator[Array]:
    end = 0
    for view in views:
        yield data[end : (end := end + math.prod(view.shape))].reshape(view.shape)
