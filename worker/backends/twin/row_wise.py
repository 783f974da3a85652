"""Operations on one token's row."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from paddock.models.graph import ops
from paddock.models.graph.weights import Vector
from paddock.worker.backends.twin.attention import Batch
from paddock.worker.backends.twin.constants import Constants

Layer = Callable[..., Tensor]
Plain = ops.Columns | ops.Pointwise | ops.Norm | ops.BestScore | ops.StreamShares | ops.Blend

ACTIVATIONS: dict[str, Layer] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "limited_silu": functional.silu,
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "exact_gelu": functional.gelu,
    "squared_relu": lambda x: x.relu().square(),
}
_POINTWISE: dict[ops.PointwiseKind, Callable[[float, Tensor, Tensor], Tensor]] = {
    "add": lambda c, a, b: (a + b) * c,
    "multiply": lambda c, a, b: a * b,
    "sigmoid_gate": lambda c, a, b: a * b.sigmoid(),
    "silu_gate": lambda c, a, b: a * functional.silu(b),
    "gelu_gate": lambda c, a, b: a * ACTIVATIONS["gelu"](b),
    "scale": lambda c, a, b: a * c,
    "soft_cap": lambda c, a, b: (a / c).tanh() * c,
    "sigmoid": lambda c, a, b: a.sigmoid() * c,
    "at_most": lambda c, a, b: a.clamp(max=c),
    "at_least": lambda c, a, b: a.clamp(min=c),
}
_SCORINGS: dict[str, Layer] = {
    "softmax": lambda scores: scores.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda scores: functional.softplus(scores).sqrt(),
}


def lower(op: Plain, constants: Constants) -> Layer:
    match op:
        case ops.Columns():
            return functools.partial(_columns, op)
        case ops.Pointwise():
            return functools.partial(_POINTWISE[op.kind], constants.reader.scalar(op.constant))
        case ops.Norm():
            shifts = constants.vector(op.shifts) if op.shifts else None
            return functools.partial(_normalize, op, constants.vector(*op.gains), shifts)
        case ops.BestScore():
            return lambda rows: rows.amax(-1, keepdim=True)
        case ops.StreamShares():
            vectors = constants.vector(op.scales), constants.vector(op.biases)
            return functools.partial(_stream_shares, op, *vectors)
        case ops.Blend():
            return functools.partial(_blend, op)


def lower_positional(op: ops.Rotary | ops.PositionScale, constants: Constants) -> Layer:
    """The layer takes a Batch first."""
    if isinstance(op, ops.PositionScale):
        return functools.partial(_scale_by_position, op)
    assert op.rope is not None
    table = constants.rope(op.rope, op.head_size - op.first)
    axes = torch.tensor(op.rope.axes * 2 or [3] * table.shape[1]).to(constants.device)
    return lambda batch, rows: rotate(
        op, rows, table.gather(0, (batch.axes[:, axes] - op.lag).clamp(min=0))
    )


def activate_gated(activation: ops.Activation, gates: Tensor, ups: Tensor) -> Tensor:
    kind, slope, limit = activation
    if limit:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    if kind == "clamped":
        return gates * (slope * gates).sigmoid() * (ups + 1)
    return ACTIVATIONS[kind](gates) * ups


def router(
    routing: ops.Routing, count: int, constants: Constants
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """From scores to each row's experts, and their shares."""
    scales = constants.vector(routing.scales or Vector(None, count, offset=1))
    biases = constants.vector(routing.biases or Vector(None, count))

    def best(merits: Tensor) -> Tensor:
        return merits.argsort(dim=-1, descending=True, stable=True)

    def route(scores: Tensor) -> tuple[Tensor, Tensor]:
        likelihoods = _SCORINGS[routing.scoring](scores[:, :count])
        merits = (likelihoods + biases).view(len(scores), routing.groups, -1)
        worths = merits.topk(min(2, merits.shape[-1])).values.sum(-1)
        is_closed = best(worths).argsort(dim=-1) >= routing.open_groups
        chosen = best(merits.masked_fill(is_closed[..., None], -torch.inf).flatten(1))
        chosen = scores[:, count:].long() if routing.is_given else chosen[:, : routing.active]
        shares = likelihoods.gather(1, chosen)
        if routing.renormalize:
            shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
        return chosen, shares * scales[chosen]

    return route


def _columns(op: ops.Columns, *inputs: Tensor) -> Tensor:
    parts = [
        inputs[0].new_zeros(len(inputs[0]), end - first) if n is None else inputs[n][:, first:end]
        for n, first, end in op.ranges
    ]
    return torch.cat(parts, -1)


def _normalize(op: ops.Norm, gains: Tensor, shifts: Tensor | None, rows: Tensor) -> Tensor:
    runs = rows[:, : len(gains)].reshape(len(rows), -1, op.size)
    if shifts is not None:
        runs = runs - runs.mean(-1, keepdim=True)
    runs = runs * (runs.square().mean(-1, keepdim=True) + op.epsilon).rsqrt()
    normed = runs.flatten(1) * gains
    if shifts is not None:
        normed += shifts
    return torch.cat([normed, rows[:, len(gains) :]], dim=-1)


def rotate(op: ops.Rotary, rows: Tensor, turns: Tensor) -> Tensor:
    width, end = op.heads * op.head_size, op.first + turns.shape[1]
    cos, sin = turns[:, None].chunk(2, dim=-1)
    sin = -sin if op.is_inverse else sin
    by_head = rows[:, :width].reshape(len(rows), op.heads, op.head_size)
    pairs, axis = ((-1, 2), -1) if op.is_interleaved else ((2, -1), -2)
    low, high = torch.unflatten(by_head[..., op.first : end], -1, pairs).unbind(axis)
    turned = torch.stack([low * cos - high * sin, high * cos + low * sin], axis).flatten(-2)
    parts = [by_head[..., : op.first], turned, by_head[..., end:]]
    return torch.cat([torch.cat(parts, -1).flatten(1), rows[:, width:]], -1)


def _scale_by_position(op: ops.PositionScale, batch: Batch, rows: Tensor) -> Tensor:
    factors = 1 + op.strength * ((batch.positions[:, None] + op.lead) // op.period).log1p()
    return torch.cat([rows[:, : op.columns] * factors, rows[:, op.columns :]], -1)


def _stream_shares(op: ops.StreamShares, scales: Tensor, biases: Tensor, rows: Tensor) -> Tensor:
    count, epsilon = op.streams, op.epsilon
    kinds = (torch.arange(len(biases), device=rows.device) // count).clamp(max=2)
    scores = rows * scales[kinds] + biases
    reads = scores[:, :count].sigmoid() + epsilon
    if len(biases) == count:
        return reads
    square = scores[:, 2 * count :].view(-1, count, count).softmax(-1) + epsilon
    for turn in range(op.turns):
        square = square / (square.sum(-1, keepdim=True) + epsilon) if turn else square
        square = square / (square.sum(-2, keepdim=True) + epsilon)
    writes = 2 * scores[:, count : 2 * count, None].sigmoid()
    return torch.cat([reads, torch.cat([square.mT, writes], -1).flatten(1)], -1)


def _blend(op: ops.Blend, shares: Tensor, *sources: Tensor) -> Tensor:
    streams = torch.cat(sources, -1).view(len(shares), -1, op.size)
    used = shares[:, op.first : op.first + op.outputs * streams.shape[1]]
    return (used.reshape(len(shares), op.outputs, -1) @ streams).flatten(1)
