"""What a draft model and a draft head share: guessing token by token, and learning the odds."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from paddock.contract.engine_config import EngineConfig
from paddock.contract.requests import EngineRequest
from paddock.worker.backends.interface import Backend, Floats
from paddock.worker.engine.sampler import LogitRow, Sampler
from paddock.worker.engine.sequence import Generation
from paddock.worker.engine.speculation.estimates import Guess, Odds

# The kinds of guess are by the probability that the drafter gave it. The last is any guess at all.
_CONFIDENCES = (0.2, 0.4, 0.6, 0.8, 0.95)
_FIRST_CHANCES = (0.3, 0.45, 0.6, 0.8, 0.9, 0.97, 0.7)
_ANY = -1
# While it is not asked, the engine's opinion of it recovers by this share a step.
_FORGIVENESS = 0.001


@dataclass(eq=False)
class Shadow:
    """What a drafter has of a sequence."""

    sequence: Generation  # its own, which samples alike but has no guide
    odds: Odds
    length: int = 0  # of the sequence, when it last looked
    guesses: list[Guess] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    reach: float = 1.0  # the chance that all its guesses are right

    def learn(self, tokens: list[int]) -> int:
        """From the sequence's tokens by now. Returns how many of its guesses were right."""
        right = 0
        news = tokens[self.length : self.length + len(self.guesses)]
        for guess, kind, token in zip(self.guesses, self.kinds, news, strict=False):
            self.odds.observe(kind, guess.token == token)
            self.odds.observe(_ANY, guess.token == token)
            if guess.token != token:
                break
            right += 1
        self.length, self.guesses, self.kinds, self.reach = len(tokens), [], [], 1.0
        return right


class Drafter(ABC):
    def __init__(
        self, backend: Backend, sampler: Sampler, config: EngineConfig, relative_time: float
    ) -> None:
        self.backend, self.context = backend, config.max_model_len
        # Its time for a step with few rows, over that of the model that it guesses for.
        self.relative_time = self.usual_time = relative_time
        self._sampler = sampler
        self._odds = Odds(_FIRST_CHANCES)
        self._shadows: dict[Generation, Shadow] = {}

    def chance(self, sequence: Generation) -> float:
        shadow = self._shadows.get(sequence)
        return (shadow.odds if shadow else self._odds).chances[_ANY]

    @abstractmethod
    def reading_time(self, sequence: Generation, step_time: Callable[[int], float]) -> float:
        """The seconds that it must spend before it can guess; infinite if it cannot."""

    def forget(self, sequence: Generation) -> None:
        self._shadows.pop(sequence, None)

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
        active, rows = self._start(list(wanted))
        most = {self._shadows[sequence]: count for sequence, count in wanted.items()}
        passes = [rows] if rows else []
        while True:
            active = [one for one in active if len(one.guesses) < most[one]]
            gain = sum(one.reach * one.odds.chances[_ANY] for one in active)
            if not active or not is_worth(len(active), gain) or not (active := self._go_on(active)):
                break
            passes.append(len(active))
        return {sequence: self._shadows[sequence].guesses for sequence in wanted}, passes

    @abstractmethod
    def _start(self, sequences: list[Generation]) -> tuple[list[Shadow], int]:
        """Makes first guesses. Returns the shadows that have one, and the rows that it took."""

    @abstractmethod
    def _go_on(self, shadows: list[Shadow]) -> list[Shadow]:
        """One pass over each shadow's last guess. Returns those that got another."""

    def _shadow(self, sequence: Generation) -> Shadow:
        if sequence not in self._shadows:
            # With the same random numbers, like distributions often give the same token.
            task = replace(sequence.task, logprobs=0, prompt_logprobs=None, stop_tokens=())
            request = EngineRequest(0, (), task, cache_salt=sequence.request.cache_salt)
            own = Generation(request, task)
            own.prompt_length = sequence.prompt_length
            self._shadows[sequence] = Shadow(own, self._odds.for_sequence())
        return self._shadows[sequence]

    def _sample(self, shadows: list[Shadow], logits: Floats) -> None:
        wanted = [LogitRow(one.sequence, one.length + len(one.guesses) - 1, 0) for one in shadows]
        samples = self._sampler.sample(logits, wanted)
        for shadow, (token, logprob, _) in zip(shadows, samples, strict=True):
            kind = bisect_left(_CONFIDENCES, math.exp(logprob))
            # Logits that are not finite make a wrong guess, and no more.
            shadow.guesses.append(Guess(max(token, 0), shadow.odds.chances[kind]))
            shadow.kinds.append(kind)
            shadow.reach *= shadow.odds.chances[kind]
