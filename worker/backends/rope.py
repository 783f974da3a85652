"""The angles of rotary position embeddings, fixed at start."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from paddock.models.graph.ops import Rope

_POSITIONS_AT_ONCE = 4096


def rope_table(rope: Rope, head_size: int, positions: int) -> NDArray[np.float32]:
    """For each position, the cosines and then the sines of its angles."""
    if rope.long_divisors:
        short = replace(rope, long_divisors=())
        long = replace(short, divisors=rope.long_divisors)
        return np.concatenate(
            [rope_table(short, head_size, rope.long_offset), rope_table(long, head_size, positions)]
        )
    # Angles are rounded to f32, as in training. The rest is f64, so that the table does not
    # depend on which of numpy's f32 routines this CPU gets.
    frequencies = _frequencies(rope, rope.width(head_size)).astype(np.float32)
    table = np.empty((positions, 2, len(frequencies)), np.float32)
    for first in range(0, positions, _POSITIONS_AT_ONCE):
        rows = table[first : first + _POSITIONS_AT_ONCE]
        angles = np.outer(np.arange(first, first + len(rows), dtype=np.float32), frequencies)
        rows[:, 0] = np.cos(angles, dtype=np.float64) * rope.gain
        rows[:, 1] = np.sin(angles, dtype=np.float64) * rope.gain
    return table.reshape(positions, -1)


def _frequencies(rope: Rope, width: int) -> NDArray[np.float64]:
    pairs = np.arange(width // 2, dtype=np.float64)
    frequencies = rope.theta ** -(2 * pairs / width) / np.array(rope.divisors or 1)
    kept = np.zeros(len(pairs))  # how far each wave escapes the stretching
    if rope.kind == "llama3":
        turns = rope.original_context * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope.low_turns, rope.high_turns], [0, 1])
    elif rope.kind == "yarn":
        first, last = (
            width / 2 * math.log(rope.original_context / (2 * math.pi * turns), rope.theta)
            for turns in (rope.high_turns, rope.low_turns)
        )
        if rope.whole_ramp:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    elif rope.kind == "proportional":
        frequencies[int(rope.share * width // 2) :] = 0
    return np.asarray(frequencies * (kept + (1 - kept) / rope.factor), np.float64)
