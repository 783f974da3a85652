"""The state of recurrent layers: a slot for each running sequence, and snapshots in the rest."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from paddock.models.graph.cache import TOKENS_PER_STATE
from paddock.worker.cache.block_pool import BlockPool, Entry
from paddock.worker.engine.sequence import Sequence


class StateMoves(NamedTuple):
    """The last fields of a Segment."""

    state: int = -1
    restore: int = -1
    snapshots: tuple[tuple[int, int], ...] = ()


@dataclass
class _Holding:
    slot: int
    restore: int
    latest: bytes | None = None  # the snapshot that the next one will replace
    fork: int | None = None  # the slot in which a draft is computed


class StateCache:
    """A state cannot be wound back, so a prefix can be restored only where it has a snapshot.

    A snapshot has the name of the block that it follows. A sequence leaves one before its prompt's
    last token, one where it parted from a cached prefix, and one every TOKENS_PER_STATE tokens.
    One more follows it from block to block, for preemption and for the conversation's next turn.

    Nobody holds a snapshot. Segments take effect in the order that they are scheduled, so a slot
    may be given away as soon as its last reader has been.
    """

    def __init__(self, slots: int, block_size: int) -> None:
        self.pool = BlockPool(slots)
        self.unsaved: list[Entry] | None = None  # snapshots that are worth a place in the tiers
        self._block_size = block_size
        self._holdings: dict[Sequence, _Holding] = {}

    def admit(self, sequence: Sequence, restored_blocks: int) -> None:
        source = self.pool[sequence.hashes[restored_blocks - 1]] if restored_blocks else None
        if source is not None:
            self.pool.share(source)
            self.pool.release(source)  # now the most recently used
        restore = -1 if source is None else source
        self._holdings[sequence] = _Holding(self.pool.allocate(), restore)

    def advance(self, sequence: Sequence, filled: range) -> StateMoves:
        """`filled` are the indices of the named blocks that the coming step completes."""
        holding, snapshots = self._holdings[sequence], []
        period = max(1, TOKENS_PER_STATE // self._block_size)
        for index in filled:
            name, is_landmark = sequence.hashes[index], index + 1 in sequence.landmarks
            is_kept = is_landmark or (index + 1) % period == 0
            if not (is_kept or index == filled[-1]) or name in self.pool:
                continue
            if holding.latest:
                self.pool.forget(holding.latest)
            holding.latest = None if is_kept else name
            if self.pool.available:
                slot = self.pool.allocate()
                self.pool.publish(slot, name)
                self.pool.release(slot)
                if is_kept and self.unsaved is not None:
                    self.unsaved.append(Entry(name, True))
                snapshots.append(((index + 1) * self._block_size, slot))
        restore, holding.restore = holding.restore, -1
        return StateMoves(holding.slot, restore, tuple(snapshots))

    def fork(self, sequence: Sequence) -> StateMoves | None:
        """A draft may be wrong, so it runs on a copy of the state, if there is room for one."""
        holding = self._holdings[sequence]
        if holding.fork is None:
            if not self.pool.available:
                return None
            holding.fork = self.pool.allocate()
        return StateMoves(holding.fork, holding.slot)

    def join(self, sequence: Sequence, keeps_fork: bool) -> None:
        holding = self._holdings[sequence]
        if holding.fork is not None:
            if keeps_fork:
                holding.slot, holding.fork = holding.fork, holding.slot
            self.pool.release(holding.fork)
            holding.fork = None

    def release(self, sequence: Sequence) -> None:
        if sequence in self._holdings:
            self.join(sequence, keeps_fork=False)
            self.pool.release((holding := self._holdings.pop(sequence)).slot)
            if holding.latest and self.unsaved is not None:
                self.unsaved.append(Entry(holding.latest, True))

    def audit(self, running: Iterable[Sequence], pinned: Iterable[int] = ()) -> None:
        self.pool.audit([*pinned, *(self._holdings[sequence].slot for sequence in running)])
