"""Latent and sparse attention, one sequence after another. What is not selected is masked."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from paddock.models.graph import ops
from paddock.models.graph.cache import entry_bytes, latent_bits, padded
from paddock.worker.backends.interface import Segment
from paddock.worker.backends.twin.attention import Batch
from paddock.worker.backends.twin.constants import Constants
from paddock.worker.cache.kv_store import KvStore

_LEVELS = {32: torch.float32, 16: torch.int16, 8: torch.int8}
# As in worker/kernels/math/latent/entries.h.
_LONGEST_LEVELS, _MOST_VALUE_LEVEL = 46000, 8191
# One call scores so many pairs of a token and an entry, unless one token has more.
_MOST_PAIRS = 1 << 18


class _Entries:
    """One layer's, by page, head and slot."""

    def __init__(self, layer: ops.LatentLayer, store: KvStore) -> None:
        spec, [pages] = store.spec, store.layer(layer).arrays
        self._layer, self._block_size = layer, spec.block_size
        self._group, bits = spec.places[layer].group, latent_bits(spec.format)
        shape = layer.heads, -(-spec.block_size // layer.rate), entry_bytes(layer, spec.format)
        whole = pages[:, : shape[0] * shape[1] * shape[2]].unflatten(1, shape)
        keys_at = 8 + padded(layer.value_size, 16) * bits // 8
        self._steps = whole[..., :8].view(torch.float32)
        self._parts = [
            whole[..., 8:keys_at].view(_LEVELS[bits])[..., : layer.value_size],
            whole[..., keys_at:].view(_LEVELS[max(16, bits)])[..., : layer.key_size],
        ]

    def write(self, batch: Batch, rows: Tensor) -> None:
        layer = self._layer
        ends_a_run = (batch.positions + 1) % layer.rate == 0
        pages, slots = self._place(batch.new_slots[self._group][ends_a_run])
        sizes = [layer.heads * layer.value_size, layer.heads * layer.key_size]
        for index, part in enumerate(torch.split(rows[ends_a_run], sizes, dim=-1)):
            if not part.numel():
                continue
            part, levels = part.reshape(len(part), layer.heads, -1), self._parts[index]
            steps = torch.ones_like(part[..., 0])
            if levels.dtype != torch.float32:
                most = min(torch.iinfo(levels.dtype).max, 2**15 if index else _MOST_VALUE_LEVEL)
                length = part.square().sum(-1).sqrt()
                steps = torch.maximum(part.abs().amax(-1) / most, length / _LONGEST_LEVELS)
                part = (part / steps.clamp(min=1e-30)[..., None]).round()
            self._steps[pages, :, slots, index] = steps
            levels[pages, :, slots] = part.to(levels.dtype)

    def read(self, segment: Segment, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Values and keys, by entry and head."""
        positions, size = (indices + 1) * self._layer.rate - 1, self._block_size
        table = torch.tensor(segment.tables[self._group]).to(indices.device)
        pages, slots = self._place(table[positions // size] * size + positions % size)
        steps = self._steps[pages, :, slots]
        values, keys = (
            part[pages, :, slots] * steps[..., index, None]
            for index, part in enumerate(self._parts)
        )
        return values, keys

    def _place(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots // self._block_size, slots % self._block_size // self._layer.rate


def lower(
    op: ops.Latent, width: int, store: KvStore, constants: Constants
) -> Callable[..., Tensor]:
    """The layer takes a Batch first."""
    cache = _Entries(op.cache, store)
    match op:
        case ops.LatentAttention():
            summaries = _Entries(op.summaries, store) if op.summaries else None
            sinks = constants.vector(op.sinks) if op.sinks else None
            return functools.partial(_attend, op, cache, summaries, sinks)
        case ops.Select():
            return functools.partial(_select, op, width, cache)
        case ops.Summarize():
            biases = constants.tensor(op.biases) if op.biases else None
            return functools.partial(_summarize, op, width, cache, biases)


def _pieces(batch: Batch) -> Iterator[tuple[Segment, slice, range]]:
    """Some of a segment's rows, and their positions."""
    row = 0
    for segment in batch.segments:
        first, end = segment.first_position, segment.first_position + segment.tokens
        most = max(1, _MOST_PAIRS // end)
        for start in range(first, end, most):
            positions = range(start, min(end, start + most))
            yield segment, slice(row, row := row + len(positions)), positions


def _chosen(selected: Tensor | None, counts: Tensor, entries: int) -> Tensor:
    """By row and entry. Each row has so many entries."""
    is_there = torch.arange(entries, device=counts.device) < counts
    if selected is None:
        return is_there
    marks = is_there.new_zeros(len(counts), entries + 1)
    return marks.scatter(1, selected.long().clamp(max=entries), True)[:, :-1] & is_there


def _attend(
    op: ops.LatentAttention,
    cache: _Entries,
    summaries: _Entries | None,
    sinks: Tensor | None,
    batch: Batch,
    *inputs: Tensor,
) -> Tensor:
    given, layer, results = op.name(inputs), op.cache, []
    cache.write(batch, given.entries)
    if summaries and given.summaries is not None:
        summaries.write(batch, given.summaries)
    arange = functools.partial(torch.arange, device=batch.positions.device)
    for segment, rows, positions in _pieces(batch):
        window, own = layer.window or positions.stop, batch.positions[rows, None]
        seen = arange(max(0, positions.start + 1 - window), positions.stop)
        visible, (values, keys) = (seen <= own) & (seen > own - window), cache.read(segment, seen)
        selected = None if given.selected is None else given.selected[rows]
        if summaries and op.summaries:
            count, counts = positions.stop // op.summaries.rate, (own + 1) // op.summaries.rate
            more = summaries.read(segment, arange(count))
            values, keys = torch.cat([values, more[0]]), torch.cat([keys, more[1]])
            visible = torch.cat([visible, _chosen(selected, counts, count)], -1)
        elif selected is not None:
            runs, counts = seen // op.run, (own + 1) // op.run
            visible &= _chosen(selected, counts, len(seen))[:, runs] | (runs >= counts)
        scores = sum(
            torch.einsum(
                "thgd,ehd->thge", queries[rows].view(len(own), layer.heads, -1, one.shape[-1]), one
            )
            for queries, one in ((given.value_queries, values), (given.key_queries, keys))
            if queries is not None
        )
        masked = torch.where(visible[:, None, None], scores * op.scale, -torch.inf)
        if sinks is not None:
            masked = torch.cat(
                [masked, sinks.view(layer.heads, -1, 1).expand(len(own), -1, -1, 1)], -1
            )
        weights = masked.softmax(-1)[..., : len(values)]
        results.append(torch.einsum("thge,ehd->thgd", weights, values).flatten(1))
    return torch.cat(results)


def _select(
    op: ops.Select,
    width: int,
    cache: _Entries,
    batch: Batch,
    keys: Tensor,
    queries: Tensor,
    weights: Tensor | None = None,
) -> Tensor:
    cache.write(batch, keys)
    selected = torch.arange(width, device=keys.device).repeat(len(keys), 1)
    for segment, rows, positions in _pieces(batch):
        if (count := positions.stop // op.cache.rate) <= width:
            continue
        stored = cache.read(segment, torch.arange(count, device=keys.device))[1][:, 0]
        scores = (queries[rows].view(len(positions), -1, op.cache.key_size) @ stored.T).relu()
        ratings = (scores if weights is None else scores * weights[rows, :, None]).sum(1)
        is_there = _chosen(None, (batch.positions[rows, None] + 1) // op.cache.rate, count)
        ranks = ratings.masked_fill(~is_there, -torch.inf).argsort(descending=True, stable=True)
        selected[rows] = ranks[:, :width].sort().values
    return selected.float()


def _summarize(
    op: ops.Summarize,
    width: int,
    cache: _Entries,
    biases: Tensor | None,
    batch: Batch,
    inputs: Tensor,
) -> Tensor:
    cache.write(batch, inputs)
    summaries, history = (
        inputs.new_zeros(len(inputs), width),
        op.cache.value_size // width * op.rate,
    )
    for segment, rows, positions in _pieces(batch):
        for last in positions[-(positions.start + 1) % op.rate :: op.rate]:
            run = torch.arange(max(0, last + 1 - history), last + 1, device=inputs.device)
            values, gates = (part[:, 0] for part in cache.read(segment, run))
            gates = gates if op.cache.key_size else torch.zeros_like(values)
            gates = gates if biases is None else gates + biases[run % op.rate]
            values, gates = (
                torch.cat([one[: -op.rate, :width], one[-op.rate :, -width:]])
                for one in (values, gates)
            )
            summaries[rows.start + last - positions.start] = (values * gates.softmax(0)).sum(0)
    return summaries
