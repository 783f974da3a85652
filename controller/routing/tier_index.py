"""What a worker's tiers are likely to hold: all that its cache has had, until they are full."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

# Only one block in so many is remembered, chosen by its name.
_SAMPLING, _MOST_NAMES = 8, 1 << 15


class TierIndex:
    def __init__(self, blocks: int) -> None:
        self._most = min(blocks // _SAMPLING, _MOST_NAMES)
        self._names = OrderedDict[bytes, None]()

    def add(self, names: Iterable[bytes]) -> None:
        for name in filter(_is_sampled, names):
            self._names[name] = None
            self._names.move_to_end(name)
        while len(self._names) > self._most:
            self._names.popitem(last=False)

    def prefix(self, hashes: Sequence[bytes], first: int) -> int:
        """How many of these blocks it has, given the `first` of them."""
        for place in range(first, len(hashes)):
            if _is_sampled(name := hashes[place]):
                if name not in self._names:
                    break
                first = place + 1
        return first


def _is_sampled(name: bytes) -> bool:
    return name[0] % _SAMPLING == 0
