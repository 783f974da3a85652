"""Workers that share cores step in turn, since threads that wait for each other would spin."""

import contextlib
import fcntl
import time
from collections.abc import Iterator

from paddock.contract.supervision import TakeTurns

_POLL_SECONDS = 0.0005
# A neighbour may be frozen. After this long it is passed over, until it lets go.
_PATIENCE_SECONDS = 2.0


class Turns:
    """The locks are the kernel's, so a killed worker holds none.

    Whoever waits for one holds the byte after it, so that its holder cannot take it again first.
    """

    def __init__(self, order: TakeTurns) -> None:
        self._file, self._locks = order
        self._is_patient = True

    @contextlib.contextmanager
    def taking_one(self) -> Iterator[None]:
        deadline, has_all = time.monotonic() + _PATIENCE_SECONDS * self._is_patient, True
        for lock in self._locks:
            has_all &= self._take(2 * lock + 1, deadline) and self._take(2 * lock, deadline)
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, 2 * lock + 1)
        self._is_patient = has_all
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)

    def _take(self, byte: int, deadline: float) -> bool:
        while True:
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
