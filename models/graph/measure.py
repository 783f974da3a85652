"""The memory and the arithmetic that a graph takes, once its formats are chosen."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from paddock.models.graph import ops
from paddock.models.graph.cache import SLAB, padded
from paddock.models.graph.graph import Encoder, Graph, Node, Stage, max_logit_rows
from paddock.models.graph.weights import Matrix, Weight


class Sizes(NamedTuple):
    """In bytes."""

    weights: int
    per_token: int  # of a step: its activations
    per_token_and_team: int  # what each further team adds to that
    per_logit_row: int
    per_position: int  # of the context: the tables of the ropes
    fixed: int  # the other stages' activations, and small tensors

    def working(self, token_budget: int, context: int) -> int:
        step = token_budget * self.per_token + max_logit_rows(token_budget) * self.per_logit_row
        return self.fixed + step + context * self.per_position


def measure(graph: Graph) -> Sizes:
    tables = {(op.rope, op.head_size - op.first) for op in graph.find(ops.Rotary) if op.rope}
    fixed = sum(stage.rows * _row_bytes(stage) for stage in graph.stages)
    fixed += sum(_small_bytes(node) for stage in graph.stages for node in stage.nodes)
    fixed += sum(rope.long_offset * _floats(rope.width(size)) for rope, size in tables)
    for stage in graph.encoder_stages:  # their inputs, keys and values
        fixed += stage.rows * sum(map(_held_bytes, {one.op: one for one in stage.nodes}.values()))
    fixed += 4 * math.prod(graph.encoder.positions.shape) if graph.encoder else 0
    bodies = [graph.body, graph.head.body] if graph.head else [graph.body]
    return Sizes(
        weights=sum(matrix_bytes(one) * _copies(one) for one in graph.find(Matrix)),
        per_token=sum(map(_row_bytes, bodies)),
        per_token_and_team=sum(map(_rounded_bytes, bodies)),
        per_logit_row=_row_bytes(graph.logits) if graph.logits else 0,
        per_position=sum(_floats(rope.width(size)) for rope, size in tables),
        fixed=fixed,
    )


def matrix_bytes(matrix: Matrix) -> int:
    """Of one expert, if it has them."""
    outputs = padded(matrix.outputs, SLAB) * (1 + matrix.is_gated)
    biases = 4 * outputs * any(part.bias for part in matrix.parts)
    return outputs * matrix.layout.row_bytes(padded(matrix.inputs, SLAB)) + biases


def parameters(graph: Graph) -> int:
    """Of its matrices."""
    return sum(matrix.size * _copies(matrix) for matrix in graph.find(Matrix))


def products(*stages: Stage) -> int:
    """The multiplications for each row, but for those with a sequence's keys and values."""
    return _sum_used(stages, lambda matrix: matrix.size)


def encoder_products(encoder: Encoder, tokens: int) -> int:
    """For a tile that becomes so many."""
    patches, tower = tokens * encoder.merge**2, encoder.tower
    mixed = sum(node.width for node in tower.nodes if isinstance(node.op, ops.FullAttention))
    return patches * (products(tower) + 2 * patches * mixed) + tokens * products(encoder.connector)


def bytes_read(*stages: Stage) -> int:
    """The weights that one token goes through."""
    return _sum_used(stages, matrix_bytes)


def _sum_used(stages: tuple[Stage, ...], cost: Callable[[Matrix], int]) -> int:
    nodes = (node for stage in stages for node in stage.nodes)
    return sum(cost(matrix) * times for node in nodes for matrix, times in used_matrices(node))


def used_matrices(node: Node) -> list[tuple[Matrix, int]]:
    """The matrices that a row is multiplied by, and how often."""
    if isinstance(op := node.op, ops.Mixture):
        return [(matrix, op.active) for matrix in (op.gate_up, op.up, op.down) if matrix]
    return (
        [(op.matrix, _copies(op.matrix))] if isinstance(op, ops.Linear | ops.GroupedLinear) else []
    )


def _row_bytes(stage: Stage) -> int:
    """Its buffers, and the room that products and experts share."""
    experts = given = 0
    for node in stage.nodes:
        if isinstance(op := node.op, ops.Mixture):
            each = _floats(node.width) + _floats(op.down.inputs)
            experts = op.active * each + _floats(op.experts)
        elif isinstance(op, ops.Overlay):
            given += _floats(node.width) + _floats(1)
    buffers = sum(_floats(owner.width) for owner in set(stage.buffers().values()))
    return buffers + _rounded_bytes(stage) + experts + given


def _rounded_bytes(stage: Stage) -> int:
    """A product's input is read while the next one's is written. Each team has its own copy."""
    sizes = [0]
    for matrix, times in (used for node in stage.nodes for used in used_matrices(node)):
        size = -(-matrix.inputs // SLAB) * _rounded_slab(matrix)
        # Experts share a row of their input, unless each has an order of its own.
        rows = 1 if matrix.is_gated and not matrix.has_order else times
        sizes.append(size and rows * (padded(size, 64) | 64))  # an odd number of lines
    return max(map(sum, pairwise(sizes)), default=0)


def _rounded_slab(matrix: Matrix) -> int:
    """Of its input, in the widest form that any instruction set rounds it to."""
    if matrix.layout.format.startswith("int"):
        return 168 if matrix.layout.encoding == "q2_k" else 152
    return 0 if matrix.layout.format == "f32" else 128


def _held_bytes(node: Node) -> int:
    if isinstance(op := node.op, ops.FullAttention):
        return 8 * op.heads * padded(op.head_size, 16)
    return _floats(node.width) if isinstance(op, ops.Input | ops.Constant) else 0


def _small_bytes(node: Node) -> int:
    match op := node.op:
        case ops.Norm():
            return _floats(sum(gains.width for gains in op.gains)) * (2 if op.shifts else 1)
        case ops.Convolution():
            return _floats(node.width) * (op.length + 1)
        case ops.Lookup() | ops.EmbedPlaces():
            return _floats(node.width) * op.table.shape[0]
        case ops.Summarize(biases=Weight()):
            return _floats(op.cache.value_size) * op.rate
    return 0


def _copies(matrix: Matrix) -> int:
    return matrix.parts[0].experts or 1


def _floats(width: int) -> int:
    return 4 * padded(width, SLAB)
