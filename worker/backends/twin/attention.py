"""Paged attention in torch: a few padded calls for a whole step, on any device."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from paddock.models.graph.cache import CacheSpec
from paddock.models.graph.ops import Attention
from paddock.worker.backends.interface import Given, Picture, Segment
from paddock.worker.backends.twin.levels import LevelCache, Slots
from paddock.worker.cache.kv_store import KvStore

Indices = NDArray[np.int64]
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_F16_MAX = torch.finfo(torch.float16).max

# One call copies out this many slots, and masks this many pairs of a query and a slot, at the most.
# Only a single query with a longer context goes beyond.
_MOST_SLOTS, _MOST_PAIRS = 1 << 16, 1 << 22


class _Run(NamedTuple):
    """Consecutive queries of one sequence."""

    first_row: int
    tokens: int
    slots: Indices  # by position and group; its context ends with the last of them


class Bucket(NamedTuple):
    """Runs of about the same size. The shorter ones repeat their last query and their last slot."""

    rows: Tensor  # by run and query
    slots: Tensor  # by run, position and group of layers
    ages: Tensor  # by run, query and position: how far back that position is
    positions: Tensor  # by run and query
    ahead: Tensor  # likewise: how many later positions are in the same picture, or text


class Batch:
    """The step's tokens, and where their contexts lie in a layer's cache."""

    def __init__(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        given: Sequence[Given],
        spec: CacheSpec,
        device: torch.device,
        is_bidirectional: bool = False,
    ) -> None:
        self.segments, self.given = segments, given
        texts = []
        positions, axes, ahead, new_slots, row = [], [], [], [], 0
        alike = defaultdict[tuple[int, int], list[_Run]](list)
        size, windows = spec.block_size, np.array(spec.windows)[:, None]
        for segment in segments:
            first, count, tables = segment[:3]
            context = np.arange(first + count)
            pages = np.array([table[: -(-len(context) // size)] for table in tables])
            slots = pages[:, context // size] * size + context % size
            # A page that has left a window is another's by now, and may hold a NaN.
            slots = np.where((windows > 0) & (context <= first - windows), slots[:, [first]], slots)
            places, later = _in_pictures(context[first:], segment.pictures)
            if is_bidirectional:
                later = context[-1] - context[first:]
            texts.append((context[first:] >= segment.second_text) & (segment.second_text > 0))
            positions.append(context[first:])
            axes.append(np.c_[places, context[first:]] + segment.rope_offset)
            ahead.append(later)
            new_slots.append(slots[:, first:])
            most = max(1, _MOST_PAIRS // (first + count))
            for start in range(0, count, most):
                end = min(count, start + most)
                run = _Run(row + start, end - start, slots[:, : first + end + later[end - 1]].T)
                alike[run.tokens.bit_length(), len(run.slots).bit_length()].append(run)
            row += count

        def to_device(values: Sequence[int] | Indices) -> Tensor:
            return torch.tensor(values).to(device)

        self.tokens = to_device(tokens)
        self.positions = to_device(np.concatenate(positions))
        self.texts = to_device(np.concatenate(texts).astype(np.int64))  # 1 in the second of a pair
        # By row, its places in the ropes' tables: along three axes, and for a rope without any.
        self.axes = to_device(np.concatenate(axes))
        all_ahead = to_device(np.concatenate(ahead))
        self.new_slots = to_device(np.concatenate(new_slots, 1))
        self.buckets: list[Bucket] = []
        for runs in chain.from_iterable(map(_bounded, alike.values())):
            rows = to_device(_padded([run.first_row + np.arange(run.tokens) for run in runs]))
            seen = to_device(_padded([run.slots for run in runs]))
            back = torch.arange(seen.shape[1], device=device)
            ages = (self.positions[rows][..., None] - back).int()
            self.buckets.append(Bucket(rows, seen, ages, self.positions[rows], all_ahead[rows]))


def _in_pictures(positions: Indices, pictures: Sequence[Picture]) -> tuple[Indices, Indices]:
    """Each one's time, row and column; and how many later positions its picture has."""
    places, ahead, saved = np.repeat(positions[:, None], 3, 1), np.zeros_like(positions), 0
    for first, tokens, columns in pictures:
        within = positions - first
        is_in = (within >= 0) & (within < tokens)
        grid = np.stack([0 * within, within // columns, within % columns], 1)
        places[is_in], ahead[is_in] = first - saved + grid[is_in], tokens - 1 - within[is_in]
        saved += (own := tokens - max(columns, tokens // columns))
        places[within >= tokens] -= own
    return places, ahead


def _bounded(runs: list[_Run]) -> Iterator[list[_Run]]:
    tokens, context = max(run.tokens for run in runs), max(len(run.slots) for run in runs)
    most = max(1, min(_MOST_SLOTS, _MOST_PAIRS // tokens) // context)
    return (runs[start : start + most] for start in range(0, len(runs), most))


def _padded(lines: list[Indices]) -> Indices:
    """With real values, since a slot that was never written may hold a NaN, which no mask hides."""
    table = np.empty((len(lines), max(map(len, lines)), *lines[0].shape[1:]), np.int64)
    for padded, line in zip(table, lines, strict=True):
        padded[: len(line)], padded[len(line) :] = line, line[-1]
    return table


class _FloatCache:
    def __init__(
        self, pages: Tensor, kv_format: str, block_size: int, heads: int, head_size: int
    ) -> None:
        values = pages.view(DTYPES[kv_format])[:, : block_size * heads * head_size]
        self._values = torch.unflatten(values, 1, (block_size, heads, -1))

    def turn(self, heads: Tensor) -> Tensor:
        return heads

    turn_back = turn

    def write(self, slots: Slots, heads: Tensor) -> None:
        if self._values.dtype == torch.float16:
            heads = heads.clamp(-_F16_MAX, _F16_MAX)
        self._values[slots] = heads.to(self._values.dtype)

    def read(self, slots: Slots) -> Tensor:
        return self._values[slots]


class PagedAttention:
    """One layer's keys and values, by slot and head."""

    def __init__(
        self,
        op: Attention,
        sinks: Sequence[float],
        store: KvStore,
        dtype: torch.dtype,
        distance_biases: Tensor | None = None,
    ) -> None:
        """`dtype` is that of the products."""
        self._reach, self._distance_biases = op.reach, distance_biases
        spec, layer, [pages] = store.spec, op.cache, store.layer(op.cache).arrays
        self._kv_heads, self._head_size, self._window = layer.heads, layer.head_size, layer.window
        self._group, self._block_size = spec.places[layer].group, spec.block_size
        kind = _FloatCache if spec.format in DTYPES else LevelCache
        self._cache = kind(pages, spec.format, spec.block_size, 2 * layer.heads, layer.head_size)
        self._dtype, self._scale, self._mask = dtype, op.scale, op.mask
        self._slopes, self._sinks = (
            torch.tensor(given).to(pages.device).view(layer.heads, -1, 1, 1) if given else None
            for given in (op.slopes, sinks)
        )

    def __call__(self, batch: Batch, rows: Tensor, width: int) -> Tensor:
        """Beyond `width`, a row has keys and values to store."""
        heads, count = rows.reshape(len(rows), -1, self._head_size), width // self._head_size
        if width < rows.shape[1]:
            self._cache.write(self._place(batch.new_slots[self._group]), heads[:, count:])
        queries = self._cache.turn(heads[:, :count])
        mixed = queries.new_empty(queries.shape)
        for bucket in batch.buckets:
            mixed[bucket.rows] = self._attend(queries[bucket.rows], bucket)
        return self._cache.turn_back(mixed).flatten(1)

    def _place(self, slots: Tensor) -> Slots:
        return slots // self._block_size, slots % self._block_size

    def _attend(self, queries: Tensor, bucket: Bucket) -> Tensor:
        """The query heads of one KV head are laid end to end, so that it is not repeated."""
        runs, tokens, heads, size = queries.shape
        stored = self._cache.read(self._place(bucket.slots[..., self._group]))
        stored = stored.to(self._dtype).transpose(1, 2)

        ages = bucket.ages[:, None, None]  # then by KV head, and query head within it
        positions, ahead = (one[:, None, None, :, None] for one in (bucket.positions, bucket.ahead))
        visible = ages >= (-ahead if self._mask in ("pictures", "all") else 0)
        if self._reach:
            visible &= ages.abs() < self._reach
        if self._window:
            is_chunked = self._mask == "chunked"
            visible &= ages <= (positions % self._window if is_chunked else self._window - 1)
        bias = torch.where(visible, 0 if self._slopes is None else -self._slopes * ages, -torch.inf)
        if (table := self._distance_biases) is not None:
            bias = bias + table[:, table.shape[1] // 2 - bucket.ages].transpose(0, 1)[:, :, None]
        if self._sinks is not None:  # one more position, with zeros for key and value
            stored = functional.pad(stored, (0, 0, 0, 1))
            column = self._sinks.expand(runs, -1, -1, tokens, 1)
            bias = torch.cat([bias.expand(*column.shape[:-1], -1), column], dim=-1)
        bias = bias.to(self._dtype).expand(-1, -1, heads // self._kv_heads, -1, -1).flatten(2, 3)

        queries = queries.to(self._dtype).transpose(1, 2).reshape(runs, self._kv_heads, -1, size)
        keys, values = stored.chunk(2, dim=1)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, bias, scale=self._scale
        )
        return mixed.reshape(runs, heads, tokens, size).transpose(1, 2).float()
