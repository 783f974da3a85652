"""Where each tensor lies in a checkpoint's safetensors files."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from paddock.checkpoint.files import read_json
from paddock.errors import PaddockError, one_line

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_FORMATS = ("bf16", "f16", "f32")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset: int
    length: int
    format: str
    shape: tuple[int, ...]


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise PaddockError(f"{folder / INDEX_FILE} has no weight_map")
    names = sorted({str(name) for name in shards.values()})
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise PaddockError(f"{folder / INDEX_FILE} names a file outside its folder: {name!r}")
    return names


class TensorIndex:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, StoredTensor] = {}
        for name in weight_files(folder):
            self._tensors |= _read_header(folder / name)

    def find(self, name: str, *shape: int) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise PaddockError(f"the checkpoint in {self._folder} has no tensor {name}")
        if tensor.shape != shape:
            raise PaddockError(
                f"{tensor.file}: {name} has the shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}"
            )
        if tensor.format not in _FORMATS:
            raise PaddockError(f"{tensor.file}: {name} is {tensor.format}, which is not supported")
        return tensor

    @property
    def main_format(self) -> str:
        """The format that most of the weights are stored in."""
        weights = Counter[str]()
        for tensor in self._tensors.values():
            weights[tensor.format] += math.prod(tensor.shape)
        main = max(weights, key=weights.__getitem__, default="empty")
        if main not in _FORMATS:
            raise PaddockError(f"the weights in {self._folder} are {main}, which is not supported")
        return main


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library vouches for the header, but it tells no offsets and gives numpy no bf16.
        with path.open("rb") as file, safe_open(path, "numpy"):
            header_length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_length))
    except FileNotFoundError:
        raise PaddockError(
            f"{path.parent} has no {path.name}; Paddock reads weights from safetensors files"
        ) from None
    except OSError as error:
        raise PaddockError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise PaddockError(f"{path} {_diagnose(path, error)}") from None
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            file=path,
            offset=8 + header_length + entry["data_offsets"][0],
            length=entry["data_offsets"][1] - entry["data_offsets"][0],
            format=entry["dtype"].lower(),
            shape=tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }


def _diagnose(path: Path, error: SafetensorError) -> str:
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            return "is a Git LFS pointer, not the weights; run `git lfs pull` in its folder"
    return f"is truncated or corrupt; download it again ({one_line(error)})"
