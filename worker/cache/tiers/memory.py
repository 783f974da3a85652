"""A tier in one worker's slower memory, such as DDR behind HBM."""

from collections import OrderedDict

from paddock.worker.cache.tiers.tier import Bytes


class MemoryTier:
    """It is cut into units, of which a page takes one and a state several."""

    def __init__(self, memory: Bytes, unit: int) -> None:
        count = len(memory) // unit
        self.capacity, self._unit = count * unit, unit
        self._units = memory[: self.capacity].reshape(count, unit)
        self._free = list(reversed(range(count)))
        self._entries = OrderedDict[bytes, list[int]]()  # least recently used first

    def has(self, name: bytes) -> bool:
        return name in self._entries

    def read(self, name: bytes, into: Bytes) -> bool:
        if (units := self._entries.get(name)) is None:
            return False
        for unit, part in zip(units, self._cut(into), strict=True):
            part[:] = self._units[unit, : len(part)]
        return self._entries.get(name) is units  # or else it was written over meanwhile

    def renew(self, name: bytes) -> bool:
        if is_there := name in self._entries:
            self._entries.move_to_end(name)
        return is_there

    def write(self, name: bytes, data: Bytes) -> None:
        if len(data) > self.capacity:
            return
        parts = self._cut(data)
        while len(self._free) < len(parts):
            self._free += self._entries.popitem(last=False)[1]
        units = [self._free.pop() for _ in parts]
        for unit, part in zip(units, parts, strict=True):
            self._units[unit, : len(part)] = part
        self._entries[name] = units

    def _cut(self, data: Bytes) -> list[Bytes]:
        return [data[start : start + self._unit] for start in range(0, len(data), self._unit)]
