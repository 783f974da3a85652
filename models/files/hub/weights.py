"""A model's large files on the hub: their headers alone, or a download that resumes."""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from paddock.affinity.notation import format_size
from paddock.contract.errors import PaddockError
from paddock.models.files.held import Outline, nameless_descriptor

_AT_ONCE = 8
_PIECE = 1 << 20
# No header is longer. A GGUF file does not say how long its own is.
_MOST_HEADER_BYTES = 256 << 20
_SECONDS = 30


class Remote(NamedTuple):
    name: str
    url: str
    size: int
    etag: str  # of a large file, its SHA-256

    @property
    def sha256(self) -> str:
        return self.etag if len(self.etag) == 64 else ""


def describe(repository: str, folder: Path, names: Sequence[str]) -> list[Remote]:
    """`folder` is a commit's, in the cache."""

    def ask(name: str) -> Remote:
        url = hf_hub_url(repository, name, revision=folder.name)
        found = get_hf_file_metadata(url, timeout=_SECONDS)
        if found.size is None or not re.fullmatch(r"[\w-]+", found.etag or ""):
            raise PaddockError(f"the hub does not give the size and the hash of {name}")
        return Remote(name, url, found.size, found.etag or "")

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        return list(threads.map(ask, names))


def outline(folder: Path, remotes: Sequence[Remote]) -> dict[Path, Outline]:
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        files = threads.map(lambda remote: _outline(folder / remote.name, remote), remotes)
        return {file.path: file for file in files}


def download(
    repository: str, folder: Path, remotes: Sequence[Remote], announce: Callable[[str], object]
) -> None:
    """The hub's client starts a file again after a restart, so we fill its cache ourselves."""
    blobs = folder.parents[1] / "blobs"
    blobs.mkdir(exist_ok=True)
    missing = sum(_bytes_missing(blobs, remote) for remote in remotes)
    if missing > (free := shutil.disk_usage(blobs).free):
        raise PaddockError(
            f"{repository} needs {format_size(missing)} more on disk, and {blobs.parents[1]} has "
            f"{format_size(free)} free; make room, or set HF_HOME"
        )
    announce(f"Downloading {format_size(missing)} of {repository}")
    for remote in remotes:
        if remote.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            _complete(blobs, remote)
        hf_hub_download(repository, remote.name, revision=folder.name)


def _partial(blobs: Path, remote: Remote) -> Path:
    return blobs / f"{remote.etag}.incomplete"


def _bytes_missing(blobs: Path, remote: Remote) -> int:
    present = (path for path in (blobs / remote.etag, _partial(blobs, remote)) if path.exists())
    return max(0, remote.size - next((path.stat().st_size for path in present), 0))


def _complete(blobs: Path, remote: Remote) -> None:
    blob, partial = blobs / remote.etag, _partial(blobs, remote)
    with partial.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if blob.exists():  # another process has finished it
            return partial.unlink(missing_ok=True)
        for _ in range(2):
            if (have := file.seek(0, os.SEEK_END)) > remote.size:
                have = file.truncate(0)
            headers = build_hf_headers()
            http_get(
                remote.url,
                file,
                resume_size=have,
                headers=headers,
                expected_size=remote.size,
                displayed_filename=remote.name,
            )
            file.flush()
            file.seek(0)
            if (
                not remote.sha256
                or hashlib.file_digest(file, "sha256").hexdigest() == remote.sha256
            ):
                os.fsync(file.fileno())
                partial.replace(blob)
                return None
            file.truncate(0)
    raise PaddockError(f"{remote.name} keeps arriving damaged; its hash is not the hub's")


def _outline(path: Path, remote: Remote) -> Outline:
    file = Outline(path, nameless_descriptor(), remote.sha256)
    os.ftruncate(file.descriptor, remote.size)
    have, next_try = 0, 0
    with closing(_pieces(remote)) as pieces:
        for piece in pieces:
            have += os.pwrite(file.descriptor, piece[: remote.size - have], have)
            if have >= next_try and _header_bytes(file) <= have:
                return file
            next_try = next_try if have < next_try else 2 * have
            if have > _MOST_HEADER_BYTES:
                break
    return file  # opening it says what is wrong


def _pieces(remote: Remote) -> Generator[bytes, None, None]:
    """The hub stops sending when this is closed."""
    asked = build_hf_headers() | {"Accept-Encoding": "identity"}
    with get_session().stream(
        "GET", remote.url, headers=asked, follow_redirects=True, timeout=_SECONDS
    ) as response:
        hf_raise_for_status(response)
        yield from response.iter_bytes(_PIECE)


def _header_bytes(file: Outline) -> int:
    if file.read(0, 4) != b"GGUF":
        return 8 + int.from_bytes(file.read(0, 8), "little")
    from paddock.models.files.gguf.header import read_part  # which imports numpy

    try:
        tensors = read_part(file).tensors.values()
    except PaddockError:
        return _MOST_HEADER_BYTES
    return min((tensor.offset for tensor in tensors), default=_MOST_HEADER_BYTES)
