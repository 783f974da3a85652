"""Lays a schedule and its drafts out as the rows of one forward pass."""

from collections.abc import Mapping
from typing import NamedTuple

from paddock.worker.backends.interface import Adapter, Given, Segment
from paddock.worker.cache.states import StateMoves
from paddock.worker.engine.pooling import PooledChunk
from paddock.worker.engine.sampler import LogitRow
from paddock.worker.engine.scheduler import Chunk, Schedule
from paddock.worker.engine.sequence import Generation, Pooling, Sequence


class Draft(NamedTuple):
    tokens: list[int]
    moves: StateMoves


class Batch:
    def __init__(self, schedule: Schedule, drafts: Mapping[Generation, Draft]) -> None:
        self.tokens: list[int] = []
        self.segments: list[Segment] = []
        self.owners: list[Sequence] = []  # of the segments
        self.given: list[Given] = []
        self.logit_rows: list[LogitRow] = []  # each sequence's are in order of position
        self.pooled: list[PooledChunk] = []
        forked = []
        for chunk, moves in zip(schedule.chunks, schedule.moves, strict=True):
            sequence, start, end = chunk
            self._add_chunk(chunk)
            if drafts and isinstance(sequence, Generation) and (draft := drafts.get(sequence)):
                if draft.moves.state < 0:
                    self._add_draft(sequence, draft)
                    end += len(draft.tokens)  # in one segment, so that its context is read once
                else:
                    forked.append((sequence, draft))
            self._add_segment(sequence, start, end - start, moves)
        # Last, since their slots may have been taken from snapshots that the others still use.
        for sequence, draft in forked:
            self._add_draft(sequence, draft)
            self._add_segment(sequence, len(sequence.tokens), len(draft.tokens), draft.moves)

    @property
    def adapters(self) -> list[Adapter | None]:
        """For each row, unless none has one."""
        if not any(owner.adapter for owner in self.owners):
            return []
        pairs = zip(self.owners, self.segments, strict=True)
        return [owner.adapter for owner, segment in pairs for _ in range(segment.tokens)]

    def _add_segment(self, sequence: Sequence, start: int, tokens: int, moves: StateMoves) -> None:
        positions = sequence.pictures, sequence.rope_offset, sequence.second_text
        self.segments.append(Segment(start, tokens, sequence.tables, *moves, *positions))
        self.owners.append(sequence)

    def _add_chunk(self, chunk: Chunk) -> None:
        sequence, start, end = chunk
        first_row = len(self.tokens)
        if isinstance(sequence, Generation):
            self._add_logit_rows(sequence, start, end, first_row)
        elif isinstance(sequence, Pooling):
            self.pooled.append((sequence, start, end, first_row))
        self.tokens += sequence.tokens[start:end]
        if start < sequence.prompt_length:
            for position, rows in sequence.inserts.items():
                if position < end and start < position + len(rows):
                    part = rows[max(0, start - position) : end - position]
                    self.given.append(Given(first_row + max(0, position - start), part))

    def _add_logit_rows(self, sequence: Generation, start: int, end: int, first_row: int) -> None:
        """The chunk's rows that need logits: those that score the prompt, and the very last."""
        if start < sequence.prompt_length:
            unscored = sequence.unscored_positions()
            for position in range(max(start, unscored.start), min(end, unscored.stop)):
                self.logit_rows.append(LogitRow(sequence, position, first_row + position - start))
        if end == len(sequence.tokens):
            self.logit_rows.append(LogitRow(sequence, end - 1, first_row + end - 1 - start))

    def _add_draft(self, sequence: Generation, draft: Draft) -> None:
        for position, token in enumerate(draft.tokens, len(sequence.tokens)):
            self.logit_rows.append(LogitRow(sequence, position, len(self.tokens), token))
            self.tokens.append(token)
