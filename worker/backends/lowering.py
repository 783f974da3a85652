"""Lowers each stage of a graph to one program of our C++ kernels."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

import numpy as np

from paddock.contract.engine_config import EngineConfig
from paddock.models.graph import ops
from paddock.models.graph.cache import latent_bits, padded
from paddock.models.graph.graph import Node, Stage
from paddock.models.graph.ops import Rope
from paddock.models.graph.weights import Matrix, Vector, Weight
from paddock.worker import _kernels
from paddock.worker._kernels import (
    Buffer,
    KvCache,
    KvFormat,
    MaskKind,
    Pointwise,
    Program,
    RotaryShape,
    Runtime,
)
from paddock.worker.backends.distances import bias_table
from paddock.worker.backends.interface import Floats
from paddock.worker.backends.rope import rope_table
from paddock.worker.backends.weights import WeightReader
from paddock.worker.cache.kv_store import KvStore
from paddock.worker.cache.sharding import Sharding


class Lowered(NamedTuple):
    program: Program
    results: list[Buffer]


class Lowering:
    """Stages share their matrices, and layers the table of a rope."""

    def __init__(
        self, runtime: Runtime, reader: WeightReader, store: KvStore, config: EngineConfig
    ) -> None:
        self._runtime, self._reader, self._store, self._config = runtime, reader, store, config
        self.packed: dict[Matrix, list[_kernels.Matrix]] = {}
        self._ropes: dict[tuple[Rope, int], Buffer] = {}
        self._biases: dict[Weight, Buffer] = {}
        self._full_caches: dict[ops.FullAttention, KvCache] = {}
        # What an Overlay reads: a row for each of the step's, and a mark for those that count.
        self.overlays: dict[int, tuple[Floats, Floats]] = {}

    def pack(self, matrix: Matrix) -> list[_kernels.Matrix]:
        """One for each expert, or just one."""
        if matrix not in self.packed:
            self.packed[matrix] = self._reader.pack_all(self._runtime, matrix)
        return self.packed[matrix]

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
        match op:
            case ops.Input():
                program.gather(x[0], y)
            case ops.Constant():
                values = np.tile(self._reader.vector(op.values), (rows, 1))
                program.gather(self._constant(values), y)
            case ops.Lookup():
                program.gather(self._constant(self._reader.tensor(op.table)), y)
            case ops.EmbedPlaces():
                table = self._constant(self._reader.tensor(op.table)[op.first :])
                program.embed_places(table, op.by_text, y)
            case ops.Embed():
                program.embed(self.pack(op.table)[0], y)
            case ops.Overlay():
                given, marks = (Buffer(self._runtime, rows, width) for width in (y.width, 1))
                self.overlays[op.part] = given.view(), marks.view()
                program.overlay(x[0], given, marks, y)
            case ops.Linear():
                residual = x[1] if x[1:] else None
                program.linear(x[0], self.pack(op.matrix)[0], _native(op.activation), residual, y)
            case ops.GroupedLinear():
                program.grouped_linear(x[0], self.pack(op.matrix), y)
            case ops.Mixture():
                program.experts(x[0], x[-1], self._experts(op), x[1] if x[2:] else None, y)
            case ops.Attention(cache=layer):
                spec = self._store.spec
                shape = spec.block_size, layer.heads, layer.head_size, spec.places[layer].group
                slices, owners = self._store.layer(layer)
                cache = KvCache(slices, KvFormat[spec.format], *shape, owners)
                sinks, mask = self._list(op.sinks), MaskKind[op.mask]
                biases = self._distance_biases(op.distance_biases) if op.distance_biases else None
                window = layer.window or op.reach
                program.attention(x[0], cache, op.scale, window, op.slopes, sinks, y, mask, biases)
            case ops.FullAttention():
                cache = self._full_cache(op, rows)
                program.attention(x[0], cache, op.scale, 0, (), (), y, MaskKind.all)
            case ops.LatentAttention() | ops.Select() | ops.Summarize():
                self._emit_latent(program, op, x, y)
            case ops.Convolution() | ops.DeltaRule() | ops.StateSpace():
                self._emit_recurrent(program, op, x, y)
            case _:
                self._emit_row_wise(program, op, x, y)

    def _emit_row_wise(self, program: Program, op: ops.RowWise, x: list[Buffer], y: Buffer) -> None:
        reader = self._reader
        match op:
            case ops.Columns():
                program.columns([(None if n is None else x[n], a, b) for n, a, b in op.ranges], y)
            case ops.Pointwise():
                program.pointwise(Pointwise[op.kind], x[0], x[1], reader.scalar(op.constant), y)
            case ops.Norm():
                lines = [reader.vector(*op.gains), *map(reader.vector, filter(None, [op.shifts]))]
                program.norm(x[0], self._constant(np.stack(lines)), op.size, op.epsilon, y)
            case ops.Rotary():
                table = self._rope(op.rope, op.head_size - op.first) if op.rope else x[1]
                form = op.first, op.is_interleaved, op.is_inverse, op.lag
                shape = RotaryShape(op.heads, op.head_size, *form, op.rope.axes if op.rope else ())
                program.rotary(x[0], table, shape, y)
            case ops.PositionScale():
                program.scale_by_position(x[0], op.columns, op.strength, op.period, op.lead, y)
            case ops.BestScore():
                program.best_score(x[0], y)
            case ops.StreamShares():
                vectors = self._list(op.scales), self._list(op.biases)
                mixing = _kernels.StreamMixing(op.streams, op.turns, op.epsilon, *vectors)
                program.stream_shares(x[0], mixing, y)
            case ops.Blend():
                program.blend(x[0], op.first, x[1:], op.size, y)
            case _:
                assert_never(op)

    def _emit_latent(self, program: Program, op: ops.Latent, x: list[Buffer], y: Buffer) -> None:
        program.store(x[0], cache := self._latent_cache(op.cache))
        match op:
            case ops.LatentAttention():
                given, summaries = op.name(x), None
                if op.summaries and given.summaries:
                    program.store(given.summaries, summaries := self._latent_cache(op.summaries))
                queries, sinks = (given.value_queries, given.key_queries), self._list(op.sinks)
                program.latent_attention(
                    cache, summaries, *queries, given.selected, op.run, op.scale, sinks, y
                )
            case ops.Select():
                program.select(cache, x[1], x[2] if x[2:] else None, y)
            case ops.Summarize():
                biases = self._constant(self._reader.tensor(op.biases)) if op.biases else None
                program.summarize(cache, op.rate, biases, y)

    def _emit_recurrent(
        self, program: Program, op: ops.Recurrent, x: list[Buffer], y: Buffer
    ) -> None:
        reader, states = self._reader, self._store.states(op)
        match op:
            case ops.Convolution():
                program.convolve(x[0], self._constant(reader.taps(op)), *states, y)
            case ops.DeltaRule():
                rates, biases = reader.vector(op.decay_rates), reader.vector(op.decay_biases)
                decays = self._constant(np.stack([np.resize(rates, len(biases)), biases]))
                program.delta_rule(x[0], x[1], decays, op.heads, *states, y)
            case ops.StateSpace():
                lines = [reader.vector(one) for one in (op.decay_rates, op.step_biases, op.skips)]
                constants = self._constant(np.stack(lines))
                program.state_space(x[0], x[1], constants, op.heads, op.step_limits, *states, y)

    def _experts(self, op: ops.Mixture) -> _kernels.Experts:
        own, scoring = op.routing, _kernels.Scoring[op.routing.scoring]
        vectors, groups = (
            (self._list(own.scales), self._list(own.biases)),
            (own.groups, own.open_groups),
        )
        routing = _kernels.Routing(
            own.active, own.renormalize, scoring, *vectors, *groups, own.is_given
        )
        gate_up, up = self.pack(op.gate_up), self.pack(op.up) if op.up else []
        return _kernels.Experts(gate_up, self.pack(op.down), _native(op.activation), routing, up)

    def _rope(self, rope: Rope, size: int) -> Buffer:
        if (key := (rope, size)) not in self._ropes:
            self._ropes[key] = self._constant(rope_table(*key, self._config.max_model_len))
        return self._ropes[key]

    def _distance_biases(self, table: Weight) -> Buffer:
        if table not in self._biases:
            by_bucket = self._reader.tensor(table)
            self._biases[table] = self._constant(bias_table(by_bucket, self._config.max_model_len))
        return self._biases[table]

    def _latent_cache(self, layer: ops.LatentLayer) -> _kernels.LatentCache:
        spec, [pages] = self._store.spec, self._store.layer(layer).arrays
        form = layer.value_size, layer.key_size, latent_bits(spec.format)
        shape = spec.block_size, layer.heads, layer.rate, layer.window
        return _kernels.LatentCache(pages, *form, *shape, spec.places[layer].group)

    def _list(self, vector: Vector | None) -> list[float]:
        return self._reader.vector(vector).tolist() if vector else []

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
        buffer = Buffer(self._runtime, len(values), values.shape[1], is_constant=True)
        buffer.view()[:] = values
        return buffer


def _native(activation: ops.Activation) -> _kernels.Activation:
    kind, slope, limit = activation
    return _kernels.Activation(_kernels.ActivationKind[kind], slope, limit)
