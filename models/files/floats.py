"""Stored numbers as f32."""

import numpy as np
from numpy.typing import NDArray

from paddock.models.files.stored import EXPONENT_FORMATS

_NUMPY_TYPES = {"f16": "<f2", "f32": "<f4", "i32": "<i4", "i64": "<i8"}


def widen(data: bytes | NDArray[np.uint8], form: str) -> NDArray[np.float32]:
    raw = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
    if form in EXPONENT_FORMATS:
        return (raw.astype(np.uint32) << 23).view(np.float32)
    if form == "bf16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(_NUMPY_TYPES[form]).astype(np.float32)
