"""A smaller model that guesses. It has its own cache, and reads a sequence only when asked to."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from paddock.contract.engine_config import EngineConfig
from paddock.contract.requests import EngineRequest
from paddock.models.graph.graph import max_logit_rows
from paddock.worker.backends.interface import Backend, Segment
from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.cache.states import StateMoves
from paddock.worker.engine.sampler import LogitRow, Sampler
from paddock.worker.engine.sequence import Generation
from paddock.worker.engine.speculation.estimates import Guess, Odds

# The kinds of guess are by the probability that this model gave it. The last is any guess at all.
_CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95)
_FIRST_CHANCES = (0.3, 0.45, 0.6, 0.8, 0.9, 0.97, 0.7)
_ANY = -1
# While it is not asked, the engine's opinion of it recovers by this share a step.
_FORGIVENESS = 0.001


@dataclass
class _Shadow:
    """What this model has of a sequence."""

    sequence: Generation
    odds: Odds
    guesses: list[Guess] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    reach: float = 1.0  # the chance that all its guesses are right


class DraftModel:
    def __init__(
        self,
        backend: Backend,
        sampler: Sampler,
        cache: BlockManager,
        config: EngineConfig,
        vocab_size: int,
        relative_time: float,
        relative_size: float,
    ) -> None:
        self.backend = backend
        self.cache = cache
        # Over those of the model that it guesses for: its time for a step with few rows, and its
        # work for each row of a step with many.
        self.relative_time = self.usual_time = relative_time
        self.relative_size = relative_size
        self.token_budget = config.max_num_batched_tokens
        self.context = config.max_model_len
        self._sampler = sampler
        self._vocab_size = vocab_size
        self._odds = Odds(_FIRST_CHANCES)
        self._shadows: dict[Generation, _Shadow] = {}

    def chance(self, sequence: Generation) -> float:
        shadow = self._shadows.get(sequence)
        return (shadow.odds if shadow else self._odds).chances[_ANY]

    def lag(self, sequence: Generation) -> int:
        """How many tokens it must read before it can guess."""
        own = self._follow(sequence).sequence
        return len(own.tokens) - (own.computed if own.tables else self.cache.restorable(own))

    def forget(self, sequence: Generation) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.cache.release(shadow.sequence)

    def observe_time(self, relative_time: float) -> None:
        self.relative_time += 0.2 * (
            min(relative_time, 2 * self.relative_time) - self.relative_time
        )

    def rest(self) -> None:
        self.relative_time += _FORGIVENESS * (self.usual_time - self.relative_time)
        self._odds.chances[_ANY] += _FORGIVENESS * (_FIRST_CHANCES[_ANY] - self._odds.chances[_ANY])

    def guess(
        self, wanted: dict[Generation, int], is_worth: Callable[[int, float], bool]
    ) -> tuple[dict[Generation, list[Guess]], list[int]]:
        """Returns up to so many guesses for each sequence, and the rows of each pass that it ran.

        `is_worth` says whether a pass for so many sequences pays, if it gains so many tokens.
        """
        # Nobody routes by this cache, and its events would pile up.
        self.cache.take_events()
        for preempted in [sequence for sequence in self._shadows if not sequence.tables]:
            self.forget(preempted)
        most = {self._follow(sequence).sequence: count for sequence, count in wanted.items()}
        shadows = [self._shadows[sequence] for sequence in wanted]
        active, rows = self._read(shadows)
        passes = [rows] if rows else []
        while True:
            active = [one for one in active if len(one.guesses) < most[one.sequence]]
            gain = sum(one.reach * one.odds.chances[_ANY] for one in active)
            if not active or not is_worth(len(active), gain) or not (active := self._go_on(active)):
                break
            passes.append(len(active))
        return {sequence: self._shadows[sequence].guesses for sequence in wanted}, passes

    def _follow(self, sequence: Generation) -> _Shadow:
        """Takes in the tokens that the sequence has gained, and learns from them."""
        if (shadow := self._shadows.get(sequence)) is None:
            # With the same random numbers, like distributions often give the same token.
            task = replace(sequence.task, logprobs=0, prompt_logprobs=None, stop_tokens=())
            own = Generation(
                EngineRequest(0, (), task, cache_salt=sequence.request.cache_salt), task
            )
            own.prompt_length = sequence.prompt_length
            shadow = self._shadows[sequence] = _Shadow(own, self._odds.for_sequence())
        own, right = shadow.sequence, 0
        if not (news := sequence.tokens[len(own.tokens) :]):
            return shadow
        own.tokens += [token if token < self._vocab_size else 0 for token in news]
        for guess, kind, token in zip(shadow.guesses, shadow.kinds, news, strict=False):
            shadow.odds.observe(kind, guess.token == token)
            shadow.odds.observe(_ANY, guess.token == token)
            if guess.token != token:
                break
            right += 1
        # Its last guess was never an input, and the newest token is needed for its logits.
        if (computed := len(shadow.guesses) - 1) > 0:
            self.cache.settle_draft(own, computed, min(right, computed, len(news) - 1))
        shadow.guesses, shadow.kinds, shadow.reach = [], [], 1.0
        return shadow

    def _read(self, shadows: list[_Shadow]) -> tuple[list[_Shadow], int]:
        """One pass over known tokens. Returns the shadows that got to their end, and its rows."""
        tokens: list[int] = []
        segments, ended, rows = [], [], []
        for shadow in shadows:
            own, budget = shadow.sequence, self.token_budget - len(tokens)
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
        return self._sample(ended, rows), len(tokens)

    def _go_on(self, shadows: list[_Shadow]) -> list[_Shadow]:
        """One pass over each shadow's last guess."""
        going, segments = [], []
        for shadow in shadows:
            own, count = shadow.sequence, len(shadow.guesses)
            if (moves := self.cache.reserve_draft(own, count)) is not None:
                going.append(shadow)
                moves = moves if count == 1 else StateMoves(moves.state)
                segments.append(Segment(own.computed + count - 1, 1, own.tables, *moves))
        if going:
            self.backend.forward([shadow.guesses[-1].token for shadow in going], segments)
        return self._sample(going, list(range(len(going))))

    def _sample(self, shadows: list[_Shadow], rows: list[int]) -> list[_Shadow]:
        most = max_logit_rows(self.token_budget)
        for start in range(0, len(shadows), most):
            part = slice(start, start + most)
            wanted = [
                LogitRow(one.sequence, len(one.sequence.tokens) + len(one.guesses) - 1, row)
                for one, row in zip(shadows[part], rows[part], strict=True)
            ]
            samples = self._sampler.sample(self.backend.logits(rows[part]), wanted)
            for shadow, (token, logprob, _) in zip(shadows[part], samples, strict=True):
                kind = bisect_left(_CONFIDENCES, math.exp(logprob))
                # Logits that are not finite make a wrong guess, and no more.
                shadow.guesses.append(Guess(max(token, 0), shadow.odds.chances[kind]))
                shadow.kinds.append(kind)
                shadow.reach *= shadow.odds.chances[kind]
        return shadows
