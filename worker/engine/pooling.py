"""Makes a vector of a prompt: an embedding, or what a reranker needs."""

import numpy as np

from paddock.models.graph.graph import MAX_FEATURE_ROWS
from paddock.worker.backends.interface import Backend, Floats
from paddock.worker.engine.sequence import Pooling


def pool(
    backend: Backend, sequence: Pooling, start: int, end: int, first_row: int
) -> Floats | None:
    """Takes in a chunk of the last forward pass. Returns the vector once the prompt is complete."""
    kind, end_row = sequence.task.kind, first_row + end - start
    if kind == "mean":
        # After a preemption, some of the chunk may have been counted already.
        for row in range(first_row + sequence.summed - start, end_row, MAX_FEATURE_ROWS):
            # One row after another, so that no bit depends on where a chunk ends.
            for features in backend.features(range(row, min(row + MAX_FEATURE_ROWS, end_row))):
                sequence.feature_sum = sequence.feature_sum + features
        sequence.summed = max(sequence.summed, end)
    if end < len(sequence.tokens):
        return None
    if kind == "mean":
        return (sequence.feature_sum / end).astype(np.float32)
    if kind == "last":
        return np.array(backend.features([end_row - 1])[0])
    return backend.logits([end_row - 1])[0, list(sequence.task.outputs)]
