"""The C++ kernels. The headers in kernels/ explain each class."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    bf16 = 0
    f16 = 1
    f32 = 2
    int8 = 3
    int4 = 4

class LogitRules:
    def __init__(
        self,
        vocabulary: int,
        prompt: Sequence[int],
        repetition: float,
        frequency: float,
        presence: float,
        bias: Sequence[tuple[int, float]],
        stop_tokens: Sequence[int],
        min_tokens: int,
    ) -> None: ...
    def accept(self, token: int) -> None: ...
    def allow(self, mask: bytes) -> None: ...

class Runtime:
    def __init__(self, instruction_set: str, thread_cpus: Sequence[Sequence[int]]) -> None: ...
    @property
    def instruction_set(self) -> str: ...
    @property
    def progress(self) -> int: ...
    def pin_caller(self) -> None: ...
    def reshape(self, thread_cpus: Sequence[Sequence[int]]) -> None: ...
    def place(
        self,
        weights: Sequence[tuple[Sequence[int], int]],
        cache: Sequence[tuple[Sequence[int], int]],
    ) -> None: ...
    def sample(
        self,
        logits: NDArray[np.float32],
        requests: Sequence[tuple[float, int, float, float, float, int, int, LogitRules | None]],
    ) -> list[tuple[int, float, list[tuple[int, float]]]]: ...

class Matrix:
    def __init__(
        self,
        runtime: Runtime,
        parts: Sequence[tuple[NDArray[np.uint8], Format, int]],
        inputs: int,
        format: Format,
        gated: bool,
    ) -> None: ...
    def unpack(self, into: NDArray[np.float32]) -> None: ...
    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...

class KvCache:
    def __init__(
        self,
        runtime: Runtime,
        format: Format,
        blocks: int,
        block_size: int,
        heads: int,
        head_size: int,
    ) -> None: ...

class Buffer:
    def __init__(self, runtime: Runtime, rows: int, width: int) -> None: ...
    @property
    def width(self) -> int: ...
    def view(self) -> NDArray[np.float32]: ...

class Program:
    def __init__(self, runtime: Runtime, max_rows: int) -> None: ...
    def embed(self, table: Matrix, output: Buffer) -> None: ...
    def gather(self, source: Buffer, output: Buffer) -> None: ...
    def rms_norm(self, input: Buffer, gain: Buffer, epsilon: float, output: Buffer) -> None: ...
    def linear(
        self, input: Buffer, weights: Matrix, residual: Buffer | None, output: Buffer
    ) -> None: ...
    def rotary(self, input: Buffer, table: Buffer, heads: int, output: Buffer) -> None: ...
    def attention(
        self,
        qkv: Buffer,
        cache: KvCache,
        scale: float,
        window: int,
        slopes: Sequence[float],
        output: Buffer,
    ) -> None: ...
    def run(
        self, indices: Sequence[int], segments: Sequence[tuple[int, int, Sequence[int]]]
    ) -> None: ...
