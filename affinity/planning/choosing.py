"""Chooses among layouts that fit, and says why each of the others lost."""

from collections.abc import Sequence
from typing import NamedTuple

from paddock.affinity.placement import Goal, Placement
from paddock.affinity.speed import Alternative, Estimate

# Tokens a second. A stream that is slower when alone keeps its reader waiting, and one that is
# faster under load gains little by it.
_SLOW_STREAM, _FAST_ENOUGH = 10, 20
# Estimates are rough, so a smaller gain does not justify a wider worker.
_NEAR_ENOUGH = 0.85


class Layout(NamedTuple):
    workers: tuple[Placement, ...]
    estimate: Estimate
    crosses_sockets: bool
    is_in_hbm: bool  # wholly

    @property
    def kv_bytes(self) -> int:
        return min(worker.kv_bytes for worker in self.workers)


def choose(
    layouts: Sequence[Layout], goal: Goal, context_bytes: int
) -> tuple[Layout, list[Alternative]]:
    """A layout that cuts the context is taken only if no other holds much more of it."""
    roomiest = max(layout.kv_bytes for layout in layouts)
    enough = context_bytes if roomiest >= context_bytes else roomiest * _NEAR_ENOUGH
    roomy = [layout for layout in layouts if layout.kv_bytes >= enough]
    best = max(_score(layout, goal) for layout in roomy)
    least = best * _NEAR_ENOUGH if goal == "balanced" else best
    chosen = min(
        (layout for layout in roomy if _score(layout, goal) >= least),
        key=lambda one: (one.crosses_sockets, not one.is_in_hbm, -len(one.workers)),
    )

    def why(loser: Layout) -> str:
        if loser.kv_bytes < enough:
            return "its KV cache would cut the context"
        if _score(loser, goal) < least:
            if goal == "throughput":
                return "fewer tokens in all"
            is_slow = loser.estimate.stream < min(_SLOW_STREAM, chosen.estimate.stream)
            return "one stream is slower" if goal == "latency" or is_slow else "slower under load"
        if loser.crosses_sockets > chosen.crosses_sockets:
            return "it crosses sockets for too small a gain"
        if loser.is_in_hbm < chosen.is_in_hbm:
            return "it spills out of HBM"
        return "fewer copies for too small a gain"

    return chosen, [
        Alternative(
            len(one.workers), max(len(w.teams) for w in one.workers), one.estimate, why(one)
        )
        for one in layouts
        if one is not chosen
    ]


def _score(layout: Layout, goal: Goal) -> float:
    speed = layout.estimate
    if goal == "balanced":
        return min(speed.stream, _SLOW_STREAM) * min(speed.loaded, _FAST_ENOUGH)
    return speed.stream if goal == "latency" else speed.total
