"""The operations in plain torch: the kernels' readable twin, and `--backend torch`.

Weights and the cache are rounded as the kernels round them, but activations are not quantized,
and all arithmetic is in f32.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from paddock.checkpoint.sizes import vocabulary_format
from paddock.checkpoint.tensors import StoredTensor
from paddock.proto import worker_pb2 as pb
from paddock.worker._kernels import Runtime
from paddock.worker.ops.interface import Model, Segment
from paddock.worker.ops.native import pack
from paddock.worker.ops.stored import WeightReader

Layer = Callable[[Tensor], Tensor]

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_F16_MAX = torch.finfo(torch.float16).max


class Batch:
    """The step's tokens, and where each segment's context lies in a layer's cache."""

    def __init__(self, tokens: Sequence[int], segments: Sequence[Segment], block_size: int) -> None:
        self.tokens = torch.tensor(tokens)
        self.lengths = [segment.tokens for segment in segments]
        self.context_slots: list[Tensor] = []
        positions, new_slots = [], []
        for first, count, blocks in segments:
            context = torch.arange(first + count)
            slots = torch.tensor(blocks)[context // block_size] * block_size + context % block_size
            self.context_slots.append(slots)
            positions.append(context[first:])
            new_slots.append(slots[first:])
        self.positions, self.new_slots = torch.cat(positions), torch.cat(new_slots)


class TorchCache:
    """Keys and values by slot and head. In int8, each head of each token has its own scale."""

    def __init__(self, form: str, slots: int, heads: int, head_size: int) -> None:
        self._values = torch.empty(slots, heads, head_size, dtype=_DTYPES.get(form, torch.int8))
        self._scales = torch.empty(slots, heads, 1) if form == "int8" else None

    def write(self, slots: Tensor, fresh: Tensor) -> None:
        if self._scales is not None:
            peaks = fresh.abs().amax(-1, keepdim=True)
            self._scales[slots] = peaks / 127
            fresh = (fresh * (torch.tensor(127.0) / peaks.clamp(min=1e-30))).round()
        elif self._values.dtype == torch.float16:
            fresh = fresh.clamp(-_F16_MAX, _F16_MAX)
        self._values[slots] = fresh.to(self._values.dtype)

    def read(self, slots: Tensor) -> Tensor:
        values = self._values[slots].float()
        return values if self._scales is None else values * self._scales[slots]


class TorchLinear:
    def __init__(self, ops: "TorchOps", weights: Tensor) -> None:
        self._ops = ops
        self._weights = weights

    def __call__(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        self._ops.progress += 1
        product = functional.linear(rows, self._weights)
        return product if residual is None else product + residual

    def embed(self) -> Tensor:
        return self._weights[self._ops.batch.tokens]


class TorchOps:
    batch: Batch

    def __init__(self, reader: WeightReader, load: pb.Load, threads: int) -> None:
        torch.set_num_threads(threads)
        self.load = load
        self.progress = 0
        self._reader = reader

    def linear(self, *parts: StoredTensor) -> TorchLinear:
        return TorchLinear(self, self._rounded(parts, self.load.weights))

    def vocabulary(self, table: StoredTensor) -> TorchLinear:
        return TorchLinear(self, self._rounded([table], vocabulary_format(self.load.weights)))

    def _rounded(self, parts: Sequence[StoredTensor], form: str) -> Tensor:
        if form in _DTYPES:
            weights = torch.cat([torch.from_numpy(self._reader.floats(part)) for part in parts])
            return weights.to(_DTYPES[form]).float()
        # The search for scales is part of the format, so the kernels' own is used.
        matrix = pack(Runtime("portable", [[]]), self._reader, parts, form)
        weights = torch.empty(matrix.outputs, matrix.inputs)
        matrix.unpack(weights.numpy())
        return weights

    def gated_linear(self, gate: StoredTensor, up: StoredTensor) -> Layer:
        gating, lifting = self.linear(gate), self.linear(up)
        return lambda rows: functional.silu(gating(rows)) * lifting(rows)

    def rms_norm(self, gain: StoredTensor, epsilon: float) -> Layer:
        gains = torch.from_numpy(self._reader.floats(gain))
        return lambda rows: rows * (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gains

    def rotary(self, table: NDArray[np.float32], heads: int) -> Layer:
        turns, width = torch.from_numpy(table), heads * table.shape[1]

        def rotate(rows: Tensor) -> Tensor:
            cos, sin = turns[self.batch.positions, None].chunk(2, dim=-1)
            low, high = rows[:, :width].reshape(len(rows), heads, -1).chunk(2, dim=-1)
            turned = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
            return torch.cat([turned.flatten(1), rows[:, width:]], dim=-1)

        return rotate

    def attention(
        self,
        kv_heads: int,
        head_size: int,
        scale: float,
        window: int = 0,
        slopes: Sequence[float] = (),
    ) -> Layer:
        slots = self.load.blocks * self.load.block_size
        cache = TorchCache(self.load.kv_format, slots, 2 * kv_heads, head_size)
        head_slopes = torch.tensor(slopes or [0.0])[:, None, None]

        def attend_segment(queries: Tensor, context_slots: Tensor) -> Tensor:
            self.progress += 1
            keys, values = cache.read(context_slots).transpose(0, 1).chunk(2)
            context = torch.arange(len(context_slots))
            age = context[-len(queries) :, None] - context
            visible = (age >= 0) & (age < (window or len(context)))
            bias = torch.where(visible, -head_slopes * age, -torch.inf)
            mixed = functional.scaled_dot_product_attention(
                queries.transpose(0, 1), keys, values, bias, scale=scale, enable_gqa=True
            )
            return mixed.transpose(0, 1).flatten(1)

        def attend(qkv: Tensor) -> Tensor:
            heads = qkv.reshape(len(qkv), -1, head_size)
            queries, fresh = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads :]
            cache.write(self.batch.new_slots, fresh)
            by_segment = torch.split(queries, self.batch.lengths)
            return torch.cat(list(map(attend_segment, by_segment, self.batch.context_slots)))

        return attend


class TorchBackend:
    instruction_set = "torch"

    def __init__(self, ops: TorchOps, model: Model[Tensor]) -> None:
        self._ops = ops
        self._model = model
        self._results: tuple[Tensor, ...] = ()

    def forward(self, tokens: Sequence[int], segments: Sequence[Segment]) -> None:
        self._ops.batch = Batch(tokens, segments, self._ops.load.block_size)
        self._results = self._model.body()

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return self._model.head(*(result[list(rows)] for result in self._results)).numpy()

    def set_threads(self, thread_cpus: Sequence[Sequence[int]]) -> None:
        torch.set_num_threads(len(thread_cpus))

    def progress(self) -> int:
        return self._ops.progress
