"""The operations in plain torch: the kernels' readable twin, and `--backend torch`.

Weights and the cache are rounded as the kernels round them, but activations are not quantized,
and all arithmetic is in f32.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paddock.checkpoint.shape import DeltaShape, ExpertShape
from paddock.checkpoint.stored import StoredTensor
from paddock.proto import worker_pb2 as pb
from paddock.worker._kernels import Runtime
from paddock.worker.ops.interface import (
    NO_ACTIVATION,
    SILU,
    Activation,
    Attention,
    Expert,
    Floats,
    Mixture,
    Model,
    PointwiseKind,
    Segment,
)
from paddock.worker.ops.native import pack, shared_format
from paddock.worker.ops.stored import WeightReader

Layer = Callable[[Tensor], Tensor]

_POINTWISE: dict[PointwiseKind, Callable[[Tensor, Tensor, float], Tensor]] = {
    "add": lambda a, b, c: (a + b) * c,
    "multiply": lambda a, b, c: a * b,
    "sigmoid_gate": lambda a, b, c: a * b.sigmoid(),
    "silu_gate": lambda a, b, c: a * functional.silu(b),
    "scale": lambda a, b, c: a * c,
    "soft_cap": lambda a, b, c: (a / c).tanh() * c,
}
_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_F16_MAX = torch.finfo(torch.float16).max


class Batch:
    """The step's tokens, and where each segment's context lies in a layer's cache."""

    def __init__(self, tokens: Sequence[int], segments: Sequence[Segment], block_size: int) -> None:
        self.tokens = torch.tensor(tokens)
        self.segments = segments
        self.lengths = [segment.tokens for segment in segments]
        self.context_slots: list[Tensor] = []
        positions, new_slots = [], []
        for first, count, blocks, *_ in segments:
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


class TorchStates:
    """One recurrent layer's slots. `advance` takes a state and a token, and returns both anew."""

    def __init__(self, *shape: int) -> None:
        self._zeros = torch.zeros(shape)
        self._slots: dict[int, Tensor] = {}

    def run(self, batch: Batch, advance: Callable[[Tensor, int], tuple[Tensor, Tensor]]) -> Tensor:
        outputs: list[Tensor] = []
        for first, count, _, slot, restore, snapshots in batch.segments:
            state = self._slots[restore if restore >= 0 else slot] if first else self._zeros
            for position in range(first + 1, first + count + 1):
                state, output = advance(state, len(outputs))
                outputs.append(output)
                self._slots |= {copy: state for before, copy in snapshots if before == position}
            self._slots[slot] = state
        return torch.stack(outputs)


def _activate(activation: Activation, rows: Tensor) -> Tensor:
    if activation.kind == "gelu":
        return functional.gelu(rows, approximate="tanh")
    return functional.silu(rows) if activation.kind == "silu" else rows


