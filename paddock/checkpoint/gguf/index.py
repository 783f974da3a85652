"""The file that stands for the weights in a GGUF model's folder: where each tensor lies."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddock.checkpoint.files import read_json
from paddock.checkpoint.stored import StoredTensor
from paddock.errors import PaddockError

GGUF_INDEX_FILE = "gguf_index.json"
# Of the whole folder. Raise it whenever the same GGUF file would now give another.
VERSION = 1


@dataclass(frozen=True)
class Entry:
    tensor: StoredTensor
    # llama.cpp turns neighbouring dimensions together, so it stores Llama's queries and keys with
    # the halves of each head interleaved. This is the size of those heads.
    interleaved_head: int = 0


def fingerprint(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def describe_index(entries: Mapping[str, Entry]) -> dict[str, Any]:
    files = sorted({entry.tensor.file for entry in entries.values()})
    tensors = {}
    for name, entry in entries.items():
        one = entry.tensor
        place = files.index(one.file), one.offset, one.length
        tensors[name] = [*place, one.format, one.shape, entry.interleaved_head]
    described = [[str(file), fingerprint(file)] for file in files]
    return {"version": VERSION, "files": described, "tensors": tensors}


def read_gguf_index(folder: Path) -> dict[str, StoredTensor]:
    path = folder / GGUF_INDEX_FILE
    index, tensors = read_json(path), {}
    try:
        if index["version"] != VERSION:
            raise PaddockError(f"{path} is from another version of Paddock; name the GGUF file")
        files = [Path(name) for name, _ in index["files"]]
        for file, (_, seen) in zip(files, index["files"], strict=True):
            if not file.exists() or fingerprint(file) != seen:
                raise PaddockError(f"{file} has changed or gone since it was first read")
        for name, (number, offset, length, form, shape, head) in index["tensors"].items():
            tensor = StoredTensor(files[number], offset, length, form, tuple(shape))
            if head:
                order = [*range(0, head, 2), *range(1, head, 2)]
                tensor = tensor.take(top + row for top in range(0, shape[0], head) for row in order)
            tensors[name] = tensor
    except (LookupError, TypeError, ValueError):
        raise PaddockError(f"{path} is damaged; delete its folder, and it is made again") from None
    return tensors
