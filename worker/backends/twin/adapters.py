"""LoRA in plain torch."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from paddock.models.graph import ops


class Adapter:
    def __init__(self) -> None:
        # Each with its first output, and with the scale in `up`.
        self.pairs = defaultdict[ops.Op, list[tuple[int, Tensor, Tensor]]](list)


class AdaptedRows:
    def __init__(self, by_row: Sequence[Adapter | None], device: torch.device) -> None:
        rows = defaultdict[Adapter, list[int]](list)
        for row, adapter in enumerate(by_row):
            if adapter:
                rows[adapter].append(row)
        self._rows = {adapter: torch.tensor(own).to(device) for adapter, own in rows.items()}

    def add_to(self, product: Tensor, op: ops.Op, inputs: Tensor) -> Tensor:
        """A table's inputs are tokens."""
        for adapter, rows in self._rows.items():
            for first, down, up in adapter.pairs.get(op, ()):
                own = inputs[rows]
                lows = down.T[own] if isinstance(op, ops.Embed) else own.float() @ down.T
                product[:, first : first + len(up)].index_add_(0, rows, lows @ up.T)
        return product
