"""Layers that keep a state, one token after another."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from paddock.models.graph import ops
from paddock.worker.backends.twin.attention import Batch
from paddock.worker.backends.twin.constants import Constants
from paddock.worker.cache.kv_store import KvStore

# Takes a state and the number of a row, and returns the new state and that row's output.
Advance = Callable[[Tensor, int], tuple[Tensor, Tensor]]
# Takes a step's inputs.
Start = Callable[..., Advance]


def lower(op: ops.Recurrent, store: KvStore, constants: Constants) -> Callable[..., Tensor]:
    """The layer takes a Batch first."""
    shape: tuple[int, ...]
    if isinstance(op, ops.Convolution):
        shape, start = (op.length - 1, op.channels), _convolution(op, constants)
    else:
        shape = op.heads.value_heads, op.heads.key_size, op.heads.value_size
        if isinstance(op, ops.DeltaRule):
            start = _delta_rule(op, constants)
        else:
            start = _state_space(op, constants)
    [whole] = store.states(op).arrays
    slots = whole.view(torch.float32)[:, : math.prod(shape)].unflatten(1, shape)
    return lambda batch, *inputs: _recur(batch, slots, start(*inputs))


def _recur(batch: Batch, slots: Tensor, advance: Advance) -> Tensor:
    outputs: list[Tensor] = []
    for first, count, _, slot, restore, snapshots, *_ in batch.segments:
        state = slots[restore if restore >= 0 else slot] if first else torch.zeros_like(slots[0])
        for position in range(first + 1, first + count + 1):
            state, output = advance(state, len(outputs))
            outputs.append(output)
            for copy in (copy for before, copy in snapshots if before == position):
                slots[copy] = state
        slots[slot] = state
    return torch.stack(outputs)


def _convolution(op: ops.Convolution, constants: Constants) -> Start:
    weights = constants.of(constants.reader.taps(op))

    def start(rows: Tensor) -> Advance:
        def advance(earlier: Tensor, row: int) -> tuple[Tensor, Tensor]:
            recent = torch.cat([earlier, rows[row, None, : op.channels]])
            return recent[1:], functional.silu((recent * weights[:-1]).sum(0) + weights[-1])

        return advance

    return start


def _key_heads(heads: ops.DeltaHeads, device: torch.device) -> Tensor:
    """Of each value head."""
    each = torch.arange(heads.value_heads, device=device)
    sharing = heads.value_heads // heads.key_heads
    return each % heads.key_heads if heads.in_turn else each // sharing


def _delta_rule(op: ops.DeltaRule, constants: Constants) -> Start:
    _, key_size, heads, size, _, floor = op.heads
    rates = constants.vector(op.decay_rates)[:, None]
    biases = constants.vector(op.decay_biases).view(heads, -1)
    its_key = _key_heads(op.heads, constants.device)

    def start(qkv: Tensor, gates: Tensor) -> Advance:
        pairs = qkv[:, : -heads * size].reshape(len(qkv), 2, -1, 1, key_size)
        pairs = pairs * (pairs.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        queries, keys = pairs[:, :, its_key].unbind(1)
        values = qkv[:, -heads * size :].reshape(len(qkv), -1, 1, size)
        writes, decays = gates[:, :heads], gates[:, heads:].reshape(len(qkv), heads, -1) + biases
        logs = floor * (rates * decays).sigmoid() if floor else -rates * functional.softplus(decays)

        def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
            state = state * logs[row, :, :, None].exp()
            change = (values[row] - keys[row] @ state) * writes[row, :, None, None].sigmoid()
            state = state + keys[row].mT @ change
            return state, (queries[row] @ state).flatten() * key_size**-0.5

        return advance

    return start


def _state_space(op: ops.StateSpace, constants: Constants) -> Start:
    _, key_size, heads, size, *_ = op.heads
    rates, biases, skips = (
        constants.vector(one)[:, None, None] for one in (op.decay_rates, op.step_biases, op.skips)
    )
    its_key = _key_heads(op.heads, constants.device)

    def start(rows: Tensor, steps: Tensor) -> Advance:
        values = rows[:, : heads * size].reshape(len(rows), heads, 1, size)
        pairs = rows[:, heads * size :].reshape(len(rows), 2, -1, 1, key_size)
        keys, queries = pairs[:, :, its_key].unbind(1)
        steps = functional.softplus(steps[..., None, None] + biases).clamp(*op.step_limits)

        def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
            state = state * (-rates * steps[row]).exp() + keys[row].mT @ values[row] * steps[row]
            return state, (queries[row] @ state + skips * values[row]).flatten()

        return advance

    return start
