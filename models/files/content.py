"""The digest of what a model's files hold, and whether they still hold it."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from blake3 import blake3

from paddock.contract.errors import PaddockError
from paddock.models.files.hashing import Span, hash_spans
from paddock.models.files.held import HeldFile, Outline
from paddock.models.files.stored import StoredTensor

# A file that is only touched as it is read is read again, but not for ever.
ATTEMPTS = 3


class Content:
    def __init__(
        self,
        files: Sequence[HeldFile],
        tensors: Mapping[str, StoredTensor],
        small_files: Mapping[str, bytes] | None = None,
    ) -> None:
        """`tensors` have just been read from the headers of `files`.

        Without `small_files`, the model's settings are in the first header.
        """
        self.files = files
        self._tensors = dict(sorted(tensors.items()))
        self._stamps = {file: file.stamp() for file in files}  # when each was last known right
        ends = {file: stamp.size for file, stamp in self._stamps.items()}
        for tensor in tensors.values():
            ends[tensor.file] = min(ends[tensor.file], tensor.offset)
        headers = [Span(file, 0, end) for file, end in ends.items()]
        self._sums = dict(zip(headers, hash_spans(headers), strict=True))
        self._settings = [("header", self._sums[headers[0]])]
        if small_files is not None:
            named = sorted(small_files.items())
            self._settings = [(name, blake3(data).digest()) for name, data in named]
        self._digest = ""

    @property
    def is_outline(self) -> bool:
        return any(isinstance(file, Outline) for file in self.files)

    def adopt(self, digest: str) -> None:
        """For an outline: the digest that somebody found who has the files."""
        self._digest = self._digest or digest

    def files_digest(self) -> str:
        """Of its settings and the SHA-256 of each file, which the hub tells without the files."""

        def hash_whole(file: HeldFile) -> str:
            if isinstance(file, Outline):
                return file.sha256
            with file.alias.open("rb") as opened:
                return hashlib.file_digest(opened, "sha256").hexdigest()

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            hashes = sorted(threads.map(hash_whole, self.files))
        listed = [(name, found.hex()) for name, found in self._settings], hashes
        return blake3(json.dumps(listed).encode()).hexdigest()

    def digest(self, cpus: Collection[int]) -> str:
        """Of tensors and not of files, so sharding makes no difference. An outline has none."""
        if self._digest or self.is_outline:
            return self._digest
        unsure = self.files
        for _ in range(ATTEMPTS):
            self._hash(unsure, cpus)
            if not (unsure := self.touched()):
                break
        else:
            raise keeps_changing(unsure[0])
        listed: list[object] = [(name, found.hex()) for name, found in self._settings]
        for name, one in self._tensors.items():
            listed.append((name, one.format, one.shape, self._sums[_span(one)].hex()))
        self._digest = blake3(json.dumps(listed).encode()).hexdigest()
        return self._digest

    def touched(self) -> list[HeldFile]:
        """The files that may have been written to since they were last known to be right."""
        return [file for file, stamp in self._stamps.items() if file.stamp() != stamp]

    def verify(self, cpus: Collection[int]) -> None:
        """Hashes those files, and raises if one is not what it was when it was first hashed."""
        self._hash(self.touched(), cpus)

    def _hash(self, files: Sequence[HeldFile], cpus: Collection[int]) -> None:
        stamps = {file: file.stamp() for file in files}
        known = dict.fromkeys([*self._sums, *map(_span, self._tensors.values())])
        spans = [span for span in known if span.file in stamps]
        places = {file: place for place, file in enumerate(self.files)}
        spans.sort(key=lambda span: (places[span.file], span.offset))  # as a disk likes it
        for span, found in zip(spans, hash_spans(spans, cpus), strict=True):
            if self._sums.setdefault(span, found) != found:
                raise PaddockError(
                    f"{span.file} has been overwritten since the model was opened; put it back, "
                    "or start again to serve the new one"
                )
        self._stamps |= stamps


def keeps_changing(file: HeldFile) -> PaddockError:
    return PaddockError(f"{file} keeps changing as it is read; wait until it has been written")


def _span(tensor: StoredTensor) -> Span:
    return Span(tensor.file, tensor.offset, tensor.length)
