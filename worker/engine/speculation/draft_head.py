"""A model's own layer for multi-token prediction.

It reads every row that the model keeps, into the model's own pages. So it shares the prefix cache,
never has to catch up, and leaves nothing of a page's last user behind.
"""

import math
from collections.abc import Callable

import numpy as np

from paddock.contract.engine_config import EngineConfig
from paddock.models.graph.graph import MAX_GUESS_ROWS
from paddock.models.graph.measure import bytes_read
from paddock.worker.backends.interface import Backend, Floats, Segment
from paddock.worker.engine.batch import Batch
from paddock.worker.engine.sampler import Sampler
from paddock.worker.engine.sequence import Generation, Sequence
from paddock.worker.engine.speculation.drafter import Drafter, Shadow


class DraftHead(Drafter):
    def __init__(self, backend: Backend, sampler: Sampler, config: EngineConfig) -> None:
        graph = backend.graph
        assert graph.head and graph.logits
        share = bytes_read(*graph.head) / bytes_read(graph.body, graph.logits)
        super().__init__(backend, sampler, config, share)
        # For each sequence that the last step gave a token: its row in the head's pass.
        self._last_rows: dict[Sequence, int] = {}
        # While it guesses: each shadow's first position, and the row to go on from.
        self._places: dict[Shadow, Segment] = {}
        self._handed: dict[Shadow, Floats] = {}

    def read(self, batch: Batch) -> None:
        """Once the step's tokens are known, and before its pages go to anyone else."""
        tokens: list[int] = []
        rows: list[int] = []
        segments, first_row, self._last_rows = [], 0, {}
        for sequence, segment in zip(batch.owners, batch.segments, strict=True):
            start, newest = segment.first_position, len(sequence.tokens) - 1
            end = min(start + segment.tokens, max(newest, sequence.prompt_length))
            if end > start:
                # Nothing follows a prompt that is only scored or embedded.
                tokens += [*sequence.tokens[start + 1 : end + 1], 0][: end - start]
                rows += range(first_row, first_row + end - start)
                segments.append(segment._replace(tokens=end - start))
                if end == newest:
                    self._last_rows[sequence] = len(rows) - 1
            first_row += segment.tokens
        self.backend.forward_head(tokens, segments, self.backend.handed_on()[rows])

    def reading_time(self, sequence: Generation, step_time: Callable[[int], float]) -> float:
        return 0.0 if sequence in self._last_rows else math.inf

    def forget(self, sequence: Generation) -> None:
        super().forget(sequence)
        self._last_rows.pop(sequence, None)

    def _start(self, sequences: list[Generation]) -> tuple[list[Shadow], int]:
        for sequence in sequences:
            self._shadow(sequence).learn(sequence.tokens)
        self._places = {
            self._shadows[one]: Segment(
                len(one.tokens) - 1,
                1,
                one.tables,
                pictures=one.pictures,
                rope_offset=one.rope_offset,
            )
            for one in sequences
        }
        self._handed.clear()
        rows = [self._last_rows[sequence] for sequence in sequences]
        return self._take_guesses(list(self._places), rows), len(rows)

    def _go_on(self, shadows: list[Shadow]) -> list[Shadow]:
        """Only within the pages that a sequence has, whose next slots the step will write over."""
        going, segments, block_size = [], [], self.backend.store.spec.block_size
        for shadow in shadows:
            place = self._places[shadow]
            position = place.first_position + len(shadow.guesses) - 1
            if position < min(map(len, place.tables)) * block_size:
                going.append(shadow)
                segments.append(place._replace(first_position=position))
        if going:
            tokens = [shadow.guesses[-1].token for shadow in going]
            rows = np.stack([self._handed[shadow] for shadow in going])
            self.backend.forward_head(tokens, segments, rows)
        return self._take_guesses(going, list(range(len(going))))

    def _take_guesses(self, shadows: list[Shadow], rows: list[int]) -> list[Shadow]:
        for start in range(0, len(shadows), MAX_GUESS_ROWS):
            part = slice(start, start + MAX_GUESS_ROWS)
            logits, handed = self.backend.guesses(rows[part])
            self._handed.update(zip(shadows[part], handed.copy(), strict=True))
            self._sample(shadows[part], logits)
        return shadows
