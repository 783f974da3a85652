"""Reads a sequence's prefix from its donor and the tiers, before the scheduler gets it."""

import concurrent.futures
import threading
import time
from bisect import insort_right
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter

from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.cache.block_pool import Entry
from paddock.worker.cache.kv_store import KvStore, scatter
from paddock.worker.cache.tiers.donors import Donor
from paddock.worker.cache.tiers.relayed import Ask, RelayedDonor
from paddock.worker.cache.tiers.tier import Source, entry_buffer
from paddock.worker.engine.helper_threads import leave_the_engines_core
from paddock.worker.engine.scheduler import Scheduler
from paddock.worker.engine.sequence import Sequence

# A step waits this long for an answer, or with nothing else to do, that long.
_BRIEF_SECONDS, _IDLE_SECONDS = 0.002, 0.02
# What is not found in this time is computed. A read gets this much more than computing would take.
_GRACE_SECONDS = 0.5
# Before any step has been timed.
_GUESSED_TOKEN_SECONDS = 0.01
# A disk that was slow is tried again after this.
_MEMORY_SECONDS = 30


@dataclass(eq=False)
class _Wait:
    sequence: Sequence
    sources: Collection[Source]
    lookup: Future[list[Entry]]
    since: float = field(default_factory=time.monotonic)

    @property
    def priority(self) -> int:
        return self.sequence.priority


@dataclass(eq=False)
class _Read:
    sequence: Sequence
    sources: Collection[Source]
    size: int
    deadline: float
    started: float = field(default_factory=time.monotonic)
    filled: list[tuple[Entry, int]] = field(default_factory=list)
    # Each thread holds its own as it writes to a block, so none does once all have been taken.
    locks: list[threading.Lock] = field(default_factory=list)
    is_over: bool = False
    parts: list[Future[None]] = field(default_factory=list)
    ended: float = 0.0


