"""Decides which tokens the next step computes."""

from bisect import insort_left, insort_right
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.cache.states import StateMoves
from paddock.worker.engine.sequence import Sequence

_priority = attrgetter("priority")


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


@dataclass
class Schedule:
    budget: int
    chunks: list[Chunk] = field(default_factory=list)
    moves: list[StateMoves] = field(default_factory=list)  # one for each chunk
    preempted: list[Sequence] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)


class Scheduler:
    """One token budget a step, spent on running sequences first, oldest first.

    There is no prefill or decode phase. A sequence is admitted only with budget left over, when
    all that run have had their known tokens scheduled. So a prefix that is being computed is in
    the cache by the time its next user is admitted, and is never computed twice.

    Sequences wait in order of priority, and the least urgent are the ones to be preempted.
    """

    def __init__(
        self,
        cache: BlockManager,
        token_budget: int,
        max_sequences: int,
        keeps_pictures: bool = False,
        keeps_texts: bool = False,
    ) -> None:
        """With `keeps_pictures`, no chunk ends within one. With `keeps_texts`, none is cut."""
        self.cache = cache
        self.running: list[Sequence] = []
        self.waiting = deque[Sequence]()
        self._token_budget = token_budget
        self._max_sequences = max_sequences
        self._keeps_pictures, self._keeps_texts = keeps_pictures, keeps_texts

    def can_take(self, sequence: Sequence) -> bool:
        if self._keeps_texts:
            return len(sequence.tokens) <= self._token_budget
        largest = max((picture.tokens for picture in sequence.pictures), default=0)
        return not self._keeps_pictures or largest <= self._token_budget

    def add(self, sequence: Sequence) -> None:
        insort_right(self.waiting, sequence, key=_priority)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.tables else self.waiting).remove(sequence)
        self.cache.release(sequence)

    def restart(self, sequence: Sequence) -> None:
        """For one whose blocks have other contents and names from now on."""
        self.remove(sequence)
        sequence.hashes = []
        insort_left(self.waiting, sequence, key=_priority)

    def schedule(self, budget: int | None = None) -> Schedule:
        """`budget` may lower the token budget for this step."""
        schedule = Schedule(min(self._token_budget, budget or self._token_budget))
        self._make_way(schedule)
        is_short_of_blocks = False
        while schedule.budget and len(schedule.chunks) < len(self.running):
            sequence = self.running[len(schedule.chunks)]
            if self.cache.grow(sequence):
                self._take_chunk(sequence, schedule)
            else:
                self._preempt(_least_urgent(self.running[len(schedule.chunks) :]), schedule)
                is_short_of_blocks = True
        while schedule.budget and not is_short_of_blocks and self._admit_next(schedule):
            self._take_chunk(self.running[-1], schedule)
        return schedule

    def audit(self) -> None:
        self.cache.audit(self.running)

    def _take_chunk(self, sequence: Sequence, schedule: Schedule) -> None:
        start = sequence.computed
        end = min(len(sequence.tokens), start + schedule.budget)
        schedule.budget -= end - start
        for first, tokens, _ in sequence.pictures if self._keeps_pictures else ():
            if first < end < first + tokens:  # it takes all of it or none, and ends the step
                taken = sum(chunk.end - chunk.start for chunk in schedule.chunks)
                fits = first <= start and taken + first + tokens - start <= self._token_budget
                end = first + tokens if fits else max(start, first)
        if end > start:
            schedule.chunks.append(Chunk(sequence, start, end))
            schedule.moves.append(self.cache.advance(sequence, end - start))

    def _make_way(self, schedule: Schedule) -> None:
        """Preempts what keeps a more urgent sequence from starting in this step."""
        while self.waiting and self.running:
            urgent, last = self.waiting[0], self.running[-1]
            if last.priority > urgent.priority and len(last.tokens) - last.computed > 1:
                self._preempt(last, schedule)  # cheap: what it has computed stays in the cache
                continue
            victim = _least_urgent(self.running)
            if victim.priority <= urgent.priority:
                return
            if len(self.running) < self._max_sequences and self.cache.can_admit(urgent):
                return
            self._preempt(victim, schedule)

    def _preempt(self, sequence: Sequence, schedule: Schedule) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence)
        insort_left(self.waiting, sequence, key=_priority)
        schedule.preempted.append(sequence)

    def _admit_next(self, schedule: Schedule) -> bool:
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        if self._keeps_texts and len(self.waiting[0].tokens) > schedule.budget:
            return False
        if not self.cache.admit(self.waiting[0]):
            return False
        sequence = self.waiting.popleft()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        schedule.admitted.append(sequence)
        self.running.append(sequence)
        return True


def _least_urgent(sequences: list[Sequence]) -> Sequence:
    """Among equals, the youngest. The oldest keeps its blocks, so something always finishes."""
    return max(reversed(sequences), key=_priority)
