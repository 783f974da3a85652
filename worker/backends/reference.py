"""A graph in plain torch: the kernels' readable twin, `--backend torch`, and the GPU's code.

Weights and the cache are rounded as the kernels round them, but activations are not quantized.
As a twin, all its arithmetic is in f32. On any other device, weights and products have 16 bits.
"""

import functools
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import assert_never

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paddock.affinity.placement import ThreadCpus
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.models.graph import ops
from paddock.models.graph.cache import CacheSpec
from paddock.models.graph.graph import Graph, Node, Stage
from paddock.models.graph.weights import Matrix, Weight
from paddock.worker._kernels import Runtime
from paddock.worker.backends.interface import Floats, Given, Segment
from paddock.worker.backends.rope import rope_table
from paddock.worker.backends.torch_attention import DTYPES, Batch, PagedAttention
from paddock.worker.backends.weights import WeightReader
from paddock.worker.cache.kv_store import KvStore

Layer = Callable[..., Tensor]
# Takes a state and the number of a row, and returns the new state and that row's output.
Advance = Callable[[Tensor, int], tuple[Tensor, Tensor]]
_POINTWISE: dict[ops.PointwiseKind, Callable[[float, Tensor, Tensor], Tensor]] = {
    "add": lambda c, a, b: (a + b) * c,
    "multiply": lambda c, a, b: a * b,
    "sigmoid_gate": lambda c, a, b: a * b.sigmoid(),
    "silu_gate": lambda c, a, b: a * functional.silu(b),
    "scale": lambda c, a, b: a * c,
    "soft_cap": lambda c, a, b: (a / c).tanh() * c,
}


