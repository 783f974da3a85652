"""What a family writes its layers with: names of tensors, and a function for each operation."""

from dataclasses import dataclass, replace

from paddock.models.files.tensors import TensorIndex
from paddock.models.graph import ops
from paddock.models.graph.cache import SLAB, padded
from paddock.models.graph.graph import Node
from paddock.models.graph.weights import Matrix, Role, Vector, Weight


@dataclass(frozen=True)
class Scope:
    """The tensors under one prefix; `scope / "mlp"` goes further in.

    Without any tensors, as when only config.json is at hand, a family names its usual ones.
    """

    tensors: TensorIndex
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def is_quantized(self, name: str) -> bool:
        return name in self and self.tensors[self.prefix + name].is_quantized

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors[self.prefix + name].shape

    def tensor(self, name: str, *shape: int) -> Weight:
        return Weight(self.prefix + name, shape)

    def stack(self, name: str, experts: int, *shape: int) -> Weight:
        return Weight(self.prefix + name, (experts, *shape), experts=experts)

    def matrix(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Weight:
        bias = self.tensor(f"{name}.bias", outputs) if biased else None
        return Weight(f"{self.prefix}{name}.weight", (outputs, inputs), bias)

    def each(
        self, name: str, experts: int, outputs: int, inputs: int, biased: bool = False
    ) -> Weight:
        """A matrix in each expert's own scope."""
        weight = (self / "{}").matrix(name, outputs, inputs, biased)
        return replace(
            weight, experts=experts, bias=weight.bias and replace(weight.bias, experts=experts)
        )

    def vector(self, name: str, size: int) -> Vector:
        return Vector(self.tensor(name, size), size)


def embed(table: Weight) -> Node:
    return Node(ops.Embed(Matrix((table,), "vocabulary")), table.inputs)


def linear(
    rows: Node,
    *parts: Weight,
    role: Role = "layer",
    activation: ops.Activation = ops.NO_ACTIVATION,
    residual: Node | None = None,
) -> Node:
    matrix = Matrix(parts, role)
    return Node(ops.Linear(matrix, activation), matrix.outputs, given(rows, residual))


def gated_linear(rows: Node, gate: Weight, up: Weight, activation: ops.Activation) -> Node:
    return Node(ops.Linear(Matrix((gate, up), is_gated=True), activation), up.outputs, (rows,))


def grouped_linear(rows: Node, weight: Weight) -> Node:
    """Each of its experts turns its own columns of a row into its own columns of the result."""
    count, inputs, outputs = weight.experts, weight.inputs, weight.outputs
    if gap := -inputs % SLAB:
        each = (((0, n * inputs, (n + 1) * inputs), (None, 0, gap)) for n in range(count))
        rows = _ranges(tuple(part for pair in each for part in pair), rows)
    stride = padded(outputs, SLAB)
    result = Node(ops.GroupedLinear(Matrix((weight,))), count * stride, (rows,))
    if stride == outputs:
        return result
    return _ranges(tuple((0, n * stride, n * stride + outputs) for n in range(count)), result)


def mixture(rows: Node, scores: Node, op: ops.Mixture, residual: Node | None = None) -> Node:
    groups, open_groups = op.routing.groups, op.routing.open_groups
    if op.experts % groups or open_groups > groups:
        raise ValueError(f"{op.experts} experts do not make {open_groups} of {groups} groups")
    if op.active > (most := op.experts // groups * open_groups):
        raise ValueError(f"{op.active} experts for each token are more than the {most}")
    # The scores come last, so that a row is routed as soon as it has them.
    return Node(op, rows.width, given(rows, residual, scores))


def experts(
    scope: Scope,
    count: int,
    hidden: int,
    inner: int,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> tuple[Matrix, Matrix]:
    """A mixture's matrices. A checkpoint has three tensors for each expert, or two for all."""
    if "gate_up_proj" in scope:
        shapes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
        # One of the two may be square.
        turns = any(scope.shape(name)[1:] == (b, a) != (a, b) for name, (a, b) in shapes.items())
        both, down = (
            replace(scope.stack(name, count, *shape[:: -1 if turns else 1]), is_transposed=turns)
            for name, shape in shapes.items()
        )
        gate, up = halves(both)
    else:
        gate, up = (scope.each(name, count, inner, hidden) for name in names[:2])
        down = scope.each(names[2], count, hidden, inner)
    return Matrix((gate, up), is_gated=True), Matrix((down,))


def halves(both: Weight) -> tuple[Weight, Weight]:
    half = both.outputs // 2
    return both.take(range(half)), both.take(range(half, 2 * half))


def ones(size: int, repeats: int = 1, value: float = 1) -> Vector:
    return Vector(None, size, offset=value, repeats=repeats)


def rms_norm(rows: Node, *gains: Vector, epsilon: float) -> Node:
    return Node(ops.Norm(gains, epsilon, gains[0].size), rows.width, (rows,))


def layer_norm(scope: Scope, rows: Node, epsilon: float) -> Node:
    gains, shifts = (scope.vector(name, rows.width) for name in ("weight", "bias"))
    return Node(ops.Norm((gains,), epsilon, rows.width, shifts), rows.width, (rows,))


def pointwise(
    kind: ops.PointwiseKind, a: Node, b: Node | None = None, constant: float | Vector = 1.0
) -> Node:
    return Node(ops.Pointwise(kind, constant), a.width, (a, b or a))


def columns(rows: Node, first: int, end: int) -> Node:
    return _ranges(((0, first, end),), rows)


def side_by_side(*parts: Node) -> Node:
    return _ranges(tuple((n, 0, part.width) for n, part in enumerate(parts)), *parts)


def attend_by_entries(op: ops.LatentAttention, qkv: Node, selected: Node | None = None) -> Node:
    """For queries, keys and values that lie as ordinary attention takes them."""
    cache = op.cache
    values = qkv.width - cache.heads * cache.value_size
    keys = values - cache.heads * cache.key_size
    entries = _ranges(((0, values, qkv.width), (0, keys, values)), qkv)
    width = keys // cache.key_size * cache.value_size
    return Node(op, width, given(entries, columns(qkv, 0, keys), selected))


def mean_of_streams(streams: Node, count: int) -> Node:
    size = streams.width // count
    total = columns(streams, 0, size)
    for first in range(size, streams.width, size):
        is_last = first + size == streams.width
        total = pointwise(
            "add", total, columns(streams, first, first + size), 1 / count if is_last else 1
        )
    return total


def apply(op: ops.Op, rows: Node, *others: Node) -> Node:
    """For an operation that keeps a row's width."""
    return Node(op, rows.width, (rows, *others))


def rotary(rows: Node, op: ops.Rotary) -> Node:
    assert op.rope is not None
    width = op.rope.width(size := op.head_size - op.first)
    lists = op.rope.divisors, op.rope.long_divisors, op.rope.axes
    if not 0 < width <= size or width % 2 or any(len(one) not in (0, width / 2) for one in lists):
        raise ValueError(f"the rope does not fit a head of {size}")
    return apply(op, rows)


def given(*nodes: Node | None) -> tuple[Node, ...]:
    return tuple(filter(None, nodes))


def _ranges(ranges: tuple[tuple[int | None, int, int], ...], *parts: Node) -> Node:
    return Node(ops.Columns(ranges), sum(end - first for _, first, end in ranges), parts)
