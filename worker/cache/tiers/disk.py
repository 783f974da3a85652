"""A tier in files, which any workers share without a lock or an index.

A file has a page or a state, padding, and a trailer. Its name is a hash, whose first digits are its
folder. Hashes spread evenly, so each range of folders keeps to its own part of the size, by
deleting its oldest files.
"""

import contextlib
import errno
import fcntl
import logging
import os
import random
import secrets
import time
from collections import OrderedDict

from blake3 import blake3

from paddock.contract.cache_dir import FORMAT_VERSION
from paddock.worker.cache.tiers.tier import ALIGNMENT, Bytes, entry_buffer

_log = logging.getLogger("paddock")

_TRAILER_BYTES = 64
_MAGIC = f"Paddock KV {FORMAT_VERSION}\n".encode().ljust(32, b"\0")
_FOLDERS = 256
# A range holds at least so many files, so that its oldest are about as old as any other's.
_FILES_A_RANGE = 128
# A range is looked through this often, at random, while it fills once, and is cut to this share.
_LOOKS, _KEPT_SHARE = 64, 0.9
_RENEWAL_SECONDS, _MOST_REMEMBERED = 30, 1 << 15
# After a failed write. A file that is still unfinished after the second has lost its writer.
_REST_SECONDS, _ABANDONED_SECONDS = 5, 600


class DiskTier:
    def __init__(self, folder: int, capacity: int, key: bytes) -> None:
        """`key` is a digest of all that decides the bits, besides an entry's name."""
        self.capacity, self._folder, self._key = capacity, folder, key
        self._renewed = OrderedDict[bytes, float]()
        self._has_looked: set[range] = set()
        self._failed_at = 0.0

    def has(self, name: bytes) -> bool:
        return os.access(self._path(name), os.F_OK, dir_fd=self._folder)

    def read(self, name: bytes, into: Bytes) -> bool:
        (body, end), path = _parts(into), self._path(name)
        with contextlib.suppress(OSError):
            with open(path, "rb", 0, opener=self._open) as file:
                size = os.readv(file.fileno(), [body.data, end.data])
            into[len(body) :] = end[: len(into) - len(body)]
            trailer = end[-_TRAILER_BYTES:].tobytes()
            if size == len(body) + len(end) and trailer == self._trailer(name, into):
                return True
            os.unlink(path, dir_fd=self._folder)
        self._renewed.pop(name, None)
        return False

    def renew(self, name: bytes) -> bool:
        if time.monotonic() < self._renewed.get(name, 0):
            return True
        try:
            os.utime(self._path(name), dir_fd=self._folder)
        except OSError:
            return False
        self._remember(name)
        return True

    def write(self, name: bytes, data: Bytes) -> None:
        """Nothing is synced: what a crash leaves of a file fails its checksum."""
        if self._failed_at and time.monotonic() - self._failed_at < _REST_SECONDS:
            return
        path, folder = self._path(name), self._folder
        unfinished = f"{path}.{secrets.token_hex(4)}"
        body, end = _parts(data)
        end[: len(data) - len(body)] = data[len(body) :]
        end.data[-_TRAILER_BYTES:] = self._trailer(name, data)
        self._make_room(int(path[:2], 16), size := len(body) + len(end))
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path[:2], 0o700, dir_fd=folder)
            with open(unfinished, "xb", 0, opener=self._open) as file:
                if os.writev(file.fileno(), [body.data, end.data]) < size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.replace(unfinished, path, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError as error:
            if not self._failed_at:
                _log.warning(
                    "--cache-dir cannot be written to, which costs time: %s", error.strerror
                )
            self._failed_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.unlink(unfinished, dir_fd=folder)
        else:
            self._remember(name)

    def _path(self, name: bytes) -> str:
        digits = blake3(name, key=self._key).hexdigest(20)
        return f"{digits[:2]}/{digits[2:]}"

    def _trailer(self, name: bytes, data: Bytes) -> bytes:
        return _MAGIC + blake3(name, key=self._key).update(data.data).digest()

    def _open(self, path: str, flags: int) -> int:
        """The page cache would cost the steps a copy, and crowd out the models' files."""
        descriptor = os.open(path, flags, 0o600, dir_fd=self._folder)
        with contextlib.suppress(OSError):  # some file systems have only their cache
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
        return descriptor

    def _remember(self, name: bytes) -> None:
        self._renewed[name] = time.monotonic() + _RENEWAL_SECONDS
        if len(self._renewed) > _MOST_REMEMBERED:
            self._renewed.popitem(last=False)

    def _make_room(self, folder: int, size: int) -> None:
        """By chance, so that it is as often as needed however many workers write."""
        width = 1
        while width < _FOLDERS and self.capacity * width < _FOLDERS * _FILES_A_RANGE * size:
            width *= 2
        first, quota = folder - folder % width, self.capacity * width // _FOLDERS
        folders = range(first, first + width)
        if folders in self._has_looked and random.random() * quota > _LOOKS * size:
            return
        self._has_looked.add(folders)
        room, now = _KEPT_SHARE * quota - size, time.time()
        files = [file for one in folders for file in self._list(f"{one:02x}")]
        for modified, length, path in sorted(files, reverse=True):
            room -= length
            if room < 0 or ("." in path and now - modified > _ABANDONED_SECONDS):
                with contextlib.suppress(OSError):
                    os.unlink(path, dir_fd=self._folder)

    def _list(self, folder: str) -> list[tuple[float, int, str]]:
        found = []
        with contextlib.suppress(OSError):
            for entry in os.scandir(f"/proc/self/fd/{self._folder}/{folder}"):
                with contextlib.suppress(OSError):  # another worker has deleted it
                    status = entry.stat()
                    found.append((status.st_mtime, status.st_size, f"{folder}/{entry.name}"))
        return found


def _parts(entry: Bytes) -> tuple[Bytes, Bytes]:
    """Its whole disk blocks, and room for the rest and the trailer."""
    rest = len(entry) % ALIGNMENT
    blocks = -(-(rest + _TRAILER_BYTES) // ALIGNMENT)
    return entry[: len(entry) - rest], entry_buffer(blocks * ALIGNMENT)
