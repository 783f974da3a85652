"""A model's config and graph. The planner needs no more, so it needs no weights."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from paddock.contract.errors import PaddockError
from paddock.models.config import Outer, parse_config
from paddock.models.families.base.decoder import Decoder
from paddock.models.files.held import AnyPath
from paddock.models.files.quantized.scheme import read_quantization
from paddock.models.files.schema import blaming
from paddock.models.files.small_files import read_json
from paddock.models.files.stored import FLOAT_FORMATS, INTEGER_FORMATS, StoredTensor
from paddock.models.files.tensors import Claims, TensorIndex
from paddock.models.graph import ops
from paddock.models.graph.formats import choose_formats
from paddock.models.graph.graph import Graph
from paddock.models.graph.layers import Scope
from paddock.models.graph.weights import Matrix, Weight


@dataclass(frozen=True)
class Model:
    config: Decoder
    tensors: TensorIndex  # empty if only config.json is at hand
    claimed_format: str  # by config.json

    @classmethod
    def from_config(cls, folder: AnyPath, sees: bool = True) -> "Model":
        stored = read_json(path := folder / "config.json")
        config, outer = parse_config(stored, path), Outer.parse(stored, path)
        config = config.model_copy(update={"sees": sees and config.sees})
        form = {"float16": "f16", "float32": "f32"}.get(str(outer.dtype), "bf16")
        scheme = read_quantization(folder)
        claims = Claims(form, scheme)
        model = cls(config, TensorIndex({}, claims=claims), scheme.format if scheme else form)
        with blaming(path):
            _ = model.graph
        return model

    def __getstate__(self) -> dict[str, object]:
        """A graph is too deep to pickle, and quick to build again."""
        return {key: value for key, value in vars(self).items() if not key.endswith("graph")}

    @cached_property
    def graph(self) -> Graph:
        return self.config.build(Scope(self.tensors))

    @cached_property
    def drafting_graph(self) -> Graph | None:
        """With its own draft head, if it has one that can be used."""
        with contextlib.suppress(PaddockError, ValueError):
            return self._build_drafting()
        return None

    def graph_in(self, weights: str, drafts: bool = False) -> Graph:
        """With the formats that its matrices have in memory under `--weights`."""
        as_stored = weights == self.stored_format and weights not in FLOAT_FORMATS
        graph = (self.drafting_graph if drafts else None) or self.graph
        return choose_formats(graph, self.tensors, weights, as_stored)

    def check_tensors(self, graph: Graph) -> None:
        whole_numbers = {op.table for op in graph.find(ops.Lookup)}
        for weight in graph.find(Weight):
            formats = INTEGER_FORMATS if weight in whole_numbers else FLOAT_FORMATS
            for name in weight.names:
                self.tensors.find(name, *weight.shape, formats=formats)

    def _build_drafting(self) -> Graph | None:
        if (graph := self.config.build_drafting(Scope(self.tensors))) and self.tensors:
            self.check_tensors(graph)
        return graph

    def head_notes(self) -> tuple[str, ...]:
        """A draft head only saves time, so a faulty one does not keep the model from serving."""
        try:
            _ = self.drafting_graph or self._build_drafting()
        except (PaddockError, ValueError) as error:
            return (f"the model's draft head is not used: {error}",)
        return ()

    @cached_property
    def context_length(self) -> int:
        """Qwen's instructions add YaRN, and leave the length as it was."""
        ropes = [rope for rope in self.graph.find(ops.Rope) if rope.kind == "yarn"]
        stretched = [min(int(rope.factor * rope.original_context), 2**31 - 1) for rope in ropes]
        return max([self.config.positions, *stretched])

    @cached_property
    def short_context(self) -> int:
        """With LongRoPE, a sequence that grows past this is computed again. Otherwise 0."""
        return max((rope.long_offset for rope in self.graph.find(ops.Rope)), default=0)

    @property
    def generates(self) -> bool:
        """False for a classifier, and for an embedding model that has no output layer."""
        return self.graph.logits is not None and not self.config.labels

    @property
    def outputs(self) -> int:
        """How many logits it has."""
        return self.graph.logits.results[0].width if self.graph.logits else 0

    @cached_property
    def reads_embeddings(self) -> bool:
        """False if its layers look tokens up again, so that embeddings cannot stand for them."""
        return len(self.graph.find(ops.Embed)) == 1 and not self.graph.find(ops.Lookup)

    @cached_property
    def is_quantized(self) -> bool:
        return any(tensor.is_quantized for tensor in self._matrices)

    @cached_property
    def stored_format(self) -> str:
        """The format in memory of most weights; or of most quantized ones, if there are any."""
        weights = Counter[str]()
        for tensor in self._matrices:
            if tensor.is_quantized == self.is_quantized:
                weights[tensor.own_layout.format] += tensor.size
        return max(weights, key=weights.__getitem__, default=self.claimed_format)

    def notes(self, weights: str) -> tuple[str, ...]:
        """What the operator should know about loading it in this format."""
        if not self.is_quantized:
            return ()
        if weights != self.stored_format:
            return (f"the checkpoint is quantized already, and is converted again to {weights}",)
        widened = {one.describe() for one in self._matrices if one.is_widened}
        forms = ", ".join(sorted(widened))
        return (f"weights stored as {forms} are widened to int8 in memory",) if forms else ()

    @property
    def _matrices(self) -> list[StoredTensor]:
        parts = [part for one in self.graph.find(Matrix) for part in one.parts if self.tensors]
        return [self.tensors[name] for name in {name for part in parts for name in part.names}]
