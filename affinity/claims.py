"""Which CPUs the Paddocks on this host are using.

A claim is a shared POSIX lock on byte N of one empty file. The kernel drops it with its process,
however that ends, and names the holder to whoever asks.
"""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

_DEFAULT_FILE = "/dev/shm/paddock-cpus.v1"
_FLOCK = struct.Struct("hhqqi4x")
_TURN_BYTE = 1 << 20
_TURN_SECONDS = 10


class Claims:
    """Keep only one open in a process: closing any descriptor of the file drops its locks."""

    def __init__(self, create: bool = True) -> None:
        self.path = Path(os.environ.get("PADDOCK_CLAIMS_FILE") or _DEFAULT_FILE)
        self.problem: str | None = None
        self._held: set[int] = set()
        self._file: int | None = None
        try:
            self._file = _open(self.path, create)
        except OSError as error:
            self.problem = f"cannot open {self.path} ({error.strerror})"

    def holders(self, cpus: Iterable[int]) -> dict[int, int]:
        """The pid of whichever other process has claimed each CPU; 0 in another namespace."""
        found = {}
        for cpu in cpus if self._file is not None else ():
            kind, pid = self._lock(fcntl.F_GETLK, fcntl.F_WRLCK, cpu)
            if kind != fcntl.F_UNLCK:
                found[cpu] = max(0, pid)
        return found

    def hold(self, cpus: Collection[int]) -> None:
        """Claims these CPUs, and no others."""
        for cpu in self._held.symmetric_difference(cpus) if self._file is not None else ():
            with contextlib.suppress(OSError):  # a claim is advice, and never stops a server
                self._lock(fcntl.F_SETLK, fcntl.F_RDLCK if cpu in cpus else fcntl.F_UNLCK, cpu)
        self._held = set(cpus)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps servers that start together from choosing the same cores."""
        deadline = time.monotonic() + _TURN_SECONDS
        while self._file is not None and time.monotonic() < deadline:
            try:
                self._lock(fcntl.F_SETLK, fcntl.F_WRLCK, _TURN_BYTE)
                break
            except OSError:
                time.sleep(0.01)
        try:
            yield
        finally:
            if self._file is not None:
                self._lock(fcntl.F_SETLK, fcntl.F_UNLCK, _TURN_BYTE)

    def _lock(self, command: int, kind: int, byte: int) -> tuple[int, int]:
        assert self._file is not None
        answer = fcntl.fcntl(self._file, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
        kind, _, _, _, pid = _FLOCK.unpack(answer)
        return kind, pid


def _open(path: Path, create: bool) -> int:
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    if create:
        # Apart from opening, since O_CREAT on another user's file in a sticky folder is denied.
        with contextlib.suppress(FileExistsError):
            file = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(file, 0o666)
            return file
    return os.open(path, flags)
