"""A graph in plain torch: the kernels' readable twin, `--backend torch`, and the GPU's code.

Weights and the cache are rounded as the kernels round them, but activations are not quantized.
As a twin, all its arithmetic is in f32. On any other device, weights and products have 16 bits.
"""

import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paddock.affinity.placement import ThreadCpus
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.models.graph import ops
from paddock.models.graph.cache import SLAB, CacheSpec
from paddock.models.graph.graph import Graph, Node, Stage
from paddock.models.graph.weights import Matrix
from paddock.worker._kernels import Runtime
from paddock.worker.backends.distances import bias_table
from paddock.worker.backends.interface import Floats, Given, Segment
from paddock.worker.backends.twin import latent, recurrent, row_wise
from paddock.worker.backends.twin.adapters import AdaptedRows, Adapter
from paddock.worker.backends.twin.attention import DTYPES, Batch, PagedAttention
from paddock.worker.backends.twin.constants import Constants
from paddock.worker.backends.weights import WeightReader
from paddock.worker.cache.kv_store import KvStore

Layer = Callable[..., Tensor]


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
        self._reader, self._progress, self._context = reader, 0, config.max_model_len
        self._matrix = functools.cache(self._load)
        self._constants = Constants(reader, self.device, config.max_model_len)
        lower = functools.cache(self._lower)
        self._plans = {
            stage: [
                (one, owner, lower(one.op, one.width)) for one, owner in stage.buffers().items()
            ]
            for stage in graph.stages
        }
        self._results: list[Tensor] = []
        self._head_results: list[Tensor] = []
        self._adapters: Sequence[Adapter | None] = ()

    def forward(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        given: Sequence[Given] = (),
        adapters: Sequence[Adapter | None] = (),
    ) -> None:
        self.batch = Batch(
            tokens, segments, given, self.store.spec, self.device, self.graph.is_bidirectional
        )
        self._adapters = adapters
        self._results = self.run(self.graph.body, [], adapters)

    def logits(self, rows: Sequence[int]) -> Floats:
        assert self.graph.logits is not None
        return self._finish(self.graph.logits, self._results, rows, self._adapters)[0]

    def features(self, rows: Sequence[int]) -> Floats:
        return self._finish(self.graph.features, self._results, rows, self._adapters)[0]

    def handed_on(self) -> Floats:
        return self._results[0].cpu().numpy()

    def forward_head(
        self, tokens: Sequence[int], segments: Sequence[Segment], rows: Floats
    ) -> None:
        assert self.graph.head is not None
        self.batch = Batch(tokens, segments, [Given(0, rows)], self.store.spec, self.device)
        self._head_results = self.run(self.graph.head.body, [])

    def guesses(self, rows: Sequence[int]) -> list[Floats]:
        assert self.graph.head is not None
        return self._finish(self.graph.head.guesses, self._head_results, rows)

    def encode(
        self, stage: Stage, inputs: Sequence[Floats], adapter: Adapter | None = None
    ) -> Generator[None, None, list[Floats]]:
        results = self.run(stage, list(map(self._constants.of, inputs)), [adapter] * len(inputs[0]))
        yield
        return [result.cpu().numpy() for result in results]

    def new_adapter(self) -> Adapter:
        return Adapter()

    def add_pair(
        self,
        adapter: Adapter,
        op: ops.Linear | ops.Embed,
        first_output: int,
        down: Floats,
        up: Floats,
        scale: float,
    ) -> None:
        of = self._constants.of
        adapter.pairs[op].append((first_output, of(down), of(up * scale)))

    def set_threads(self, teams: Sequence[ThreadCpus]) -> None:
        torch.set_num_threads(sum(map(len, teams)))

    def progress(self) -> int:
        return self._progress

    def run(
        self, stage: Stage, sources: Sequence[Tensor], adapters: Sequence[Adapter | None] = ()
    ) -> list[Tensor]:
        """A result lives until another takes its buffer, as in the kernels."""
        self._adapted = AdaptedRows(adapters, self.device)
        owners: dict[Node, Node] = {}
        held: dict[Node, Tensor] = {}
        for node, owner, layer in self._plans[stage]:
            owners[node] = owner
            inputs = [held[owners[source]] for source in node.inputs]
            held[owner] = layer(sources) if isinstance(node.op, ops.Input) else layer(*inputs)
            self._progress += 1
        return [held[owners[result]] for result in stage.results]

    def _finish(
        self,
        stage: Stage,
        carried: list[Tensor],
        rows: Sequence[int],
        adapters: Sequence[Adapter | None] = (),
    ) -> list[Floats]:
        chosen = torch.tensor(list(rows)).to(self.device)
        own = adapters and [adapters[n] for n in rows]
        return [one.cpu().numpy() for one in self.run(stage, [one[chosen] for one in carried], own)]

    def _lower(self, op: ops.Op, width: int) -> Layer:
        match op:
            case ops.Input():
                return lambda sources: sources[op.index]
            case ops.Constant():
                values = self._constants.vector(op.values)[None]
                return lambda: values
            case ops.Lookup():
                values = self._constants.tensor(op.table)
                return lambda: values[self.batch.tokens]
            case ops.EmbedPlaces():
                values = self._constants.tensor(op.table)[op.first :]
                if op.by_text:
                    return lambda: values[self.batch.texts.clamp(max=len(values) - 1)]
                return lambda: values[self.batch.positions]
            case ops.Embed():
                table, _ = self._matrix(op.table, 0)
                return lambda: self._adapted.add_to(
                    table[self.batch.tokens].float(), op, self.batch.tokens
                )
            case ops.Overlay():
                return functools.partial(self._overlay, op.part)
            case ops.Linear():
                return self._linear(op.matrix, op.activation)
            case ops.GroupedLinear():
                return self._grouped_linear(op.matrix)
            case ops.Mixture():
                return self._mixture(op)
            case ops.Attention():
                sinks = self._reader.vector(op.sinks).tolist() if op.sinks else []
                biases = None
                if op.distance_biases:
                    by_bucket = self._reader.tensor(op.distance_biases)
                    biases = self._constants.of(bias_table(by_bucket, self._context))
                paged = PagedAttention(op, sinks, self.store, self._dtype, biases)
                return lambda rows: paged(self.batch, rows, width)
            case ops.FullAttention():
                return functools.partial(self._attend_fully, op)
            case ops.LatentAttention() | ops.Select() | ops.Summarize():
                layer = latent.lower(op, width, self.store, self._constants)
            case ops.Convolution() | ops.DeltaRule() | ops.StateSpace():
                layer = recurrent.lower(op, self.store, self._constants)
            case ops.Rotary(rope=None):
                return functools.partial(row_wise.rotate, op)
            case ops.Rotary() | ops.PositionScale():
                layer = row_wise.lower_positional(op, self._constants)
            case _:
                return row_wise.lower(op, self._constants)
        return lambda *inputs: layer(self.batch, *inputs)

    def _load(self, matrix: Matrix, expert: int) -> tuple[Tensor, Tensor]:
        reader, dtype = self._reader, torch.float32 if matrix.role == "exact" else self._dtype
        parts, rounded = [reader.tensors.matrix(part, expert) for part in matrix.parts], []
        for part in matrix.parts:
            # The search for scales is part of the format, so the kernels' own is used.
            alone = replace(matrix, parts=(part,), is_gated=False)
            rounded.append(torch.empty(part.outputs, part.inputs))
            reader.pack(Runtime("portable", [[]]), alone, expert).unpack(rounded[-1].numpy())
        biases = self._constants.of(np.concatenate(list(map(reader.biases, parts))))
        return torch.cat(rounded).to(self.device, dtype), biases.to(dtype)

    def _linear(
        self, matrix: Matrix, activation: ops.Activation, expert: int = 0, up: Matrix | None = None
    ) -> Layer:
        op, (weights, biases) = ops.Linear(matrix, activation), self._matrix(matrix, expert)
        if up:
            weights, biases = map(
                torch.cat, zip((weights, biases), self._load(up, expert), strict=True)
            )

        def apply(rows: Tensor, residual: Tensor | None = None) -> Tensor:
            product = functional.linear(rows.to(weights.dtype), weights, biases).float()
            product = self._adapted.add_to(product, op, rows)
            if matrix.is_gated or up:
                return row_wise.activate_gated(activation, *product.chunk(2, dim=-1))
            product = row_wise.ACTIVATIONS[activation.kind](product)
            return product if residual is None else product + residual

        return apply

    def _grouped_linear(self, matrix: Matrix) -> Layer:
        groups = range(matrix.parts[0].experts)
        weights = torch.stack([self._load(matrix, group)[0] for group in groups])

        def apply(rows: Tensor) -> Tensor:
            own = rows.view(len(rows), len(groups), -1)[..., : matrix.inputs].to(weights.dtype)
            product = torch.einsum("rgi,goi->rgo", own, weights).float()
            return functional.pad(product, (0, -matrix.outputs % SLAB)).flatten(1)

        return apply

    def _mixture(self, op: ops.Mixture) -> Layer:
        layers = [
            (
                self._linear(op.gate_up, op.activation, n, op.up),
                self._linear(op.down, ops.NO_ACTIVATION, n),
            )
            for n in range(op.experts)
        ]
        route = row_wise.router(op.routing, op.experts, self._constants)

        def mix(rows: Tensor, *others: Tensor) -> Tensor:
            chosen, shares = route(others[-1])
            total = others[0].clone() if others[1:] else torch.zeros_like(rows)
            # The one place where the host must wait for the device, to learn who gets which rows.
            experts = chosen.flatten().cpu()
            order = experts.argsort(stable=True).to(self.device)
            weights = shares.flatten()
            counts = experts.bincount(minlength=len(layers)).tolist()
            for (inward, outward), picks in zip(layers, torch.split(order, counts), strict=True):
                if len(picks):
                    users = picks // op.active
                    total.index_add_(0, users, weights[picks, None] * outward(inward(rows[users])))
            return total

        return mix

    def _attend_fully(self, op: ops.FullAttention, qkv: Tensor) -> Tensor:
        by_head = qkv.to(self._dtype).view(1, len(qkv), 3 * op.heads, -1).transpose(1, 2)
        queries, keys, values = by_head.chunk(3, dim=1)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, scale=op.scale)
        return mixed[0].transpose(0, 1).flatten(1).float()

    def _overlay(self, part: int, embedded: Tensor) -> Tensor:
        width = embedded.shape[1]
        for first, rows in self.batch.given:
            if (own := rows[:, part * width : (part + 1) * width]).size:
                embedded[first : first + len(rows)] = self._constants.of(own)
        return embedded