class TorchLinear:
    def __init__(
        self, ops: "TorchOps", weights: Tensor, biases: Tensor, activation: Activation
    ) -> None:
        self._ops = ops
        self._weights, self._biases = weights, biases
        self._activation = activation

    def __call__(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        self._ops.progress += 1
        product = _activate(self._activation, functional.linear(rows, self._weights, self._biases))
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

    def floats(self, tensor: StoredTensor) -> Floats:
        return self._reader.floats(tensor)

    def linear(
        self, *parts: StoredTensor, activation: Activation = NO_ACTIVATION, exact: bool = False
    ) -> TorchLinear:
        role = "exact" if exact else "layer"
        forms = [self._reader.format_for(part, self.load.weights, role) for part in parts]
        return self._linear(parts, forms, activation)

    def vocabulary(self, table: StoredTensor) -> TorchLinear:
        form = self._reader.format_for(table, self.load.weights, "vocabulary")
        return self._linear([table], [form], NO_ACTIVATION)

    def _linear(
        self, parts: Sequence[StoredTensor], forms: Sequence[str], activation: Activation
    ) -> TorchLinear:
        biases = np.concatenate(list(map(self._reader.biases, parts)))
        weights = torch.cat(list(map(self._rounded, parts, forms)))
        return TorchLinear(self, weights, torch.from_numpy(biases), activation)

    def _rounded(self, part: StoredTensor, form: str) -> Tensor:
        if form in _DTYPES and not part.is_quantized and not part.is_transposed:
            return torch.from_numpy(self._reader.floats(part)).to(_DTYPES[form]).float()
        # The search for scales is part of the format, so the kernels' own is used.
        matrix = pack(Runtime("portable", [[]]), self._reader, [part], form)
        weights = torch.empty(matrix.outputs, matrix.inputs)
        matrix.unpack(weights.numpy())
        return weights

    def gated_linear(
        self, gate: StoredTensor, up: StoredTensor, activation: Activation = SILU
    ) -> Layer:
        form = shared_format(self._reader, [gate, up], self.load.weights)
        both = self._linear([gate, up], [form, form], NO_ACTIVATION)

        def apply(rows: Tensor) -> Tensor:
            gates, ups = both(rows).chunk(2, dim=-1)
            if activation.kind != "clamped":
                return _activate(activation, gates) * ups
            _, slope, limit = activation
            gates = gates.clamp(max=limit)
            return gates * (slope * gates).sigmoid() * (ups.clamp(-limit, limit) + 1)

        return apply

    def mixture(
        self,
        experts: Sequence[Expert],
        shape: ExpertShape,
        activation: Activation = SILU,
        scales: Sequence[float] = (),
    ) -> Mixture[Tensor]:
        layers = [
            (self.gated_linear(gate, up, activation), self.linear(down))
            for gate, up, down in experts
        ]
        factors = torch.tensor(scales or [1.0] * len(experts))

        def mix(rows: Tensor, scores: Tensor, residual: Tensor | None = None) -> Tensor:
            chosen = scores.argsort(dim=-1, descending=True, stable=True)[:, : shape.active]
            shares = scores.softmax(-1).gather(1, chosen)
            if shape.renormalize:
                shares = shares / shares.sum(-1, keepdim=True)
            total = torch.zeros_like(rows) if residual is None else residual.clone()
            for expert, (inward, outward) in enumerate(layers):
                users, ranks = torch.where(chosen == expert)
                weights = shares[users, ranks, None] * factors[expert]
                total[users] += weights * outward(inward(rows[users]))
            return total

        return mix

    def norm(
        self, gains: Floats, epsilon: float, size: int = 0, shifts: Floats | None = None
    ) -> Layer:
        width = len(gains)

        def normalize(rows: Tensor) -> Tensor:
            runs = rows[:, :width].reshape(len(rows), -1, size or width)
            if shifts is not None:
                runs = runs - runs.mean(-1, keepdim=True)
            runs = runs * (runs.square().mean(-1, keepdim=True) + epsilon).rsqrt()
            normed = runs.flatten(1) * torch.from_numpy(gains)
            if shifts is not None:
                normed += torch.from_numpy(shifts)
            return torch.cat([normed, rows[:, width:]], dim=-1)

        return normalize

    def rotary(self, table: Floats, head_size: int) -> Callable[[Tensor, int], Tensor]:
        turns, turning = torch.from_numpy(table), table.shape[1]

        def rotate(rows: Tensor, heads: int) -> Tensor:
            cos, sin = turns[self.batch.positions, None].chunk(2, dim=-1)
            by_head = rows[:, : heads * head_size].reshape(len(rows), heads, head_size)
            low, high = by_head[..., :turning].chunk(2, dim=-1)
            parts = [low * cos - high * sin, high * cos + low * sin, by_head[..., turning:]]
            return torch.cat([torch.cat(parts, -1).flatten(1), rows[:, heads * head_size :]], -1)

        return rotate

    def attention(
        self,
        kv_heads: int,
        head_size: int,
        scale: float,
        window: int = 0,
        slopes: Sequence[float] = (),
        sinks: Sequence[float] = (),
    ) -> Attention[Tensor]:
        slots = self.load.blocks * self.load.block_size
        cache = TorchCache(self.load.kv_format, slots, 2 * kv_heads, head_size)
        head_slopes = torch.tensor(slopes or [0.0])[:, None, None]

        def attend_segment(queries: Tensor, context_slots: Tensor) -> Tensor:
            self.progress += 1
            stored = cache.read(context_slots).transpose(0, 1)
            context = torch.arange(len(context_slots))
            age = context[-len(queries) :, None] - context
            visible = (age >= 0) & (age < (window or len(context)))
            bias = torch.where(visible, -head_slopes * age, -torch.inf)
            if sinks:  # one more position, whose key and value are zeros and whose bias is the sink
                stored = functional.pad(stored, (0, 0, 0, 1))
                column = torch.tensor(sinks)[:, None, None].expand(-1, len(queries), 1)
                bias = torch.cat([bias.expand(len(sinks), -1, -1), column], dim=-1)
            keys, values = stored.chunk(2)
            mixed = functional.scaled_dot_product_attention(
                queries.transpose(0, 1), keys, values, bias, scale=scale, enable_gqa=True
            )
            return mixed.transpose(0, 1).flatten(1)

        def attend(rows: Tensor, stores: bool = True) -> Tensor:
            queries = rows.reshape(len(rows), -1, head_size)
            if stores:
                cache.write(self.batch.new_slots, queries[:, -2 * kv_heads :])
                queries = queries[:, : -2 * kv_heads]
            by_segment = torch.split(queries, self.batch.lengths)
            return torch.cat(list(map(attend_segment, by_segment, self.batch.context_slots)))

        return attend

    def convolution(self, taps: Floats) -> Layer:
        weights, states = torch.tensor(taps), TorchStates(*taps.shape)

        def convolve(rows: Tensor) -> Tensor:
            def advance(recent: Tensor, row: int) -> tuple[Tensor, Tensor]:
                recent = torch.cat([recent[1:], rows[row, None]])
                return recent, functional.silu((recent * weights).sum(0))

            return states.run(self.batch, advance)

        return convolve

    def delta_rule(
        self, shape: DeltaShape, decay_rates: Floats, decay_biases: Floats
    ) -> Callable[[Tensor, Tensor], Tensor]:
        states = TorchStates(shape.value_heads, shape.key_size, shape.value_size)

        def apply(qkv: Tensor, gates: Tensor) -> Tensor:
            pairs = qkv[:, : -shape.value_width].reshape(len(qkv), 2, -1, 1, shape.key_size)
            pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            queries, keys = pairs.repeat_interleave(shape.value_heads // shape.key_heads, 2).unbind(
                1
            )
            values = qkv[:, -shape.value_width :].reshape(len(qkv), -1, 1, shape.value_size)
            writes, decays = gates.chunk(2, dim=-1)
            decays = functional.softplus(decays + torch.from_numpy(decay_biases))
            decays = (-torch.from_numpy(decay_rates) * decays).exp()

            def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
                state = state * decays[row, :, None, None]
                change = (values[row] - keys[row] @ state) * writes[row, :, None, None].sigmoid()
                state = state + keys[row].mT @ change
                return state, (queries[row] @ state).flatten() * shape.key_size**-0.5

            return states.run(self.batch, advance)

        return apply

    def columns(self, rows: Tensor, first: int, end: int) -> Tensor:
        return rows[:, first:end]

    def pointwise(
        self, kind: PointwiseKind, a: Tensor, b: Tensor | None = None, constant: float = 1.0
    ) -> Tensor:
        return _POINTWISE[kind](a, a if b is None else b, constant)


class TorchBackend:
    instruction_set = "torch"

    def __init__(self, ops: TorchOps, model: Model[Tensor]) -> None:
        self._ops = ops
        self._model = model
        self._results: tuple[Tensor, ...] = ()

    def forward(self, tokens: Sequence[int], segments: Sequence[Segment]) -> None:
        self._ops.batch = Batch(tokens, segments, self._ops.load.block_size)
        self._results = self._model.body()

    def logits(self, rows: Sequence[int]) -> Floats:
        logits = self._model.logits(torch.from_numpy(self.features(rows)))
        assert logits is not None
        return logits.numpy()

    def features(self, rows: Sequence[int]) -> Floats:
        return self._model.features(*(result[list(rows)] for result in self._results)).numpy()

    def set_threads(self, thread_cpus: Sequence[Sequence[int]]) -> None:
        torch.set_num_threads(len(thread_cpus))

    def progress(self) -> int:
        return self._ops.progress
