"""The operations on our C++ kernels. Calling a layer records it; a step replays the record."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from paddock.checkpoint.sizes import vocabulary_format
from paddock.checkpoint.tensors import StoredTensor
from paddock.proto import worker_pb2 as pb
from paddock.worker._kernels import Buffer, Format, KvCache, Matrix, Runtime
from paddock.worker.ops.interface import MAX_LOGIT_ROWS, Model, Segment
from paddock.worker.ops.recording import Node, build_program
from paddock.worker.ops.stored import WeightReader

Layer = Callable[[Node], Node]


def pack(
    runtime: Runtime,
    reader: WeightReader,
    parts: Sequence[StoredTensor],
    form: str,
    gated: bool = False,
) -> Matrix:
    stored = [(reader.raw(part), Format[part.format], part.shape[0]) for part in parts]
    return Matrix(runtime, stored, parts[0].shape[1], Format[form], gated)


def gathered(source: Buffer) -> Node:
    """The rows of `source` that a run names."""
    return Node(source.width, (), lambda p, y: p.gather(source, y))


class NativeLinear:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix

    def __call__(self, rows: Node, residual: Node | None = None) -> Node:
        matrix = self._matrix
        if residual is None:
            return Node(matrix.outputs, (rows,), lambda p, x, y: p.linear(x, matrix, None, y))
        return Node(matrix.outputs, (rows, residual), lambda p, x, r, y: p.linear(x, matrix, r, y))

    def embed(self) -> Node:
        return Node(self._matrix.inputs, (), lambda p, y: p.embed(self._matrix, y))


class NativeOps:
    def __init__(self, runtime: Runtime, reader: WeightReader, load: pb.Load) -> None:
        self.runtime = runtime
        self._reader = reader
        self._load = load

    def linear(self, *parts: StoredTensor) -> NativeLinear:
        return self._pack(parts, self._load.weights)

    def vocabulary(self, table: StoredTensor) -> NativeLinear:
        return self._pack([table], vocabulary_format(self._load.weights))

    def gated_linear(self, gate: StoredTensor, up: StoredTensor) -> Layer:
        return self._pack([gate, up], self._load.weights, gated=True)

    def rms_norm(self, gain: StoredTensor, epsilon: float) -> Layer:
        gains = self._constant(self._reader.floats(gain)[None])
        return lambda rows: Node(
            rows.width, (rows,), lambda p, x, y: p.rms_norm(x, gains, epsilon, y)
        )

    def rotary(self, table: NDArray[np.float32], heads: int) -> Layer:
        turns = self._constant(table)
        return lambda rows: Node(rows.width, (rows,), lambda p, x, y: p.rotary(x, turns, heads, y))

    def attention(
        self,
        kv_heads: int,
        head_size: int,
        scale: float,
        window: int = 0,
        slopes: Sequence[float] = (),
    ) -> Layer:
        load = self._load
        cache = KvCache(
            self.runtime, Format[load.kv_format], load.blocks, load.block_size, kv_heads, head_size
        )
        return lambda qkv: Node(
            qkv.width - 2 * kv_heads * head_size,
            (qkv,),
            lambda p, x, y: p.attention(x, cache, scale, window, slopes, y),
        )

    def _pack(self, parts: Sequence[StoredTensor], form: str, gated: bool = False) -> NativeLinear:
        return NativeLinear(pack(self.runtime, self._reader, parts, form, gated))

    def _constant(self, values: NDArray[np.float32]) -> Buffer:
        buffer = Buffer(self.runtime, *values.shape)
        buffer.view()[:] = values
        return buffer


class NativeBackend:
    def __init__(self, ops: NativeOps, model: Model[Node], max_tokens: int) -> None:
        self._runtime = ops.runtime
        self.instruction_set = ops.runtime.instruction_set
        self._body, results = build_program(ops.runtime, model.body(), max_tokens)
        head = model.head(*map(gathered, results))
        self._head, [logits] = build_program(ops.runtime, [head], MAX_LOGIT_ROWS)
        self._logits = logits.view()

    def forward(self, tokens: Sequence[int], segments: Sequence[Segment]) -> None:
        self._body.run(tokens, segments)

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        self._head.run(rows, ())
        return self._logits[: len(rows)]

    def set_threads(self, thread_cpus: Sequence[Sequence[int]]) -> None:
        self._runtime.reshape(thread_cpus)
        self._runtime.pin_caller()

    def progress(self) -> int:
        return self._runtime.progress
