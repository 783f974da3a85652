"""What speculation learns as it goes: the time of a step, and the chance that a guess is right."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from paddock.models.graph.graph import Graph
from paddock.models.graph.measure import products
from paddock.models.graph.ops import Mixture

# About how many observations an estimate remembers, and how many its start is worth.
_STEPS_REMEMBERED = 12
_ENGINE_GUESSES, _SEQUENCE_GUESSES, _PRIOR_GUESSES = 200, 30, 5
# One step, however it was held up, counts as no more than this much off.
_MOST_SURPRISE = 1.5
# Steps of up to so many rows each get a correction. It starts at what a second row tends to cost.
_CORRECTED_ROWS, _FIRST_CORRECTION = 32, 1.1
_MOST_CORRECTION, _LEAK = 1.35, 0.15


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if all before it are


class Experts(NamedTuple):
    """Rows share the reading of all other weights, but each may choose experts of its own."""

    share: float = 0  # of the weights that one row reads
    chance: float = 1  # that a row chooses a given expert

    @classmethod
    def of(cls, graph: Graph) -> "Experts":
        if not (mixtures := graph.find(Mixture)):
            return cls()
        routed = sum(one.active * (one.gate_up.size + one.down.size) for one in mixtures)
        whole = products(graph.body, graph.logits or graph.features)
        return cls(routed / whole, mixtures[0].active / mixtures[0].experts)

    def reads(self, rows: int) -> float:
        """The weights that so many rows read, as a multiple of one row's."""
        return 1 + self.share * ((1 - (1 - self.chance) ** rows) / self.chance - 1)


class StepTime:
    """A step waits for memory if it has few rows, and for the cores if it has many.

    The two overlap, and the root of their squares' sum is close to what is measured in between.
    What is left is a staircase, since the kernels work in tiles of rows.
    """

    def __init__(self, experts: Experts) -> None:
        self._reads = experts.reads
        self._parts = [0.0, 0.0]  # seconds to read one row's weights, and to compute one row
        self._evidence = [0.0, 0.0]
        self._corrections = {1: 1.0}
        self._counts = Counter[int]()

    def __call__(self, rows: int) -> float:
        smooth = math.hypot(self._parts[0] * self._reads(rows), self._parts[1] * rows)
        return smooth * self._corrections.get(rows, _FIRST_CORRECTION)

    def observe(self, rows: int, seconds: float) -> None:
        if not self._parts[0]:
            row = seconds / math.hypot(4 * self._reads(rows), rows)
            self._parts = [4 * row, row]
        surprise = seconds / self(rows)
        bounded = min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE)
        reading = self._parts[0] * self._reads(rows)
        memory_share = 1 / (1 + (self._parts[1] * rows / reading) ** 2)
        for part, share in enumerate((memory_share, 1 - memory_share)):
            if surprise < bounded:  # nothing speeds a step up, so what was known is wrong
                self._evidence[part] *= 1 - share
            evidence = self._evidence[part] = min(self._evidence[part] + share, _STEPS_REMEMBERED)
            self._parts[part] *= (bounded if evidence > 2 else surprise) ** (
                share / max(1, evidence)
            )
        if 1 < rows <= _CORRECTED_ROWS and surprise == bounded and min(self._evidence) > 1:
            count = self._counts[rows] = min(self._counts[rows] + 1, _STEPS_REMEMBERED)
            known = self._corrections.get(rows, _FIRST_CORRECTION)
            # Bounded and leaky, so that what holds for all steps ends up in the smooth part.
            wanted = known * bounded * (_FIRST_CORRECTION / known) ** _LEAK
            learnt = known * (wanted / known) ** (1 / (count + 3))
            self._corrections[rows] = min(max(learnt, 1 / _MOST_CORRECTION), _MOST_CORRECTION)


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
