"""A model's small tensors, on the device."""

import functools

import torch
from torch import Tensor

from paddock.models.graph.weights import Vector, Weight
from paddock.worker.backends.interface import Floats
from paddock.worker.backends.rope import rope_table
from paddock.worker.backends.weights import WeightReader


class Constants:
    def __init__(self, reader: WeightReader, device: torch.device, positions: int) -> None:
        self.reader, self.device = reader, device
        self.rope = functools.cache(lambda rope, size: self.of(rope_table(rope, size, positions)))

    def of(self, values: Floats) -> Tensor:
        return torch.tensor(values).to(self.device)

    def vector(self, *runs: Vector) -> Tensor:
        return self.of(self.reader.vector(*runs))

    def tensor(self, weight: Weight) -> Tensor:
        return self.of(self.reader.tensor(weight))
