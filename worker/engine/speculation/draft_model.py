"""A smaller model that guesses. It has its own cache, and reads a sequence only when asked to."""

import math
from collections.abc import Callable

from paddock.contract.engine_config import EngineConfig
from paddock.models.graph.graph import max_logit_rows
from paddock.worker.backends.interface import Backend, Segment
from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.cache.states import StateMoves
from paddock.worker.engine.sampler import Sampler
from paddock.worker.engine.sequence import Generation
from paddock.worker.engine.speculation.drafter import Drafter, Shadow


class DraftModel(Drafter):
    def __init__(
        self,
        backend: Backend,
        sampler: Sampler,
        config: EngineConfig,
        vocab_size: int,
        relative_time: float,
        relative_size: float,
    ) -> None:
        super().__init__(backend, sampler, config, relative_time)
        self.cache = BlockManager(backend.store.spec, config, backend.store.stripes)
        # Its work for each row of a step with many, over that of the model that it guesses for.
        self.relative_size = relative_size
        self._budget, self._vocab_size = config.max_num_batched_tokens, vocab_size

    def reading_time(self, sequence: Generation, step_time: Callable[[int], float]) -> float:
        if sequence.inserts:  # it cannot read what stands in place of tokens
            return math.inf
        own = self._follow(sequence).sequence
        lag = len(own.tokens) - (own.computed if own.tables else self.cache.restorable(own))
        return (lag - 1) * self.relative_size * step_time(self._budget) / self._budget

    def forget(self, sequence: Generation) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.cache.release(shadow.sequence)

    def _follow(self, sequence: Generation) -> Shadow:
        """Takes in the tokens that the sequence has gained, and learns from them."""
        shadow = self._shadow(sequence)
        if not (news := sequence.tokens[shadow.length :]):
            return shadow
        # Its last guess was never an input, and the newest token is needed for its logits.
        own, computed = shadow.sequence, len(shadow.guesses) - 1
        own.tokens += [token if token < self._vocab_size else 0 for token in news]
        right = shadow.learn(sequence.tokens)
        if computed > 0:
            self.cache.settle_draft(own, computed, min(right, computed, len(news) - 1))
        return shadow

    def _start(self, sequences: list[Generation]) -> tuple[list[Shadow], int]:
        """One pass over known tokens, which may not get to the end of all."""
        # Nobody routes by this cache, and its events would pile up.
        self.cache.take_events()
        for preempted in [sequence for sequence in self._shadows if not sequence.tables]:
            self.forget(preempted)
        tokens: list[int] = []
        segments, ended, rows = [], [], []
        for shadow in list(map(self._follow, sequences)):
            own, budget = shadow.sequence, self._budget - len(tokens)
            if not budget or not (self.cache.grow(own) if own.tables else self.cache.admit(own)):
                continue
            start, chunk = own.computed, own.tokens[own.computed : own.computed + budget]
            tokens += chunk
            moves = self.cache.advance(own, len(chunk))
            segments.append(Segment(start, len(chunk), own.tables, *moves))
            if own.computed == len(own.tokens):
                ended.append(shadow)
                rows.append(len(tokens) - 1)
        if tokens:
            self.backend.forward(tokens, segments)
        return self._take_guesses(ended, rows), len(tokens)

    def _go_on(self, shadows: list[Shadow]) -> list[Shadow]:
        going, segments = [], []
        for shadow in shadows:
            own, count = shadow.sequence, len(shadow.guesses)
            if (moves := self.cache.reserve_draft(own, count)) is not None:
                going.append(shadow)
                moves = moves if count == 1 else StateMoves(moves.state)
                segments.append(Segment(own.computed + count - 1, 1, own.tables, *moves))
        if going:
            self.backend.forward([shadow.guesses[-1].token for shadow in going], segments)
        return self._take_guesses(going, list(range(len(going))))

    def _take_guesses(self, shadows: list[Shadow], rows: list[int]) -> list[Shadow]:
        most = max_logit_rows(self._budget)
        for start in range(0, len(shadows), most):
            part = slice(start, start + most)
            self._sample(shadows[part], self.backend.logits(rows[part]))
        return shadows
