"""Decides which tokens the next step computes."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from paddock.worker.engine.paged_cache import PagedCache
from paddock.worker.engine.sequence import Sequence


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


@dataclass
class Schedule:
    budget: int
    chunks: list[Chunk] = field(default_factory=list)
    preemptions: int = 0


class Scheduler:
    """One token budget a step, spent on running sequences first, oldest first.

    There is no prefill or decode phase. A sequence is admitted only with budget left over, when
    all that run have had their known tokens scheduled. So a prefix that is being computed is in
    the cache by the time its next user is admitted, and is never computed twice.
    """

    def __init__(self, cache: PagedCache, token_budget: int, max_sequences: int) -> None:
        self.cache = cache
        self.running: list[Sequence] = []
        self.waiting = deque[Sequence]()
        self._token_budget = token_budget
        self._max_sequences = max_sequences

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.cache.release(sequence)

    def schedule(self) -> Schedule:
        schedule = Schedule(self._token_budget)
        while schedule.budget and len(schedule.chunks) < len(self.running):
            sequence = self.running[len(schedule.chunks)]
            if self.cache.grow(sequence):
                self._take_chunk(sequence, schedule)
            else:
                self._preempt_youngest()
                schedule.preemptions += 1
        while schedule.budget and not schedule.preemptions and self._admit_next():
            self._take_chunk(self.running[-1], schedule)
        return schedule

    def audit(self) -> None:
        self.cache.pool.audit(block for sequence in self.running for block in sequence.blocks)

    def _take_chunk(self, sequence: Sequence, schedule: Schedule) -> None:
        tokens = min(len(sequence.tokens) - sequence.computed, schedule.budget)
        schedule.chunks.append(Chunk(sequence, sequence.computed, sequence.computed + tokens))
        schedule.budget -= tokens
        self.cache.advance(sequence, tokens)

    def _preempt_youngest(self) -> None:
        """The oldest always keeps its blocks, so something always finishes."""
        sequence = self.running.pop()
        self.cache.release(sequence)
        self.waiting.appendleft(sequence)

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        if not self.cache.admit(self.waiting[0]):
            return False
        sequence = self.waiting.popleft()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        self.running.append(sequence)
        return True