class Restorer:
    """One prefix is read at a time, by several threads, so one that others share is read once."""

    def __init__(
        self, tiers: Collection[Source], scheduler: Scheduler, store: KvStore, threads: int
    ) -> None:
        self.tokens = 0  # that it has restored
        self._tiers, self._scheduler, self._store = tiers, scheduler, store
        self._cache: BlockManager = scheduler.cache
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads + 1, "restorer", leave_the_engines_core)
        self._waits: list[_Wait] = []
        self._read: _Read | None = None
        self._overdue: list[Future[None] | Future[list[Entry]]] = []
        self._byte_seconds = self._measured_at = 0.0

    def __contains__(self, sequence: Sequence) -> bool:
        is_read = self._read is not None and self._read.sequence is sequence
        return is_read or any(one.sequence is sequence for one in self._waits)

    def add(self, sequence: Sequence, ask: Ask | None = None) -> bool:
        """Returns whether it must wait. None does while a source has not answered for another.

        `ask` goes to its controller.
        """
        request, sources = sequence.request, list(self._tiers)
        donor: Donor | RelayedDonor | None = None
        if request.donor:
            sources.insert(0, donor := Donor(request.donor))
        elif request.donor_ticket and ask:
            sources.append(donor := RelayedDonor(request.donor_ticket, ask))
        self._overdue = [one for one in self._overdue if not one.done()]
        if not sources or self._overdue or not self._cache.could_restore_more(sequence):
            return False

        def look_up() -> list[Entry]:
            if donor:
                donor.look_up([one.key for one in self._cache.possible_entries(sequence)])
            return self._cache.entries_of_prefix(
                sequence, lambda entry: any(one.has(entry.key) for one in sources)
            )

        wait = _Wait(sequence, sources, self._pool.submit(look_up))
        insort_right(self._waits, wait, key=attrgetter("priority"))
        return True

    def remove(self, sequence: Sequence) -> None:
        self._waits = [one for one in self._waits if one.sequence is not sequence]
        if self._read and self._read.sequence is sequence:
            self._end(self._read)

    def work(self, token_seconds: float) -> list[Sequence]:
        """Returns those that wait no longer."""
        if not (self._waits or self._read):
            return []
        scheduler, ready = self._scheduler, list[Sequence]()
        patience = _BRIEF_SECONDS if scheduler.running or scheduler.waiting else _IDLE_SECONDS
        concurrent.futures.wait([one.lookup for one in self._waits], patience)
        if read := self._read:
            is_idle = patience == _IDLE_SECONDS
            unfinished = concurrent.futures.wait(read.parts, patience * is_idle).not_done
            if not unfinished or time.monotonic() > read.deadline:
                self._end(read)
                self._overdue += unfinished
                self._measured_at = time.monotonic()
                seconds = (self._measured_at if unfinished else read.ended) - read.started
                self._byte_seconds = seconds / read.size
                return [read.sequence]  # which is admitted before another read can evict its blocks
        for wait in list(self._waits):
            outcome = self._advance(wait, token_seconds or _GUESSED_TOKEN_SECONDS, ready)
            if outcome is None:
                break
            if outcome:
                self._waits.remove(wait)
        return ready

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _advance(self, wait: _Wait, token_seconds: float, ready: list[Sequence]) -> bool | None:
        """Whether its wait is over. None if it lacks room, which later ones must not take."""
        cache, sequence, now = self._cache, wait.sequence, time.monotonic()
        if not wait.lookup.done():
            if is_late := now - wait.since > _GRACE_SECONDS:
                self._overdue.append(wait.lookup)
                ready.append(sequence)
            return is_late
        entries = wait.lookup.result()
        missing = [one for one in entries if one.name not in cache.pool_of(one)]
        size = sum(self._store.entry_bytes(one.is_state) for one in missing)
        blocks = max((one.place + 1 for one in entries), default=0)
        saved = size and (blocks * cache.block_size - cache.restorable(sequence)) * token_seconds
        reading = size * self._byte_seconds * (now - self._measured_at < _MEMORY_SECONDS)
        if saved > 0 and reading < max(saved, _IDLE_SECONDS) and not self._overdue:
            if self._read:
                return False
            running, others = self._scheduler.running, [*self._scheduler.waiting, *ready]
            if cache.has_room_for(entries, len(running) + sum(map(cache.blocks_for, others))):
                self._start(wait, entries, size, now + saved + _GRACE_SECONDS)
                return True
            # The scheduler would make no room for it either.
            if (running or others) and all(
                one.priority <= wait.priority for one in (*running, *others)
            ):
                return None
        ready.append(sequence)
        return True

    def _start(self, wait: _Wait, entries: list[Entry], size: int, deadline: float) -> None:
        empty = self._cache.pin(entries)
        read = self._read = _Read(wait.sequence, wait.sources, size, deadline)
        for first in range(min(self._threads, len(empty))):
            read.locks.append(lock := threading.Lock())
            read.parts.append(
                self._pool.submit(self._fill, read, empty[first :: self._threads], lock)
            )

    def _fill(self, read: _Read, entries: list[tuple[Entry, int]], lock: threading.Lock) -> None:
        store = self._store
        buffers = [entry_buffer(store.entry_bytes(kind)) for kind in (False, True)]
        for entry, block in entries:
            buffer = buffers[entry.is_state]
            is_found = any(one.read(entry.key, buffer) for one in read.sources)
            with lock:
                if read.is_over:
                    return
                if is_found:
                    scatter(buffer, store.entry(entry.is_state, block))
                    read.filled.append((entry, block))
        read.ended = time.monotonic()

    def _end(self, read: _Read) -> None:
        """Keeps what has come so far."""
        read.is_over, self._read = True, None
        for lock in read.locks:
            with lock:
                pass
        before = self._cache.restorable(read.sequence)
        self._cache.unpin(read.filled)
        self.tokens += self._cache.restorable(read.sequence) - before
