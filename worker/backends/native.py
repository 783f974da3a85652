"""The back end of our C++ kernels."""

from collections.abc import Generator, Sequence
from dataclasses import replace

from paddock.affinity.placement import ThreadCpus
from paddock.contract.engine_config import EngineConfig
from paddock.models.graph import ops
from paddock.models.graph.cache import CacheSpec
from paddock.models.graph.graph import Graph, Stage, max_logit_rows
from paddock.models.graph.weights import Matrix
from paddock.worker._kernels import Adapter, Buffer, Runtime
from paddock.worker.backends.interface import Floats, Given, Segment
from paddock.worker.backends.lowering import Lowered, Lowering
from paddock.worker.backends.weights import WeightReader
from paddock.worker.cache.kv_store import KvStore
from paddock.worker.teams import pin_teams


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
        self._overlays, self._carried = dict(lowering.overlays), carried
        self._tail, [buffer] = lowering.lower(graph.features, carried)
        self._features = buffer.view()
        if graph.logits:
            scores = replace(graph.logits, rows=max_logit_rows(config.max_num_batched_tokens))
            self._scores, [buffer] = lowering.lower(scores, carried)
            self._logits = buffer.view()
        if graph.head:
            self._head, carried = lowering.lower(graph.head.body, [])
            self._handed, marks = lowering.overlays[0]
            marks[:] = 1
            self._guesses = lowering.lower(graph.head.guesses, carried)
        self._encoder: dict[Stage, tuple[list[Buffer], Lowered]] = {}
        for stage in graph.encoder_stages:
            sources = [Buffer(runtime, stage.rows, node.width) for node in stage.inputs]
            self._encoder[stage] = sources, lowering.lower(stage, sources)
        self._packed, self._adapter_format = lowering.packed, config.adapter_format
        self._adapters: Sequence[Adapter | None] = ()

    def forward(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        given: Sequence[Given] = (),
        adapters: Sequence[Adapter | None] = (),
    ) -> None:
        for first, rows in given:
            width = self._overlays[0][0].shape[1]
            for part in range(rows.shape[1] // width):
                values, marks = self._overlays[part]
                values[first : first + len(rows)] = rows[:, part * width : (part + 1) * width]
                marks[first : first + len(rows)] = 1
        self._adapters = adapters
        self._body.run(tokens, segments, adapters)
        for _, marks in self._overlays.values() if given else ():
            marks[: len(tokens)] = 0

    def logits(self, rows: Sequence[int]) -> Floats:
        self._scores.run(rows, (), self._adapters_of(rows))
        return self._logits[: len(rows)]

    def features(self, rows: Sequence[int]) -> Floats:
        self._tail.run(rows, (), self._adapters_of(rows))
        return self._features[: len(rows)]

    def handed_on(self) -> Floats:
        return self._carried[0].view()

    def forward_head(
        self, tokens: Sequence[int], segments: Sequence[Segment], rows: Floats
    ) -> None:
        self._handed[: len(rows)] = rows
        self._head.run(tokens, segments)

    def guesses(self, rows: Sequence[int]) -> list[Floats]:
        self._guesses.program.run(rows, ())
        return [result.view()[: len(rows)] for result in self._guesses.results]

    def encode(
        self, stage: Stage, inputs: Sequence[Floats], adapter: Adapter | None = None
    ) -> Generator[None, None, list[Floats]]:
        (sources, (program, results)), count = self._encoder[stage], len(inputs[0])
        for source, values in zip(sources, inputs, strict=True):
            source.view()[:count] = values
        rows, segments = list(range(count)), [Segment(0, count, [[0]])]
        for job in range(program.jobs):
            program.run(rows, segments, [adapter] * count if adapter else (), job, job + 1)
            yield
        return [result.view()[:count].copy() for result in results]

    def new_adapter(self) -> Adapter:
        return Adapter(self.runtime, self._adapter_format == "f32")

    def add_pair(
        self,
        adapter: Adapter,
        op: ops.Linear | ops.Embed,
        first_output: int,
        down: Floats,
        up: Floats,
        scale: float,
    ) -> None:
        if isinstance(op, ops.Embed):
            adapter.add_to_table(self._packed[op.table][0], down, up, scale)
        else:
            adapter.add(self._packed[op.matrix][0], first_output, down, up, scale)

    def set_threads(self, teams: Sequence[ThreadCpus]) -> None:
        pin_teams(self.runtime, teams)

    def progress(self) -> int:
        return self.runtime.progress

    def _adapters_of(self, rows: Sequence[int]) -> Sequence[Adapter | None]:
        return self._adapters and [self._adapters[row] for row in rows]
