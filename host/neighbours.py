"""Tells the workers of one host which of them share CPUs, so that those take turns."""

from pathlib import Path
from typing import TYPE_CHECKING

from paddock.contract.supervision import TakeTurns
from paddock.models.files.held import HeldFile, nameless_descriptor

if TYPE_CHECKING:
    from paddock.host.process import WorkerProcess


class Neighbours:
    def __init__(self) -> None:
        self._file = HeldFile(Path(), nameless_descriptor())
        self._cpus: dict[WorkerProcess, frozenset[int]] = {}
        self._told: dict[WorkerProcess, tuple[int, ...]] = {}

    @property
    def descriptor(self) -> int:
        """Each worker inherits it."""
        return self._file.descriptor

    def note(self, process: "WorkerProcess", cpus: tuple[int, ...]) -> None:
        """Without any CPUs, it has gone. Each pair locks the lowest CPU that it has in common."""
        self._cpus[process] = frozenset(cpus)
        if not cpus:
            del self._cpus[process]
            self._told.pop(process, None)
        for one, own in self._cpus.items():
            shared = (own & theirs for other, theirs in self._cpus.items() if other is not one)
            locks = tuple(sorted(set(map(min, filter(None, shared)))))
            if locks != self._told.get(one, ()):
                self._told[one] = locks
                one.send(TakeTurns(self.descriptor, locks))
