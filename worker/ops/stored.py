"""Reads tensors from a checkpoint's files."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from paddock.checkpoint.tensors import StoredTensor


class WeightReader:
    """Maps one tensor at a time, so that loading never holds a second copy of the model."""

    def __init__(self, parameters: int, report: Callable[[float], None]) -> None:
        self._parameters = parameters
        self._report = report
        self._read = 0
        self._percent = 0

    def raw(self, tensor: StoredTensor) -> NDArray[np.uint8]:
        percent = min(100, 100 * self._read // self._parameters)
        if percent > self._percent:
            self._percent = percent
            self._report(percent / 100)
        self._read += math.prod(tensor.shape)
        return np.memmap(tensor.file, np.uint8, "r", tensor.offset, (tensor.length,))

    def floats(self, tensor: StoredTensor) -> NDArray[np.float32]:
        raw = np.asarray(self.raw(tensor))
        if tensor.format == "bf16":
            values = (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = raw.view("<f2" if tensor.format == "f16" else "<f4").astype(np.float32)
        return values.reshape(tensor.shape)
