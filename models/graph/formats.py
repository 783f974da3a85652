"""Chooses the format in which each matrix is held."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from paddock.models.files.stored import FLOAT_FORMATS, StoredTensor
from paddock.models.files.tensors import TensorIndex
from paddock.models.graph import ops
from paddock.models.graph.graph import Graph, Node
from paddock.models.graph.layers import pointwise
from paddock.models.graph.weights import Matrix, Role, Weight

_BY_WIDTH = ["int4", "int8", "f16", "bf16", "f32"]


def choose_formats(graph: Graph, tensors: TensorIndex, weights: str, as_stored: bool) -> Graph:
    """With `as_stored`, the checkpoint is quantized and each matrix keeps its own format."""
    rewrite = _Chooser(tensors, weights, as_stored).rewrite
    if encoder := graph.encoder:
        delicate = _Chooser(tensors, _at_least_8_bits(weights), as_stored).rewrite
        encoder = encoder._replace(
            tower=encoder.tower.rewrite(delicate), connector=encoder.connector.rewrite(delicate)
        )
    logits = graph.logits and graph.logits.rewrite(rewrite)
    return Graph(graph.body.rewrite(rewrite), graph.features.rewrite(rewrite), logits, encoder)


def _at_least_8_bits(weights: str) -> str:
    return "int8" if weights == "int4" else weights


class _Chooser:
    def __init__(self, tensors: TensorIndex, weights: str, as_stored: bool) -> None:
        self._tensors, self._weights, self._as_stored = tensors, weights, as_stored

    def rewrite(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        match op := node.op:
            case ops.Embed():
                op = ops.Embed(self._choose(op.table))
            case ops.Mixture():
                op = replace(op, gate_up=self._choose(op.gate_up), down=self._choose(op.down))
            case ops.Linear():
                runs = [replace(op, matrix=self._choose(run)) for run in self._split(op.matrix)]
                if len(runs) > 1:
                    results = tuple(Node(run, run.matrix.outputs, inputs[:1]) for run in runs)
                    ranges = tuple((0, result.width) for result in results)
                    whole = Node(ops.Columns(ranges), node.width, results)
                    return pointwise("add", whole, inputs[1]) if inputs[1:] else whole
                [op] = runs
        return Node(op, node.width, inputs)

    def _split(self, matrix: Matrix) -> list[Matrix]:
        """A GGUF file may give values more bits than queries and keys, and GPTQ another order of
        inputs. Each keeps its own.
        """

        def kind(part: Weight) -> list[tuple[str, bytes]]:
            return [(self._format(one, matrix.role), one.order_key) for one in self._stored(part)]

        if matrix.is_gated:
            return [matrix]
        return [replace(matrix, parts=tuple(run)) for _, run in groupby(matrix.parts, kind)]

    def _choose(self, matrix: Matrix) -> Matrix:
        """One kernel reads all its parts, so it takes the widest of their formats."""
        stored = [tensor for part in matrix.parts for tensor in self._stored(part)]
        forms = {self._format(one, matrix.role) for one in stored} or {
            self._format(None, matrix.role)
        }
        form = max(forms, key=_BY_WIDTH.index)
        is_kept = form == "int4" and all(one.own_format == form for one in stored)
        return replace(
            matrix,
            format=form,
            has_offsets=is_kept and any(one.has_offsets for one in stored),
            has_order=any(one.order_key for one in stored),
        )

    def _format(self, tensor: StoredTensor | None, role: Role) -> str:
        if role == "exact" and self._weights not in FLOAT_FORMATS:
            return "f32" if tensor is None or tensor.is_quantized else tensor.format
        if tensor and self._as_stored:  # a layer that its makers left in floats stays in floats
            return "int8" if role == "vocabulary" and not tensor.is_quantized else tensor.own_format
        return _at_least_8_bits(self._weights) if role == "vocabulary" else self._weights

    def _stored(self, weight: Weight) -> Iterator[StoredTensor]:
        return (self._tensors[name] for name in weight.names) if self._tensors else iter(())
