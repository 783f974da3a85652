"""What speculation learns as it goes: the time of a step, and the chance that a guess is right."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# About how many observations an estimate remembers, and how many its start is worth.
_STEPS_REMEMBERED = 12
_ENGINE_GUESSES, _SEQUENCE_GUESSES, _PRIOR_GUESSES = 200, 30, 5
# One step, however it was held up, counts as no more than this much off.
_MOST_SURPRISE = 1.5


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if all before it are


class StepTime:
    """A step waits for memory if it has few rows, and for the cores if it has many.

    The two overlap, and the root of their squares' sum is close to what is measured in between.
    """

    def __init__(self) -> None:
        self._parts = [0.0, 0.0]  # seconds to read the weights, and to compute one row
        self._evidence = [0.0, 0.0]

    def __call__(self, rows: int) -> float:
        return math.hypot(self._parts[0], self._parts[1] * rows)

    def observe(self, rows: int, seconds: float) -> None:
        if not self._parts[0]:
            row = seconds / math.hypot(4, rows)
            self._parts = [4 * row, row]
        expected = self(rows)
        memory_share = (self._parts[0] / expected) ** 2
        for part, share in enumerate((memory_share, 1 - memory_share)):
            evidence = self._evidence[part] = min(self._evidence[part] + share, _STEPS_REMEMBERED)
            surprise = seconds / expected
            if evidence > 2:
                surprise = min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
            self._parts[part] *= surprise ** (share / max(1, evidence))


class Odds:
    """How often each kind of guess has been right. A sequence's odds start from its engine's."""

    def __init__(self, chances: Sequence[float], engine: "Odds | None" = None) -> None:
        self.chances = list(chances)
        self._counts = [_PRIOR_GUESSES] * len(chances)
        self._engine = engine

    def for_sequence(self) -> "Odds":
        return Odds(self.chances, self)

    def observe(self, kind: int, is_right: bool) -> None:
        most = _SEQUENCE_GUESSES if self._engine else _ENGINE_GUESSES
        count = self._counts[kind] = min(self._counts[kind] + 1, most)
        self.chances[kind] += (is_right - self.chances[kind]) / count
        if self._engine:
            self._engine.observe(kind, is_right)
