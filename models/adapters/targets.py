"""Finds the operations of a graph that each of an adapter's pairs changes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from paddock.contract.errors import PaddockError
from paddock.models.adapters.adapter import Adapter
from paddock.models.files.schema import blaming
from paddock.models.files.tensors import possible_names
from paddock.models.graph import ops
from paddock.models.graph.cache import padded
from paddock.models.graph.graph import Graph
from paddock.models.graph.weights import Weight
from paddock.models.model import Model

# As the kernels pad them. A part may begin and end within a panel.
_RANK_GROUP, _LANES = 4, 16
_SIGHT = "visual.", "vision_", "embed_vision.", "multi_modal_projector."
_HEARING = "audio_tower.", "embed_audio."
_OUTPUT_LAYER = "lm_head.weight"


class Target(NamedTuple):
    op: ops.Linear | ops.Embed
    part: Weight
    first_output: int  # of the part, among all its matrix's parts'
    # Which of the pair's outputs and inputs it has, in its own order; or if empty, all.
    rows: Sequence[int] = ()
    columns: Sequence[int] = ()

    def size(self, rank: int) -> int:
        """In weights. A table's are f32, and count twice."""
        inputs, outputs = padded(self.part.inputs, _LANES), self.part.outputs + 2 * _LANES
        return padded(rank, _RANK_GROUP) * (inputs + outputs * (1 + isinstance(self.op, ops.Embed)))


class Targets:
    def __init__(self, model: Model, graph: Graph) -> None:
        self._model, self._config = model, model.config
        self._targets = defaultdict[tuple[str, bool], list[Target]](list)
        for op in graph.find(ops.Linear):
            first = 0
            for part in op.matrix.parts:
                self._targets[part.name, False].append(Target(op, part, first))
                first += part.outputs
        for embed in graph.find(ops.Embed):
            [part] = embed.table.parts
            self._targets[part.name, True].append(Target(embed, part, 0))
        grouped = graph.find(ops.GroupedLinear)
        self._grouped = {part.name for op in grouped for part in op.matrix.parts}

    def find(self, module: str, is_table: bool, outputs: int, inputs: int) -> list[Target]:
        """Raises ValueError if the pair cannot be applied. A table's inputs are its tokens."""
        if ".experts." in f"{module}.":
            raise ValueError(f"{module} is a routed expert's, and LoRA on those is not supported")
        for name in self._names(f"{module}.weight"):
            if name in self._grouped:
                raise ValueError(f"LoRA on {module} is not supported, since attention absorbs it")
            found = []
            for stored in self._config.stored_as(name):
                for target in self._targets.get((stored.name, is_table), ()):
                    whole = target.part.take(())
                    ours = stored.outputs or whole.outputs, whole.inputs
                    if (ours := ours[::-1] if is_table else ours) != (outputs, inputs):
                        raise ValueError(
                            f"{module} is {outputs} by {inputs}, but {ours[0]} by {ours[1]} in "
                            "the model; the adapter is for another base"
                        )
                    rows = target.part.rows
                    if stored.rows:
                        rows = [stored.rows[row] for row in rows] or stored.rows
                    found.append(target._replace(rows=rows, columns=stored.columns))
            if found:
                return found
        if self._is_unused(module):
            return []
        raise ValueError(f"the model has no linear layer {module} that LoRA can change")

    def size_of(self, adapter: Adapter) -> int:
        """In weights, as a worker holds them. It refuses an adapter that cannot be applied."""
        with blaming(adapter.folder):
            return sum(
                target.size(pair.rank)
                for pair in adapter.pairs
                for target in self.find(*pair[:2], pair.up.shape[0], pair.down.shape[1])
            )

    def check_copies(self, adapter: Adapter) -> None:
        """PEFT saves a copy of an embedding that has a pair. Any other tensor was trained."""
        tensors = self._model.tensors
        for name, tensor in adapter.others.items():
            ours = (tensors[one] for one in self._names(name) if one in tensors)
            if not any(map(tensor.has_values_of, ours)):
                raise PaddockError(
                    f"the adapter in {adapter.folder} has a whole {name[:200]} that is not the "
                    "model's, which is not supported; merge it into its base"
                )

    def size_at(self, rank: int) -> int:
        """Of an adapter on all linear layers but the output layer."""
        return sum(
            one.size(rank)
            for targets in self._targets.values()
            for one in targets
            if isinstance(one.op, ops.Linear) and one.op.matrix.role != "vocabulary"
        )

    def _names(self, name: str) -> list[str]:
        config = self._config
        for old, new in (*config.renamed_in_memory.items(), *config.renamed.items()):
            name = name.replace(old, new)
        names = possible_names(name, config.outer_tensors)
        if config.tie_word_embeddings and _OUTPUT_LAYER in names:
            return [f"model.{config.embedding_name}.weight"]
        return names

    def _is_unused(self, module: str) -> bool:
        """It is for a sense that the model is served without."""
        inner, config = module.removeprefix("model."), self._config
        is_for_sight = inner.startswith((*_SIGHT, *config.outer_tensors))
        return inner.startswith(_HEARING) or (is_for_sight and not config.sees)