class TorchBackend:
    batch: Batch

    def __init__(
        self, graph: Graph, reader: WeightReader, config: EngineConfig, threads: int
    ) -> None:
        torch.set_num_threads(threads)
        self.device, is_twin = torch.device(config.device), config.device == "cpu"
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise PaddockError(
                f"PyTorch {torch.__version__} cannot use this GPU: it was built without CUDA, "
                "or for a newer driver"
            )
        self.graph, self.instruction_set = graph, "cuda" if self.device.type == "cuda" else "torch"
        self.store = KvStore(
            CacheSpec.of(graph, config.kv_format, config.block_size),
            config.blocks,
            lambda size, _: torch.empty(size, dtype=torch.uint8, device=self.device),
        )
        self._dtype = torch.float32 if is_twin else DTYPES.get(config.weights, torch.bfloat16)
        self._reader, self._progress = reader, 0
        self._matrix = functools.cache(self._load)
        self._turns = functools.cache(
            lambda rope, size: self._constant(rope_table(rope, size, config.max_model_len))
        )
        lower = functools.cache(self._lower)
        self._plans = {
            stage: [
                (one, owner, lower(one.op, one.width)) for one, owner in stage.buffers().items()
            ]
            for stage in graph.stages
        }
        self._results: list[Tensor] = []

    def forward(
        self, tokens: Sequence[int], segments: Sequence[Segment], given: Sequence[Given] = ()
    ) -> None:
        self.batch = Batch(tokens, segments, given, self.store.spec, self.device)
        self._results = self.run(self.graph.body, [])

    def logits(self, rows: Sequence[int]) -> Floats:
        assert self.graph.logits is not None
        return self._finish(self.graph.logits, rows)

    def features(self, rows: Sequence[int]) -> Floats:
        return self._finish(self.graph.features, rows)

    def encode(self, stage: Stage, values: Floats) -> Generator[None, None, Floats]:
        [result] = self.run(stage, [self._constant(values)])
        yield
        return result.cpu().numpy()

    def set_threads(self, teams: Sequence[ThreadCpus]) -> None:
        torch.set_num_threads(sum(map(len, teams)))

    def progress(self) -> int:
        return self._progress

    def run(self, stage: Stage, sources: Sequence[Tensor]) -> list[Tensor]:
        """A result lives until another takes its buffer, as in the kernels."""
        owners: dict[Node, Node] = {}
        held: dict[Node, Tensor] = {}
        for node, owner, layer in self._plans[stage]:
            owners[node] = owner
            inputs = [held[owners[source]] for source in node.inputs]
            held[owner] = layer(sources) if isinstance(node.op, ops.Input) else layer(*inputs)
            self._progress += 1
        return [held[owners[result]] for result in stage.results]

    def _finish(self, stage: Stage, rows: Sequence[int]) -> Floats:
        chosen = torch.tensor(list(rows)).to(self.device)
        return self.run(stage, [result[chosen] for result in self._results])[0].cpu().numpy()

    def _lower(self, op: ops.Op, width: int) -> Layer:
        match op:
            case ops.Input():
                return lambda sources: sources[op.index]
            case ops.Constant():
                values = self._tensor(op.values)
                return lambda: values
            case ops.Embed():
                table, _ = self._matrix(op.table, 0)
                return lambda: table[self.batch.tokens].float()
            case ops.Overlay():
                return self._overlay
            case ops.Columns():
                parts = [slice(*one) for one in op.ranges]
                return lambda *x: torch.cat([a[:, b] for a, b in zip(x, parts, strict=True)], -1)
            case ops.Pointwise():
                return functools.partial(_POINTWISE[op.kind], self._reader.scalar(op.constant))
            case ops.Linear():
                return self._linear(op.matrix, op.activation)
            case ops.Mixture():
                return self._mixture(op)
            case ops.Norm():
                return self._norm(op)
            case ops.Rotary():
                return functools.partial(self._rotate, op, self._turns(op.rope, op.head_size))
            case ops.Attention():
                sinks = self._reader.vector(op.sinks).tolist() if op.sinks else []
                paged = PagedAttention(op, sinks, self.store, self._dtype)
                return lambda rows: paged(self.batch, rows, width)
            case ops.FullAttention():
                return functools.partial(self._attend_fully, op)
            case ops.Convolution():
                return self._convolution(op)
            case ops.DeltaRule():
                return self._delta_rule(op)
        assert_never(op)

    def _load(self, matrix: Matrix, expert: int) -> tuple[Tensor, Tensor]:
        reader, dtype = self._reader, torch.float32 if matrix.role == "exact" else self._dtype
        parts, rounded = [reader.tensors.matrix(part, expert) for part in matrix.parts], []
        for part, stored in zip(matrix.parts, parts, strict=True):
            # The search for scales is part of the format, so the kernels' own is used.
            alone = replace(matrix, parts=(part,), is_gated=False)
            rounded.append(torch.empty(stored.outputs, part.inputs))
            reader.pack(Runtime("portable", [[]]), alone, expert).unpack(rounded[-1].numpy())
        biases = self._constant(np.concatenate(list(map(reader.biases, parts))))
        return torch.cat(rounded).to(self.device, dtype), biases.to(dtype)

    def _linear(
        self, matrix: Matrix, activation: ops.Activation, expert: int = 0, up: Matrix | None = None
    ) -> Layer:
        weights, biases = self._matrix(matrix, expert)
        if up:
            weights, biases = map(
                torch.cat, zip((weights, biases), self._load(up, expert), strict=True)
            )
        kind, slope, limit = activation

        def activate(rows: Tensor) -> Tensor:
            if kind == "gelu":
                return functional.gelu(rows, approximate="tanh")
            return functional.silu(rows) if kind == "silu" else rows

        def apply(rows: Tensor, residual: Tensor | None = None) -> Tensor:
            product = functional.linear(rows.to(weights.dtype), weights, biases).float()
            if not matrix.is_gated and not up:
                return activate(product) if residual is None else activate(product) + residual
            gates, ups = product.chunk(2, dim=-1)
            if kind != "clamped":
                return activate(gates) * ups
            gates = gates.clamp(max=limit)
            return gates * (slope * gates).sigmoid() * (ups.clamp(-limit, limit) + 1)

        return apply

    def _mixture(self, op: ops.Mixture) -> Layer:
        layers = [
            (
                self._linear(op.gate_up, op.activation, n, op.up),
                self._linear(op.down, ops.NO_ACTIVATION, n),
            )
            for n in range(op.experts)
        ]
        scales = self._reader.vector(op.scales) if op.scales else np.ones(op.experts, np.float32)
        factors = self._constant(scales)

        def mix(rows: Tensor, scores: Tensor, residual: Tensor | None = None) -> Tensor:
            chosen = scores.argsort(dim=-1, descending=True, stable=True)[:, : op.active]
            shares = scores.softmax(-1).gather(1, chosen)
            if op.renormalize:
                shares = shares / shares.sum(-1, keepdim=True)
            total = torch.zeros_like(rows) if residual is None else residual.clone()
            # The one place where the host must wait for the device, to learn who gets which rows.
            experts = chosen.flatten().cpu()
            order = experts.argsort(stable=True).to(self.device)
            weights = (shares * factors[chosen]).flatten()
            counts = experts.bincount(minlength=len(layers)).tolist()
            for (inward, outward), picks in zip(layers, torch.split(order, counts), strict=True):
                if len(picks):
                    users = picks // op.active
                    total.index_add_(0, users, weights[picks, None] * outward(inward(rows[users])))
            return total

        return mix

    def _norm(self, op: ops.Norm) -> Layer:
        gains = self._constant(self._reader.vector(*op.gains))
        shifts = self._constant(self._reader.vector(op.shifts)) if op.shifts else None

        def normalize(rows: Tensor) -> Tensor:
            runs = rows[:, : len(gains)].reshape(len(rows), -1, op.size)
            if shifts is not None:
                runs = runs - runs.mean(-1, keepdim=True)
            runs = runs * (runs.square().mean(-1, keepdim=True) + op.epsilon).rsqrt()
            normed = runs.flatten(1) * gains
            if shifts is not None:
                normed += shifts
            return torch.cat([normed, rows[:, len(gains) :]], dim=-1)

        return normalize

    def _rotate(self, op: ops.Rotary, turns: Tensor, rows: Tensor) -> Tensor:
        width, turning = op.heads * op.head_size, turns.shape[1]
        cos, sin = turns[self.batch.positions, None].chunk(2, dim=-1)
        by_head = rows[:, :width].reshape(len(rows), op.heads, op.head_size)
        low, high = by_head[..., :turning].chunk(2, dim=-1)
        parts = [low * cos - high * sin, high * cos + low * sin, by_head[..., turning:]]
        return torch.cat([torch.cat(parts, -1).flatten(1), rows[:, width:]], -1)

    def _attend_fully(self, op: ops.FullAttention, qkv: Tensor) -> Tensor:
        by_head = qkv.to(self._dtype).view(1, len(qkv), 3 * op.heads, -1).transpose(1, 2)
        queries, keys, values = by_head.chunk(3, dim=1)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, scale=op.scale)
        return mixed[0].transpose(0, 1).flatten(1).float()

    def _convolution(self, op: ops.Convolution) -> Layer:
        taps = self._tensor(op.taps)[:, 0].T.contiguous()

        def convolve(rows: Tensor) -> Tensor:
            def advance(earlier: Tensor, row: int) -> tuple[Tensor, Tensor]:
                recent = torch.cat([earlier, rows[row, None]])
                return recent[1:], functional.silu((recent * taps).sum(0))

            return self._recur(op, (len(taps) - 1, taps.shape[1]), advance)

        return convolve

    def _delta_rule(self, op: ops.DeltaRule) -> Layer:
        key_heads, key_size, heads, size, in_turn = op.heads
        rates, biases = (
            self._constant(self._reader.vector(one)) for one in (op.decay_rates, op.decay_biases)
        )
        each = torch.arange(heads, device=self.device)
        its_key = each % key_heads if in_turn else each // (heads // key_heads)

        def apply(qkv: Tensor, gates: Tensor) -> Tensor:
            pairs = qkv[:, : -heads * size].reshape(len(qkv), 2, -1, 1, key_size)
            pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            queries, keys = pairs[:, :, its_key].unbind(1)
            values = qkv[:, -heads * size :].reshape(len(qkv), -1, 1, size)
            writes, decays = gates.chunk(2, dim=-1)
            decays = (-rates * functional.softplus(decays + biases)).exp()

            def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
                state = state * decays[row, :, None, None]
                change = (values[row] - keys[row] @ state) * writes[row, :, None, None].sigmoid()
                state = state + keys[row].mT @ change
                return state, (queries[row] @ state).flatten() * key_size**-0.5

            return self._recur(op, (heads, key_size, size), advance)

        return apply

    def _recur(self, op: ops.Recurrent, shape: tuple[int, ...], advance: Advance) -> Tensor:
        [whole] = self.store.states(op).arrays
        slots = whole.view(torch.float32)[:, : math.prod(shape)].unflatten(1, shape)
        outputs: list[Tensor] = []
        for first, count, _, slot, restore, snapshots in self.batch.segments:
            state = slots[restore if restore >= 0 else slot] if first else slots.new_zeros(shape)
            for position in range(first + 1, first + count + 1):
                state, output = advance(state, len(outputs))
                outputs.append(output)
                for copy in (copy for before, copy in snapshots if before == position):
                    slots[copy] = state
            slots[slot] = state
        return torch.stack(outputs)

    def _overlay(self, embedded: Tensor) -> Tensor:
        for first, rows in self.batch.given:
            embedded[first : first + len(rows)] = self._constant(rows)
        return embedded

    def _tensor(self, weight: Weight) -> Tensor:
        return self._constant(self._reader.floats(self._reader.tensors[weight.name]))

    def _constant(self, values: Floats) -> Tensor:
        return torch.tensor(values).to(self.device)
