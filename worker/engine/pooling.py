"""Makes a vector of a prompt: an embedding, or what a reranker needs."""

from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice
from operator import itemgetter

import numpy as np

from paddock.models.graph.graph import MAX_FEATURE_ROWS
from paddock.worker.backends.interface import Backend, Floats
from paddock.worker.engine.sequence import Pooling

# A sequence, where its chunk starts and ends, and its first row in the last forward pass.
PooledChunk = tuple[Pooling, int, int, int]


def pool(backend: Backend, chunks: list[PooledChunk]) -> list[tuple[Pooling, Floats]]:
    """Returns the vectors of the prompts that are complete. All share each read of the weights."""
    states: list[tuple[Pooling, int]] = []
    scores: list[tuple[Pooling, int]] = []
    for sequence, start, end, first_row in chunks:
        needed = _needed(sequence, backend.graph.is_bidirectional)
        # After a preemption, some of the chunk may have been counted already.
        positions = range(max(start, needed.start, sequence.summed), min(end, needed.stop))
        rows = scores if sequence.task.kind == "logits" else states
        rows += ((sequence, first_row + position - start) for position in positions)
        sequence.summed = max(sequence.summed, end)
    for sequence, values in chain(_read(backend.features, states), _read(backend.logits, scores)):
        # One row after another, so that no bit depends on where a chunk ends.
        sequence.total = np.add.reduce(np.vstack([*sequence.total, values], dtype=np.float64))[None]
    return [
        (one, (one.total[0] / (end if one.task.kind == "mean" else 1)).astype(np.float32))
        for one, _, end, _ in chunks
        if end == len(one.tokens)
    ]


def _needed(sequence: Pooling, is_bidirectional: bool) -> range:
    kind, length = sequence.task.kind, len(sequence.tokens)
    if kind == "cls" or (kind == "logits" and is_bidirectional):
        return range(1)
    return range(0 if kind == "mean" else length - 1, length)


def _read(
    compute: Callable[[list[int]], Floats], rows: list[tuple[Pooling, int]]
) -> Iterator[tuple[Pooling, Floats]]:
    wanted = iter(rows)
    while piece := list(islice(wanted, MAX_FEATURE_ROWS)):
        values, first = compute([row for _, row in piece]), 0
        for sequence, own in groupby(piece, itemgetter(0)):
            part, outputs = values[first : (first := first + len(list(own)))], sequence.task.outputs
            yield sequence, part[:, list(outputs)] if outputs else part
