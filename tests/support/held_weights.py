"""Matrices as the kernels hold them."""

import numpy as np

from paddock.models.files.layouts import Layout
from paddock.models.files.stored import StoredTensor
from paddock.models.files.tensors import TensorIndex
from paddock.models.graph.weights import Matrix, Weight
from paddock.worker._kernels import Runtime
from paddock.worker.backends.weights import WeightReader


def pack(runtime, tensor, weights=None):
    """A matrix, or several stacked."""
    parts = dict(enumerate([tensor] if isinstance(tensor, StoredTensor) else tensor))
    reader = WeightReader(TensorIndex({str(n): one for n, one in parts.items()}), 1, lambda _: None)
    named = tuple(Weight(str(n), one.shape) for n, one in parts.items())
    layout = Layout.of(weights) if weights else parts[0].own_layout
    return reader.pack(runtime, Matrix(named, layout=layout), 0)


def in_memory(tensor, weights=None, isa="auto"):
    matrix = pack(Runtime(isa, [[]]), tensor, weights)
    values = np.empty((matrix.outputs, matrix.inputs), np.float32)
    matrix.unpack(values)
    return values


def exact_inputs(rows, width, random):
    """No set rounds these: each run of 16 has one 127, beside a zero, and small whole numbers."""
    levels = random.integers(-7, 8, (rows, width))
    for row, own in enumerate(levels):
        for first in range(0, width, 16):
            at = first + (row + first // 8) % min(16, width - first)
            own[min(width - 1, at ^ 1)] = 0
            own[at] = random.choice([-127, 127])
    return (levels / 64).astype(np.float32)
