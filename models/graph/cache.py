"""What a graph's layers keep for a sequence, and where in the cache's memory that lies."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from paddock.models.graph.graph import Graph
from paddock.models.graph.ops import (
    CachedLayer,
    Convolution,
    DeltaRule,
    KvLayer,
    LatentLayer,
    Recurrent,
    StateSpace,
)

# The kernels pad rows, and both sides of a matrix, to this many values.
SLAB = 64
# A recurrent model has room for this many states, and one more for so many tokens of its cache.
LEAST_STATES = 8
TOKENS_PER_STATE = 1024
_VALUE_BITS = {"f32": 32, "f16": 16, "bf16": 16, "int8": 8, "int4": 4}
# Each group costs every step a table for each sequence.
_MOST_GROUPS = 16


class KvPlace(NamedTuple):
    group: int
    column: int
    start: int  # within the column, in bytes
    end: int


@dataclass(frozen=True)
class CacheSpec:
    """Layers with the same window form groups, and each group has its own table of pages.

    A page holds one block of tokens for one group's layers. All pages are alike, so that one pool
    serves every group. The memory is by column and then by page, so a layer's blocks lie together.
    Outside the engine, room is counted in blocks, each of which is a page for every group.
    """

    format: str
    block_size: int
    windows: tuple[int, ...]  # of each group; 0 keeps all positions
    columns: int
    column_bytes: int
    places: dict[CachedLayer, KvPlace]
    states: dict[Recurrent, slice]  # each one's floats, among those of a slot
    state_floats: int

    @classmethod
    def of(cls, graph: Graph, kv_format: str, block_size: int) -> "CacheSpec":
        layers: list[CachedLayer] = [*graph.find(KvLayer), *graph.find(LatentLayer)]
        sizes = {one: _block_bytes(one, kv_format, block_size) for one in layers}
        column_bytes = max(sizes.values(), default=0)
        kinds = defaultdict[int, list[list[CachedLayer]]](list)
        for layer in sorted(layers, key=lambda one: one.window):
            columns = kinds[layer.window]
            if not columns or sum(sizes[one] for one in (*columns[-1], layer)) > column_bytes:
                columns.append([])
            columns[-1].append(layer)
        count = _columns_a_page({window: len(columns) for window, columns in kinds.items()})

        windows, places = list[int](), {}
        for window, columns in kinds.items():
            for index, column in enumerate(columns):
                windows += [] if index % count else [window]
                start = 0
                for layer in column:
                    end = start + sizes[layer]
                    places[layer], start = KvPlace(len(windows) - 1, index % count, start, end), end
        states, floats = dict[Recurrent, slice](), 0
        for op in [*graph.find(Convolution), *graph.find(DeltaRule), *graph.find(StateSpace)]:
            assert isinstance(op, Recurrent)
            states[op] = slice(floats, floats := floats + _state_floats(op))
        groups = tuple(windows or [0])
        return cls(kv_format, block_size, groups, count, column_bytes, places, states, floats)

    @property
    def block_bytes(self) -> int:
        """With its share of the states."""
        states = -(-4 * self.state_floats * self.block_size // TOKENS_PER_STATE)
        return len(self.windows) * self.page_bytes + states

    @property
    def page_bytes(self) -> int:
        return self.columns * self.column_bytes

    @property
    def most_readers(self) -> int:
        """The threads that bring a prefix into the cache. Each holds a page on its way."""
        return max(1, min(8, (32 << 20) // max(1, self.page_bytes)))

    def state_slots(self, blocks: int) -> int:
        return LEAST_STATES + blocks * self.block_size // TOKENS_PER_STATE if self.states else 0

    def pages_for(self, window: int, tokens: int, token_budget: int) -> int:
        """The most that a group with this window holds, on a sequence's way to so many tokens."""
        seen = min(tokens, window + token_budget - 2 + self.block_size) if window else tokens
        return -(-seen // self.block_size)

    def blocks_for(self, tokens: int, token_budget: int) -> int:
        pages = sum(self.pages_for(window, tokens, token_budget) for window in self.windows)
        return -(-pages // len(self.windows))

    def longest(self, blocks: int, token_budget: int, most: int) -> int:
        """The longest sequence, up to `most`, that so many blocks can hold."""
        lengths = range(1, most + 1)
        return bisect_right(lengths, blocks, key=lambda n: self.blocks_for(n, token_budget))


def window_blocks(window: int, block_size: int) -> int:
    """How many blocks before its own a token may see."""
    return -(-(window - 1) // block_size)


def restorable(is_present: Callable[[int], bool], blocks: int, span: int) -> int:
    """The longest prefix, of at most so many blocks, whose last `span` are all present."""
    index = blocks
    while index > max(0, blocks - span):
        index -= 1
        if not is_present(index):
            blocks = index
    return blocks


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def latent_bits(kv_format: str) -> int:
    """Of an entry's values. All heads read the same ones, so four would be too few."""
    return max(8, _VALUE_BITS[kv_format])


def entry_bytes(layer: LatentLayer, kv_format: str) -> int:
    """Two scales, a value and a key, as worker/kernels/latent_kernel.h says."""
    bits = latent_bits(kv_format)
    values, keys = padded(layer.value_size, 16), padded(layer.key_size, 16)
    return 8 + (values * bits + keys * max(16, bits)) // 8


def _block_bytes(layer: CachedLayer, kv_format: str, block_size: int) -> int:
    """Each head is padded to whole vectors of 16, and in integers has an f32 scale."""
    if isinstance(layer, LatentLayer):
        entries = layer.heads * -(-block_size // layer.rate)
        return padded(entries * entry_bytes(layer, kv_format), 64)
    bits = _VALUE_BITS[kv_format]
    head = padded(layer.head_size, 16) * bits // 8 + 4 * (bits < 16)
    return block_size * 2 * layer.heads * head


def state_parts(op: Recurrent) -> int:
    """Equal parts of its state, which do not depend on each other."""
    return -(-op.channels // 64) if isinstance(op, Convolution) else op.heads.value_heads


def _state_floats(op: Recurrent) -> int:
    if isinstance(op, Convolution):
        return (op.length - 1) * padded(op.channels, 64)
    return op.heads.value_heads * op.heads.key_size * padded(op.heads.value_size, 32)


def _columns_a_page(by_window: dict[int, int]) -> int:
    """A kind's last group may leave columns empty. This wastes least at four windows' length."""
    length = 4 * max(by_window, default=0) or 1

    def cost(count: int) -> tuple[bool, int, int]:
        groups = {window: -(-columns // count) for window, columns in by_window.items()}
        held = sum(number * count * (window or length) for window, number in groups.items())
        return sum(groups.values()) > _MOST_GROUPS, held, -count

    return min(range(1, max(by_window.values(), default=1) + 1), key=cost)
