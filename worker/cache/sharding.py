"""Which team holds which part of the KV cache and of the recurrent states."""

import math
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from paddock.models.graph.cache import CacheSpec
from paddock.models.graph.ops import KvLayer

# A team may hold this much more than its share. A finer cut would spread more heads over teams.
_MOST_EXCESS = 1.15
_MOST_STRIPES = 16


class Sharding(NamedTuple):
    """Memory is cut by heads into equal slices. Where there are too few of those for the teams,
    its pages are cut too, into equal stripes, over which a sequence's spans are spread.
    """

    slices: int
    stripes: int
    owners: list[int]  # teams, by slice and then by stripe

    @classmethod
    def of_pages(cls, spec: CacheSpec, shares: Sequence[float]) -> "Sharding":
        heads = {
            # Any team reads a latent layer, so that is never cut by heads.
            layer: (one.end - one.start) // (layer.heads if isinstance(layer, KvLayer) else 1)
            for layer, one in spec.places.items()
        }
        unit = math.lcm(*heads.values())
        cuts_a_head = spec.column_bytes % unit or any(
            spec.places[layer].start % size for layer, size in heads.items()
        )
        return cls._choose(1 if cuts_a_head else spec.column_bytes // unit, _MOST_STRIPES, shares)

    @classmethod
    def of_heads(cls, heads: int, shares: Sequence[float]) -> "Sharding":
        return cls._choose(heads, 1, shares)

    @classmethod
    def _choose(cls, most_slices: int, most_stripes: int, shares: Sequence[float]) -> "Sharding":
        """The coarsest cut that is even enough."""
        ends = list(accumulate(shares))[:-1]

        def cut(slices: int, stripes: int) -> "Sharding":
            count = slices * stripes
            return cls(slices, stripes, [bisect(ends, (n + 0.5) / count) for n in range(count)])

        def excess(one: Sharding) -> float:
            held = (one.owners.count(team) / shares[team] for team in set(one.owners))
            return max(_MOST_EXCESS, max(held) / len(one.owners))

        whole_heads = [cut(n, 1) for n in range(1, most_slices) if most_slices % n == 0]
        striped = [cut(most_slices or 1, n) for n in range(1, most_stripes + 1)]
        return min(whole_heads + striped, key=excess)
