"""The layouts of quantized checkpoints. Here integers and zero points are centred on zero."""

import functools
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from paddock.contract.errors import PaddockError
from paddock.models.files.stored import VALUE_BITS, StoredTensor

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
_Number = TypeVar("_Number", bound=np.generic)

NO_GRID = np.empty(0, np.uint16)
# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def has_outputs_last(matrix: StoredTensor) -> bool:
    return matrix.format.startswith(("awq", "gptq"))


def by_output(matrix: StoredTensor, values: NDArray[_Number]) -> NDArray[_Number]:
    """Scales or zero points, as [output][group]."""
    if values.size == 1:
        return np.broadcast_to(values.reshape(1, 1), (matrix.shape[0], 1))
    if matrix.rows_a_scale > 1:
        return values.repeat(matrix.rows_a_scale, axis=0)[: matrix.shape[0]]
    return values.T if has_outputs_last(matrix) else values


def zero_points(matrix: StoredTensor, raw: Bytes) -> NDArray[np.int8]:
    assert matrix.zeros is not None
    outputs, bits = matrix.shape[0], VALUE_BITS[matrix.format]
    if matrix.format == "scaled8":
        return by_output(matrix, raw.view(np.int8).reshape(matrix.zeros.shape))
    words = raw.view("<u4").reshape(matrix.zeros.shape)
    zeros = _unpack(words if has_outputs_last(matrix) else words.T, matrix)[:, :outputs]
    zeros = (zeros + np.uint8(matrix.zero_shift)) & np.uint8(2**bits - 1)
    return (zeros - np.uint8(2 ** (bits - 1))).view(np.int8).T


def _unpack(words: NDArray[np.uint32], matrix: StoredTensor) -> Bytes:
    """Each row's words, as one integer after another."""
    values = np.ascontiguousarray(words).view(np.uint8)
    if VALUE_BITS[matrix.format] == 8:
        return values
    nibbles = np.stack([values & 15, values >> 4], axis=-1).reshape(len(words), -1, 8)
    return (nibbles[..., _AWQ_NIBBLES] if matrix.format == "awq" else nibbles).reshape(
        len(words), -1
    )


def dequantize(
    matrix: StoredTensor,
    raw: Bytes,
    scales: Floats,
    zeros: NDArray[np.int8] | None,
    groups: NDArray[np.int32] | None,
) -> Floats:
    """The slow way, for values that the kernels cannot hold as they are."""
    outputs, inputs = matrix.shape
    if groups is None:
        groups = np.arange(inputs, dtype=np.int32) // matrix.group_size
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise PaddockError(f"{matrix.file} is corrupt: a weight's group has no scale")
    if matrix.format == "fp8":
        return _e4m3_values()[raw.reshape(outputs, inputs)] * scales.take(groups, axis=1)
    if matrix.format == "scaled8":
        levels = raw.reshape(outputs, inputs) ^ np.uint8(128)
    elif matrix.format == "awq":
        levels = _unpack(raw.view("<u4").reshape(inputs, -1), matrix).T
    elif has_outputs_last(matrix):
        levels = _unpack(raw.view("<u4").reshape(-1, outputs).T, matrix)
    else:
        levels = _unpack(raw.view("<u4").reshape(outputs, -1), matrix)[:, :inputs]
    weights = levels.astype(np.float32, order="C")
    weights -= 2 ** (VALUE_BITS[matrix.format] - 1)
    if zeros is not None:
        weights -= zeros.take(groups, axis=1)
    weights *= scales.take(groups, axis=1)
    return weights


def _e4m3_values() -> Floats:
    """Moved into an f16's bits, each is 256 times too small."""
    codes = np.arange(256, dtype=np.uint16)
    halves = ((codes & 128) << 8 | (codes & 127) << 7).astype(np.uint16)
    return halves.view(np.float16).astype(np.float32) * np.float32(256)


@functools.cache
def gguf_grid(name: str) -> NDArray[np.uint16]:
    """The runs of levels that GGUF's smallest types index, as coded_blocks.h wants them."""
    if not name.startswith(("iq1", "iq2", "iq3")):
        return NO_GRID
    import gguf.quants

    kind = getattr(gguf.quants, name.upper())
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid).reshape(kind.grid_shape[0], -1, 4)
    places = np.array([0, 8, 4, 12]) + 2 * np.arange(ranks.shape[1])[:, None]
    return np.array((ranks << places).sum(axis=(1, 2)), np.uint16)
