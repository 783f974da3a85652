"""Packs scales that a checkpoint keeps apart into the headers of the kernels' blocks."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from paddock.models.files.layouts import BLOCK, Layout
from paddock.models.files.stored import StoredTensor

_Number = TypeVar("_Number", bound=np.generic)
Words = NDArray[np.uint32]


def listed(
    matrix: StoredTensor,
    layout: Layout,
    scales: NDArray[np.unsignedinteger],
    zeros: NDArray[np.int8] | None,
) -> Words:
    """From the bits of the scales, and any zero points, both as [output][group]."""
    fields = [_in_blocks(matrix, scales, layout.scales)]
    if layout.has_zero_points:
        zeros = np.zeros(scales.shape, np.int8) if zeros is None else zeros
        fields.append(_in_blocks(matrix, zeros, layout.scales))
    return np.concatenate(fields, axis=-1).reshape(len(scales), -1)


def of_four_bit_floats(matrix: StoredTensor, scales: NDArray[np.uint8], factor: float) -> Words:
    header = _in_blocks(matrix, scales.reshape(matrix.shape[0], -1), BLOCK // matrix.group_size)
    if matrix.format == "nvfp4":
        shared = np.full((*header.shape[:2], 1), factor, np.float32).view(np.uint32)
        header = np.concatenate([header, shared], axis=-1)
    return header.reshape(len(header), -1)


def _in_blocks(matrix: StoredTensor, values: NDArray[_Number], count: int) -> Words:
    """As [output][block][word], with `count` values in each block. Past the row they are zero."""
    outputs, inputs = len(values), matrix.shape[1]
    blocks = -(-inputs // BLOCK)
    if BLOCK // count != matrix.group_size:
        values = values[:, np.arange(0, inputs, BLOCK // count) // matrix.group_size]
    if (groups := values.shape[1]) < blocks * count:
        values = np.pad(values, ((0, 0), (0, blocks * count - groups)))
    if count * values.itemsize < 4:
        whole = np.ascontiguousarray(values).view(f"u{count * values.itemsize}")
        return whole.astype(np.uint32)[..., None]
    return np.ascontiguousarray(values).view(np.uint32).reshape(outputs, blocks, -1)
