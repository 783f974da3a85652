"""How a graph names its weights. Nothing here reads one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from paddock.models.files.layouts import Layout


@dataclass(frozen=True)
class Weight:
    """A tensor by its name and stored shape, and which of it is meant."""

    name: str
    shape: tuple[int, ...]
    bias: "Weight | None" = None  # with a value for each stored row
    rows: Sequence[int] = ()  # these, in this order; or if empty, all
    is_transposed: bool = False
    # With experts, the name has {} for each one's number, or else the tensor is a stack of them.
    experts: int = 0
    is_cut: bool = False  # or else they are equal runs of its rows, and each may be transposed

    @property
    def is_stack(self) -> bool:
        return bool(self.experts) and not self.is_cut and "{}" not in self.name

    @property
    def names(self) -> list[str]:
        return [self.name.format(n) for n in range(self.experts if "{}" in self.name else 1)]

    @property
    def outputs(self) -> int:
        return (0 if self.is_cut else len(self.rows)) or self._matrix_shape[0]

    @property
    def inputs(self) -> int:
        return math.prod(self._matrix_shape[1:])

    @property
    def _matrix_shape(self) -> tuple[int, ...]:
        shape = self.shape[self.is_stack :]
        if self.is_cut:
            shape = (len(self.rows) or shape[0]) // self.experts, shape[1]
        return shape[::-1] if self.is_transposed else shape

    def take(self, rows: Sequence[int]) -> "Weight":
        return replace(self, rows=rows)

    def cut(self, groups: int, is_transposed: bool = False) -> "Weight":
        return replace(self, experts=groups, is_cut=True, is_transposed=is_transposed)

    def run(self, expert: int) -> Sequence[int]:
        """The stored rows of one that is cut."""
        rows = self.rows or range(self.shape[0])
        size = len(rows) // self.experts
        return rows[expert * size : (expert + 1) * size]


class Rearranged(NamedTuple):
    """A stored matrix that was made of one of transformers': of these rows and columns, or all."""

    name: str
    rows: Sequence[int] = ()
    columns: Sequence[int] = ()
    outputs: int = 0  # of transformers' matrix, if this has only some of them


# An exact matrix is small and decides much, like a router, so it is never quantized. Embedding and
# output layers suffer most from rounding, so they keep at least 6 bits.
Role = Literal["layer", "vocabulary", "exact"]
_UNCHOSEN = Layout("f32")


@dataclass(frozen=True)
class Matrix:
    """Its outputs are those of its parts side by side, or if it is gated, gate times up."""

    parts: tuple[Weight, ...]
    role: Role = "layer"
    is_gated: bool = False
    # In memory. `choose_formats` sets these.
    layout: Layout = _UNCHOSEN
    has_order: bool = False  # of its inputs, as GPTQ may have

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts) // (1 + self.is_gated)

    @property
    def size(self) -> int:
        """Of one expert, if it has them."""
        return self.inputs * sum(part.outputs for part in self.parts)


@dataclass(frozen=True)
class Vector:
    """A small tensor's values, or e to them, times `scale` plus `offset`, so many times over."""

    weight: Weight | None  # without one, the values are zeros
    size: int
    scale: float = 1.0
    offset: float = 0.0
    repeats: int = 1
    is_exponent: bool = False

    @property
    def width(self) -> int:
        return self.size * self.repeats
