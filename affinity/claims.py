"""Which CPUs the Paddocks on this host are using.

A claim is a shared POSIX lock on byte N of one empty file. The kernel drops it with its process,
however that ends, and names the holder to whoever asks.
"""

import contextlib
import fcntl
import os
import struct
import threading
import time
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import ClassVar

_DEFAULT_FILE = "/dev/shm/paddock-cpus.v1"
_FLOCK = struct.Struct("hhqqi4x")
_TURN_BYTE = 1 << 20
_TURN_SECONDS = 10


class Claims:
    """Those of one server or engine. Another in the same process counts as a neighbour."""

    def __init__(self, create: bool = True) -> None:
        self.path = Path(os.environ.get("PADDOCK_CLAIMS_FILE") or _DEFAULT_FILE)
        self.problem: str | None = None
        self._held: set[int] = set()
        self._file: _File | None = None
        try:
            self._file = _File.at(self.path, create)
        except OSError as error:
            self.problem = f"cannot open {self.path} ({error.strerror})"
        else:
            weakref.finalize(self, self._file.change, self._held, ())

    def holders(self, cpus: Iterable[int]) -> dict[int, int]:
        """The pid of whoever else has claimed each CPU; 0 in another namespace."""
        found: dict[int, int] = {}
        if self._file is None:
            return found
        for cpu in cpus:
            kind, pid = self._file.lock(fcntl.F_GETLK, fcntl.F_WRLCK, cpu)
            if kind != fcntl.F_UNLCK:
                found[cpu] = max(0, pid)
            elif self._file.users[cpu] > (cpu in self._held):
                found[cpu] = os.getpid()
        return found

    def hold(self, cpus: Collection[int]) -> None:
        """Claims these CPUs, and no others."""
        if self._file is not None:
            self._file.change(self._held, cpus)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps servers that start together from choosing the same cores."""
        if self._file is None:
            yield
            return
        deadline = time.monotonic() + _TURN_SECONDS
        with _File.guard:
            while time.monotonic() < deadline:
                try:
                    self._file.lock(fcntl.F_SETLK, fcntl.F_WRLCK, _TURN_BYTE)
                    break
                except OSError:
                    time.sleep(0.01)
            try:
                yield
            finally:
                self._file.lock(fcntl.F_SETLK, fcntl.F_UNLCK, _TURN_BYTE)


class _File:
    """The kernel keeps one set of locks for a process, so those who share it are counted here.

    It is never closed, since closing any descriptor of the file drops them all.
    """

    guard = threading.RLock()
    _opened: ClassVar[dict[Path, "_File"]] = {}

    def __init__(self, descriptor: int) -> None:
        self.users = Counter[int]()
        self._descriptor = descriptor

    @classmethod
    def at(cls, path: Path, create: bool) -> "_File":
        with cls.guard:
            if (path := path.absolute()) not in cls._opened:
                cls._opened[path] = cls(_open(path, create))
            return cls._opened[path]

    @classmethod
    def forget_all(cls) -> None:
        """A forked child inherits no locks."""
        cls.guard, cls._opened = threading.RLock(), {}

    def change(self, held: set[int], wanted: Collection[int]) -> None:
        with self.guard:
            for cpu in held.symmetric_difference(wanted):
                held ^= {cpu}
                self.users[cpu] += 1 if cpu in held else -1
                kind = fcntl.F_RDLCK if self.users[cpu] else fcntl.F_UNLCK
                with contextlib.suppress(OSError):  # a claim is advice, and never stops a server
                    self.lock(fcntl.F_SETLK, kind, cpu)

    def lock(self, command: int, kind: int, byte: int) -> tuple[int, int]:
        answer = fcntl.fcntl(self._descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
        kind, _, _, _, pid = _FLOCK.unpack(answer)
        return kind, pid


os.register_at_fork(after_in_child=_File.forget_all)


def _open(path: Path, create: bool) -> int:
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    if create:
        # Apart from opening, since O_CREAT on another user's file in a sticky folder is denied.
        with contextlib.suppress(FileExistsError):
            file = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(file, 0o666)
            return file
    return os.open(path, flags)
