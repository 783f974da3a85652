"""The memory of the KV cache and of the recurrent states."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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

    def copy_out(self, pages: list[int], slots: list[int]) -> list[Array]:
        return [
            _by_row(self._pages[:, :, pages]),
            *(_by_row(self._states_of(op)[:, slots]) for op in self.spec.states),
        ]

    def copy_in(self, pages: list[int], slots: list[int], copies: list[Array]) -> None:
        """From any store with the same spec and back end, whatever its teams."""
        self._pages[:, :, pages] = _by_slice(copies[0], self._pages.shape[1])
        for op, copy in zip(self.spec.states, copies[1:], strict=True):
            self._states_of(op)[:, slots] = _by_slice(copy, len(self._states))

    def _states_of(self, op: Recurrent) -> Array:
        floats, slices = self.spec.states[op], len(self._states)
        return self._states[:, :, 4 * floats.start // slices : 4 * floats.stop // slices]


def _by_row(sliced: Array) -> Array:
    *outer, slices, rows, size = sliced.shape
    return sliced.swapaxes(-3, -2).reshape(*outer, rows, slices * size)


def _by_slice(whole: Array, slices: int) -> Array:
    return whole.reshape(*whole.shape[:-1], slices, whole.shape[-1] // slices).swapaxes(-3, -2)
