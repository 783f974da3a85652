"""The angles of rotary position embeddings, fixed at start."""

import numpy as np
from numpy.typing import NDArray

from paddock.checkpoint.config import Rope


def rope_table(rope: Rope, head_size: int, positions: int) -> NDArray[np.float32]:
    """For each position, the cosines and then the sines of its angles."""
    frequencies = rope.theta ** -(np.arange(0, head_size, 2) / head_size)
    if rope.kind == "linear":
        frequencies /= rope.factor
    elif rope.kind == "llama3":
        turns = rope.original_context * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope.low_turns, rope.high_turns], [0, 1])
        frequencies *= kept + (1 - kept) / rope.factor
    # Angles are rounded to f32, as in training. The rest is f64, so that the table does not
    # depend on which of numpy's f32 routines this CPU gets.
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))
    table = np.empty((positions, head_size), np.float32)
    table[:, : head_size // 2] = np.cos(angles, dtype=np.float64)
    table[:, head_size // 2 :] = np.sin(angles, dtype=np.float64)
    return table
