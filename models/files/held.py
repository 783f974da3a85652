"""A model's files, kept as they were when it was opened, whatever becomes of their names."""

import os
import tempfile
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from paddock.contract.errors import PaddockError

_SECOND = 10**9


class Stamp(NamedTuple):
    """While it stays the same, nothing has been written to a file."""

    size: int
    modified: int
    changed: int  # unlike `modified`, nobody can set it back


class HeldFile:
    """An open file. It prints as the path that the user knows it by.

    A pickled copy borrows the descriptor, so it is of use here and in children that inherit that.
    """

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def alias(self) -> Path:
        """For libraries that take only a path."""
        return Path(f"/proc/self/fd/{self.descriptor}")

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        """Other processes share its position, so use `pread` or `mmap`."""
        return os.fdopen(self.descriptor, mode, buffering=0, closefd=False)

    def read(self, offset: int, length: int) -> bytes:
        try:
            return os.pread(self.descriptor, length, offset)
        except OSError as error:
            raise self.unreadable(error) from None

    def unreadable(self, error: OSError) -> PaddockError:
        return PaddockError(f"cannot read {self}: {error.strerror or error}")

    def stamp(self) -> Stamp:
        try:
            status = os.fstat(self.descriptor)
        except OSError as error:  # a network disk has lost it
            raise self.unreadable(error) from None
        # A second write within one tick of the file system's clock would leave the same times.
        tick = _SECOND // 50 if status.st_ctime_ns % _SECOND else 2 * _SECOND
        if 0 <= (age := time.time_ns() - status.st_ctime_ns) < tick:
            time.sleep((tick - age) / _SECOND)
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Outline(HeldFile):
    """Stands for a file on the hub. It has its header and its size, and zeros for its tensors."""

    def __init__(self, path: Path, descriptor: int, sha256: str) -> None:
        super().__init__(path, descriptor)
        self.sha256 = sha256


def nameless_descriptor() -> int:
    """Nothing is left of the file, however its holders end."""
    if hasattr(os, "memfd_create"):  # some builds of Python lack it
        return os.memfd_create("paddock-model")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@dataclass(frozen=True)
class HeldPath:
    """A path among small files that are in memory. Their readers can use it as a `Path`."""

    origin: Path  # a folder, or the GGUF file that they are made from
    contents: Mapping[str, bytes] = field(repr=False)
    inner: Path = Path()
    is_derived: bool = False

    def __truediv__(self, name: str | Path) -> "HeldPath":
        return replace(self, inner=self.inner / name)

    def __str__(self) -> str:
        is_header = self.is_derived and len(self.inner.parts) == 1
        return str(self.origin if is_header else self.origin / self.inner)

    @property
    def name(self) -> str:
        return (self.origin / self.inner).name

    @property
    def parent(self) -> "HeldPath":
        return replace(self, inner=self.inner.parent)

    def exists(self) -> bool:
        return str(self.inner) in self.contents

    def read_bytes(self) -> bytes:
        if not self.exists():
            raise FileNotFoundError(str(self))
        return self.contents[str(self.inner)]


AnyPath = Path | HeldPath
