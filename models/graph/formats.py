"""Chooses the layout in which each matrix is held."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from paddock.models.files.layouts import Layout
from paddock.models.files.stored import FLOAT_FORMATS, StoredTensor
from paddock.models.files.tensors import TensorIndex
from paddock.models.graph import ops
from paddock.models.graph.graph import DraftHead, Graph, Node
from paddock.models.graph.layers import pointwise, side_by_side
from paddock.models.graph.weights import Matrix, Role, Weight

# What weights can be converted to.
_BY_WIDTH = ["int4", "int5", "int6", "int8", "f16", "bf16", "f32"]


def choose_formats(graph: Graph, tensors: TensorIndex, weights: str, as_stored: bool) -> Graph:
    """With `as_stored`, the checkpoint is quantized and each matrix keeps its own format."""
    rewrite = _Chooser(tensors, weights, as_stored).rewrite
    if encoder := graph.encoder:
        delicate = _Chooser(tensors, _widest(weights, "int8"), as_stored).rewrite
        encoder = encoder._replace(
            tower=encoder.tower.rewrite(delicate), connector=encoder.connector.rewrite(delicate)
        )
    if head := graph.head:
        rough = _RoughChooser(tensors, weights, as_stored).rewrite
        head = DraftHead(*(stage.rewrite(rough) for stage in head))
    body, features = graph.body.rewrite(rewrite), graph.features.rewrite(rewrite)
    return Graph(body, features, graph.logits and graph.logits.rewrite(rewrite), encoder, head)


def _widest(*formats: str) -> str:
    return max((form for form in formats if form in _BY_WIDTH), key=_BY_WIDTH.index)


class _Chooser:
    def __init__(self, tensors: TensorIndex, weights: str, as_stored: bool) -> None:
        self._tensors, self._weights, self._as_stored = tensors, weights, as_stored

    def rewrite(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        match op := node.op:
            case ops.Embed():
                op = ops.Embed(self._choose(op.table))
            case ops.GroupedLinear():
                op = ops.GroupedLinear(self._choose_grouped(op.matrix))
            case ops.Mixture():
                gate, *up = self._split(op.gate_up)
                op = replace(op, gate_up=gate, up=up[0] if up else None, down=self._choose(op.down))
            case ops.Linear():
                runs = self._split(op.matrix)
                if len(runs) > 1:
                    whole = _joined(op, runs, inputs[0])
                    return pointwise("add", whole, inputs[1]) if inputs[1:] else whole
                op = replace(op, matrix=runs[0])
        return Node(op, node.width, inputs)

    def _choose_grouped(self, matrix: Matrix) -> Matrix:
        """Scales that lie along its inputs are of no use once it is transposed or reordered."""
        chosen, [part] = self._choose(matrix), matrix.parts
        is_unpacked = part.is_transposed or chosen.has_order
        if self._as_stored and is_unpacked and chosen.layout.format not in FLOAT_FORMATS:
            chosen = replace(chosen, layout=Layout("f16"))
        return replace(chosen, has_order=False)

    def _split(self, matrix: Matrix) -> list[Matrix]:
        """A GGUF file may give values more bits than queries and keys, and GPTQ another order of
        inputs. Each keeps its own.
        """

        def kind(part: Weight) -> list[tuple[Layout, bytes]]:
            if claimed := self._claimed(part, matrix.role):
                return [(claimed, b"")]
            return [
                (self._layout(one, matrix.role)._replace(has_zero_points=False), one.order_key)
                for one in self._stored(part)
            ]

        runs = [tuple(run) for _, run in groupby(matrix.parts, kind)]
        is_gated = matrix.is_gated and len(runs) == 1
        return [self._choose(replace(matrix, parts=run, is_gated=is_gated)) for run in runs]

    def _choose(self, matrix: Matrix) -> Matrix:
        """One kernel reads all experts, so if theirs differ it takes a format that suits all."""
        stored = [tensor for part in matrix.parts for tensor in self._stored(part)]
        layouts = {self._layout(one, matrix.role) for one in stored}
        layouts = layouts or {
            self._claimed(matrix.parts[0], matrix.role) or self._layout(None, matrix.role)
        }
        if any(one.has_zero_points for one in layouts):
            layouts = {one._replace(has_zero_points=True) for one in layouts}
        if len(layouts) > 1:
            layouts = {Layout.of(_widest("int8", *(one.format for one in layouts)))}
        return replace(matrix, layout=layouts.pop(), has_order=any(one.order_key for one in stored))

    def _layout(self, tensor: StoredTensor | None, role: Role) -> Layout:
        if role == "exact" and self._weights not in FLOAT_FORMATS:
            return Layout("f32" if tensor is None or tensor.is_quantized else tensor.format)
        wanted = self._weights
        if role == "vocabulary":
            wanted = "int8" if self._as_stored else _widest(wanted, "int6")
        if tensor is None:
            return Layout.of(wanted)
        # Libraries leave these in floats as a matter of course, and a GGUF file by choice.
        is_left = role == "vocabulary" and not tensor.is_quantized and not self._tensors.is_gguf
        is_kept = (self._as_stored and not is_left) or tensor.own_layout.format == wanted
        return tensor.own_layout if is_kept else Layout.of(wanted)

    def _claimed(self, weight: Weight, role: Role) -> Layout | None:
        claims = self._tensors.claims
        if not (claims and claims.scheme and self._as_stored and role == "layer"):
            return None
        return claims.scheme.claim(weight.name) or Layout(claims.floats)

    def _stored(self, weight: Weight) -> Iterator[StoredTensor]:
        return (self._tensors[name] for name in weight.names) if self._tensors else iter(())


class _RoughChooser(_Chooser):
    """Guesses change no token, so a draft head's layer is rounded, unless all is to be in f32."""

    def _layout(self, tensor: StoredTensor | None, role: Role) -> Layout:
        layout = super()._layout(tensor, role)
        is_wide = layout.format in FLOAT_FORMATS and role == "layer" and self._weights != "f32"
        return Layout.of("int8") if is_wide else layout

    def _claimed(self, weight: Weight, role: Role) -> Layout | None:
        claimed = super()._claimed(weight, role)
        return Layout.of("int8") if claimed and claimed.format in FLOAT_FORMATS else claimed


def _joined(op: ops.Linear, runs: list[Matrix], rows: Node) -> Node:
    """What `op` gives, from a product with each run of its parts."""
    activations = (
        [op.activation, ops.NO_ACTIVATION] if op.matrix.is_gated else [op.activation] * len(runs)
    )
    results = tuple(
        Node(ops.Linear(run, activation), run.outputs, (rows,))
        for run, activation in zip(runs, activations, strict=True)
    )
    if op.matrix.is_gated:
        return pointwise("multiply", results[0], results[1])
    return side_by_side(*results)
