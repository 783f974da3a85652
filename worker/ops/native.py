"""The operations on our C++ kernels. Calling a layer records it; a step replays the record."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from paddock.checkpoint.tensors import StoredTensor
from paddock.proto import worker_pb2 as pb
from paddock.worker._kernels import Buffer, Format, KvCache, Matrix, Runtime
from paddock.worker.ops.interface import MAX_LOGIT_ROWS, Model, Segment
from paddock.worker.ops.recording import Node, build_program
from paddock.worker.ops.stored import WeightReader

Layer = Callable[[Node], Node]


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
        return self._pack(parts, gated=False)

    def gated_linear(self, gate: StoredTensor, up: StoredTensor) -> Layer:
        return self._pack([gate, up], gated=True)

    def rms_norm(self, gain: StoredTensor, epsilon: float) -> Layer:
        gains = self._constant(self._reader.floats(gain)[None])
        return lambda rows: Node(
            rows.width, (rows,), lambda p, x, y: p.rms_norm(x, gains, epsilon, y)
        )

    def rotary(self, table: NDArray[np.float32], heads: int) -> Layer:
        turns = self._constant(table)
        return lambda rows: Node(rows.width, (rows,), lambda p, x, y: p.rotary(x, turns, heads, y))

    def attention(self, kv_heads: int, head_size: int, scale: float) -> Layer:
        cache = KvCache(self.runtime, self._load.blocks, self._load.block_size, kv_heads, head_size)
        return lambda qkv: Node(
            qkv.width - 2 * kv_heads * head_size,
            (qkv,),
            lambda p, x, y: p.attention(x, cache, scale, y),
        )

    def _pack(self, parts: Sequence[StoredTensor], gated: bool) -> NativeLinear:
        stored = [(self._reader.raw(part), Format[part.format], part.shape[0]) for part in parts]
        packed = Format[self._load.weights]
        return NativeLinear(Matrix(self.runtime, stored, parts[0].shape[1], packed, gated))

    def _constant(self, values: NDArray[np.float32]) -> Buffer:
        buffer = Buffer(self.runtime, *values.shape)
        buffer.view()[:] = values
        return buffer


class NativeBackend:
    def __init__(self, ops: NativeOps, model: Model[Node], max_tokens: int) -> None:
        self._runtime = ops.runtime
        self.instruction_set = ops.runtime.instruction_set
        self._body, hidden = build_program(ops.runtime, model.hidden_states(), max_tokens)
        wanted = Node(hidden.width, (), lambda p, y: p.gather(hidden, y))
        self._head, logits = build_program(ops.runtime, model.logits(wanted), MAX_LOGIT_ROWS)
        self._logits = logits.view()

    def forward(self, tokens: Sequence[int], segments: Sequence[Segment]) -> None:
        self._body.run(tokens, segments)

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        self._head.run(rows, ())
        return self._logits[: len(rows)]

    def progress(self) -> int:
        return self._runtime.progress
