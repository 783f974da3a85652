"""Lowers each stage of a graph to one program of our C++ kernels."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import NamedTuple, assert_never

import numpy as np

from paddock.affinity.placement import ThreadCpus
from paddock.contract.engine_config import EngineConfig
from paddock.models.graph import ops
from paddock.models.graph.cache import CacheSpec, padded
from paddock.models.graph.graph import Graph, Node, Stage, max_logit_rows
from paddock.models.graph.ops import Rope
from paddock.models.graph.weights import Matrix
from paddock.worker import _kernels
from paddock.worker._kernels import Buffer, KvCache, KvFormat, Pointwise, Program, Runtime
from paddock.worker.backends.interface import Floats, Given, Segment
from paddock.worker.backends.rope import rope_table
from paddock.worker.backends.weights import WeightReader
from paddock.worker.cache.kv_store import KvStore
from paddock.worker.cache.sharding import Sharding
from paddock.worker.teams import pin_teams


class Lowered(NamedTuple):
    program: Program
    results: list[Buffer]


class NativeBackend:
    def __init__(
        self, graph: Graph, reader: WeightReader, config: EngineConfig, runtime: Runtime
    ) -> None:
        self.graph, self.runtime, self.instruction_set = graph, runtime, runtime.instruction_set
        spec = CacheSpec.of(graph, config.kv_format, config.block_size)
        self.store = KvStore(spec, config.blocks, runtime.allocate_cache, runtime.shares)
        lowering = Lowering(runtime, reader, self.store, config)
        # A tensor is mapped while it is packed, so the largest go first.
        for matrix in graph.find(Matrix):
            if matrix.role == "vocabulary":
                lowering.pack(matrix)
        self._body, carried = lowering.lower(graph.body, [])
        self._given, self._marks = lowering.given, lowering.marks
        self._tail, [buffer] = lowering.lower(graph.features, carried)
        self._features = buffer.view()
        if graph.logits:
            head = replace(graph.logits, rows=max_logit_rows(config.max_num_batched_tokens))
            self._head, [buffer] = lowering.lower(head, carried)
            self._logits = buffer.view()
        self._encoder: dict[Stage, tuple[Buffer, Lowered]] = {}
        for stage in graph.encoder_stages:
            [width] = [node.width for node in stage.nodes if isinstance(node.op, ops.Input)]
            source = Buffer(runtime, stage.rows, width)
            self._encoder[stage] = source, lowering.lower(stage, [source])

    def forward(
        self, tokens: Sequence[int], segments: Sequence[Segment], given: Sequence[Given] = ()
    ) -> None:
        for first, rows in given:
            self._given[first : first + len(rows)] = rows
            self._marks[first : first + len(rows)] = 1
        self._body.run(tokens, segments)
        if given:
            self._marks[: len(tokens)] = 0

    def logits(self, rows: Sequence[int]) -> Floats:
        self._head.run(rows, ())
        return self._logits[: len(rows)]

    def features(self, rows: Sequence[int]) -> Floats:
        self._tail.run(rows, ())
        return self._features[: len(rows)]

    def encode(self, stage: Stage, values: Floats) -> Generator[None, None, Floats]:
        source, (program, [result]) = self._encoder[stage]
        source.view()[:] = values
        rows, segments = list(range(stage.rows)), [Segment(0, stage.rows, [[0]])]
        for job in range(program.jobs):
            program.run(rows, segments, job, job + 1)
            yield
        return result.view().copy()

    def set_threads(self, teams: Sequence[ThreadCpus]) -> None:
        pin_teams(self.runtime, teams)

    def progress(self) -> int:
        return self.runtime.progress


class Lowering:
    """Stages share their matrices, and layers the table of a rope."""

    def __init__(
        self, runtime: Runtime, reader: WeightReader, store: KvStore, config: EngineConfig
    ) -> None:
        self._runtime, self._reader, self._store, self._config = runtime, reader, store, config
        self._packed: dict[Matrix, list[_kernels.Matrix]] = {}
        self._ropes: dict[tuple[Rope, int], Buffer] = {}
        self._full_caches: dict[ops.FullAttention, KvCache] = {}
        # What an Overlay reads: a row for each of the step's, and a mark for those that count.
        self.given: Floats = np.empty(0, np.float32)
        self.marks = self.given

    def pack(self, matrix: Matrix) -> list[_kernels.Matrix]:
        """One for each expert, or just one."""
        if matrix not in self._packed:
            self._packed[matrix] = self._reader.pack_all(self._runtime, matrix)
        return self._packed[matrix]

    def lower(self, stage: Stage, sources: Sequence[Buffer]) -> Lowered:
        """An Input takes, from one of `sources`, the rows that a run names."""
        rows = stage.rows or self._config.max_num_batched_tokens
        program, buffers = Program(self._runtime, rows), dict[Node, Buffer]()
        for node, owner in stage.buffers().items():
            buffers[node] = buffers.get(owner) or Buffer(self._runtime, rows, node.width)
            inputs = [buffers[source] for source in node.inputs]
            if isinstance(node.op, ops.Input):
                inputs = [sources[node.op.index]]
            self._emit(program, node.op, inputs, buffers[node], rows)
        return Lowered(program, [buffers[result] for result in stage.results])

    def _emit(self, program: Program, op: ops.Op, x: list[Buffer], y: Buffer, rows: int) -> None:
        reader, store = self._reader, self._store
        match op:
            case ops.Input():
                program.gather(x[0], y)
            case ops.Constant():
                program.gather(self._constant(reader.floats(reader.tensors[op.values.name])), y)
            case ops.Embed():
                program.embed(self.pack(op.table)[0], y)
            case ops.Overlay():
                given, marks = (Buffer(self._runtime, rows, width) for width in (y.width, 1))
                self.given, self.marks = given.view(), marks.view()
                program.overlay(x[0], given, marks, y)
            case ops.Columns():
                program.columns([(one, *part) for one, part in zip(x, op.ranges, strict=True)], y)
            case ops.Pointwise():
                program.pointwise(Pointwise[op.kind], x[0], x[1], reader.scalar(op.constant), y)
            case ops.Linear():
                residual = x[1] if x[1:] else None
                program.linear(x[0], self.pack(op.matrix)[0], _native(op.activation), residual, y)
            case ops.Mixture():
                program.experts(x[0], x[1], self._experts(op), x[2] if x[2:] else None, y)
            case ops.Norm():
                lines = [
                    reader.vector(*op.gains),
                    *([reader.vector(op.shifts)] if op.shifts else []),
                ]
                program.norm(x[0], self._constant(np.stack(lines)), op.size, op.epsilon, y)
            case ops.Rotary():
                if (key := (op.rope, op.head_size)) not in self._ropes:
                    self._ropes[key] = self._constant(rope_table(*key, self._config.max_model_len))
                program.rotary(x[0], self._ropes[key], op.heads, op.head_size, y)
            case ops.Attention(cache=layer):
                spec = store.spec
                shape = spec.block_size, layer.heads, layer.head_size, spec.places[layer].group
                slices, owners = store.layer(layer)
                cache = KvCache(slices, KvFormat[spec.format], *shape, owners)
                sinks = reader.vector(op.sinks).tolist() if op.sinks else []
                program.attention(x[0], cache, op.scale, layer.window, op.slopes, sinks, y)
            case ops.FullAttention():
                program.attention(x[0], self._full_cache(op, rows), op.scale, 0, (), (), y, False)
            case ops.Convolution():
                taps = self._constant(reader.floats(reader.tensors[op.taps.name])[:, 0].T)
                program.convolve(x[0], taps, *store.states(op), y)
            case ops.DeltaRule():
                decays = np.stack([reader.vector(op.decay_rates), reader.vector(op.decay_biases)])
                program.delta_rule(
                    x[0], x[1], self._constant(decays), op.heads, *store.states(op), y
                )
            case _:
                assert_never(op)

    def _experts(self, op: ops.Mixture) -> _kernels.Experts:
        gate_up, down = self.pack(op.gate_up), self.pack(op.down)
        scales = self._reader.vector(op.scales).tolist() if op.scales else []
        activation = _native(op.activation)
        up = self.pack(op.up) if op.up else []
        return _kernels.Experts(gate_up, down, activation, op.active, op.renormalize, scales, up)

    def _full_cache(self, op: ops.FullAttention, rows: int) -> KvCache:
        """One block, which each layer writes over."""
        if op not in self._full_caches:
            size = 8 * padded(rows, 16) * op.heads * padded(op.head_size, 16)
            slices, _, owners = Sharding.of_heads(op.heads, self._runtime.shares)
            block = self._runtime.allocate_cache(size, owners).reshape(slices, 1, -1)
            shape = padded(rows, 16), op.heads, op.head_size
            self._full_caches[op] = KvCache(list(block), KvFormat.f32, *shape, 0, owners)
        return self._full_caches[op]

    def _constant(self, values: Floats) -> Buffer:
        buffer = Buffer(self._runtime, *values.shape)
        buffer.view()[:] = values
        return buffer


def _native(activation: ops.Activation) -> _kernels.Activation:
    kind, slope, limit = activation
    return _kernels.Activation(_kernels.ActivationKind[kind], slope, limit)
