"""Finds a model, and reads its configuration and sizes, without loading any weights."""

from dataclasses import dataclass
from pathlib import Path

from paddock.checkpoint.config import ModelConfig, read_config
from paddock.checkpoint.tensors import TensorIndex


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tensors: TensorIndex

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        return cls(folder, read_config(folder), TensorIndex(folder))
