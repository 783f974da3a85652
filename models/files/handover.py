"""Passes an open checkpoint to workers, which inherit its files and never look for their names."""

import os
import pickle
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from paddock.contract.errors import PaddockError
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.held import HeldFile, nameless_descriptor

_PREFIX = "fd:"


class Handover:
    """Its `address` is good while it lives, here and in children that have its `descriptors`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.digest = checkpoint.digest
        self._checkpoint = checkpoint
        self._parcel = parcel = HeldFile(Path(), nameless_descriptor())
        # Workers see no text, and this is by far the largest.
        folder = checkpoint.folder
        small = {name: data for name, data in folder.contents.items() if name != "tokenizer.json"}
        lighter = replace(checkpoint, folder=replace(folder, contents=small))
        with os.fdopen(parcel.descriptor, "wb", closefd=False) as file:
            pickle.dump(lighter, file)

    @property
    def address(self) -> str:
        return f"{_PREFIX}{self._parcel.descriptor}"

    @property
    def descriptors(self) -> list[int]:
        return [file.descriptor for file in (self._parcel, *self._checkpoint.content.files)]


def receive(address: str, digest: str, cpus: Collection[int]) -> Checkpoint:
    """`address` is a handover's, or a path. Raises if the model has not that digest, if any."""
    if address.startswith(_PREFIX):
        descriptor = int(address.removeprefix(_PREFIX))
        checkpoint: Checkpoint = pickle.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
        try:
            checkpoint.content.verify(cpus)
        except PaddockError:
            if not (again := _put_back(checkpoint, digest, cpus)):
                raise
            checkpoint = again
    else:
        checkpoint = Checkpoint.open(Path(address))
    if digest and (found := checkpoint.hash_on(cpus)) != digest:
        raise PaddockError(
            f"{checkpoint.folder} holds the model {found[:12]}, but {digest[:12]} is served"
        )
    return checkpoint


def _put_back(lost: Checkpoint, digest: str, cpus: Collection[int]) -> Checkpoint | None:
    """A file that was overwritten, or deleted on a network disk, may be back as a new one."""
    try:
        if all(file.path.samefile(file.alias) for file in lost.content.files):
            return None
    except OSError:
        pass
    try:
        again = Checkpoint.open(lost.folder.origin, sees=lost.config.sees)
        return again if again.hash_on(cpus) == digest else None
    except PaddockError:
        return None
