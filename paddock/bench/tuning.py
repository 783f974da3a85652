"""Looks for the best settings by measuring them."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

# A later candidate must win by this much, or noise would choose.
_MARGIN = 1.03


class Candidate(NamedTuple):
    """By their names in `Settings`."""

    workers: int
    block_size: int
    max_num_batched_tokens: int


class Goal(NamedTuple):
    """In seconds, for the 99th percentile."""

    first_token: float | None = None
    token_gap: float | None = None


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    tokens_per_second: float = 0
    first_token: float = 0
    token_gap: float = 0
    error: str | None = None
    is_rematch: bool = False

    @classmethod
    def of(cls, candidate: Candidate, summaries: Sequence[Mapping[str, Any]]) -> "Trial":
        if errors := [error for summary in summaries for error in summary["errors"]]:
            return cls(candidate, error=errors[0])

        def p99(name: str) -> float:
            return (
                statistics.median(float((s[name] or {"p99": 0})["p99"]) for s in summaries) / 1000
            )

        speed = statistics.median(summary["output_tokens_per_second"] for summary in summaries)
        return cls(candidate, speed, p99("time_to_first_token_ms"), p99("token_gap_ms"))

    def excess(self, goal: Goal) -> float:
        """Its worst latency as a multiple of the goal, or 1 if it meets the goal."""
        pairs = zip((self.first_token, self.token_gap), goal, strict=True)
        return max([1.0, *(seconds / most for seconds, most in pairs if most)])


def best_of(trials: Sequence[Trial], goal: Goal) -> Trial | None:
    """The fastest that meets the goal, or failing that, the one that comes nearest."""
    usable = [trial for trial in trials if trial.error is None]
    if not (good := [trial for trial in usable if trial.excess(goal) == 1]):
        return min(usable, key=lambda trial: trial.excess(goal), default=None)
    top = max(trial.tokens_per_second for trial in good)
    return next(trial for trial in good if trial.tokens_per_second * _MARGIN >= top)


def search(
    values: Sequence[Sequence[int]], goal: Goal, run: Callable[[Candidate], Trial], grid: bool
) -> list[Trial]:
    """`values` has a list for each setting, the usual value first.

    Without `grid`, it varies one setting at a time, from the best so far.
    """
    if grid:
        return [run(Candidate(*one)) for one in itertools.product(*values)]
    trials: dict[Candidate, Trial] = {}
    base = Candidate(*(one[0] for one in values))
    for name, choices in zip(Candidate._fields, values, strict=True):
        for candidate in (base._replace(**{name: value}) for value in choices):
            if candidate not in trials:
                trials[candidate] = run(candidate)
        if best := best_of(list(trials.values()), goal):
            base = best.candidate
    return list(trials.values())


def rematch(trials: Sequence[Trial], goal: Goal, run: Callable[[Candidate], Trial]) -> list[Trial]:
    """The best of many noisy trials was also lucky, so it must beat the usual settings again.

    Returns their new trials, or none if there is nothing to decide.
    """
    usual, best = trials[0], best_of(trials, goal)
    if best is None or best is usual or usual.error:
        return []
    # In this order, a drift in the machine's speed favours neither.
    first, second, third, fourth = (run(one.candidate) for one in (usual, best, best, usual))
    return [_mean(first, fourth), _mean(second, third)]


def _mean(one: Trial, other: Trial) -> Trial:
    return replace(
        one,
        tokens_per_second=(one.tokens_per_second + other.tokens_per_second) / 2,
        first_token=(one.first_token + other.first_token) / 2,
        token_gap=(one.token_gap + other.token_gap) / 2,
        error=one.error or other.error,
        is_rematch=True,
    )
