"""Which LoRA adapters one worker holds, and what of them is still to be sent."""

from collections import OrderedDict, deque
from collections.abc import Container

from paddock.contract.requests import AdapterPart, LoraPair
from paddock.host.footprint import ADAPTER_PART_BYTES
from paddock.models.adapters.adapter import Adapter, StoredPair


class AdapterSlots:
    """Adapters go by their digests. One stays while it has jobs, and then until room is needed."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.jobs = OrderedDict[bytes, int]()  # least recently used first
        self.unsent: dict[bytes, deque[StoredPair]] = {}
        self.dropped: list[bytes] = []

    def can_take(self, adapter: bytes) -> bool:
        return adapter in self.jobs or len(self.jobs) < self.slots or 0 in self.jobs.values()

    def least_busy(self) -> tuple[int, bytes]:
        """Its jobs, and the adapter."""
        adapter = min(self.jobs, key=self.jobs.__getitem__)
        return self.jobs[adapter], adapter

    def hold(self, adapter: Adapter) -> None:
        if adapter.digest not in self.jobs:
            while len(self.jobs) >= self.slots and 0 in self.jobs.values():
                self._drop(self.least_busy()[1])
            self.unsent[adapter.digest] = deque(adapter.pairs)
        self.jobs[adapter.digest] = self.jobs.pop(adapter.digest, 0) + 1

    def release(self, adapter: bytes) -> None:
        self.jobs[adapter] -= 1

    def drop_unused(self, but: Container[bytes]) -> None:
        for adapter in [one for one, jobs in self.jobs.items() if not jobs and one not in but]:
            self._drop(adapter)

    def next_part(self) -> AdapterPart:
        adapter, unsent = next(iter(self.unsent.items()))
        pairs, size = list[LoraPair](), 0
        while unsent and size < ADAPTER_PART_BYTES:
            pairs.append(pair := unsent.popleft().read())
            size += len(pair.down) + len(pair.up)
        if not unsent:
            del self.unsent[adapter]
        return AdapterPart(adapter, pairs)

    def _drop(self, adapter: bytes) -> None:
        del self.jobs[adapter]
        self.unsent.pop(adapter, None)
        self.dropped.append(adapter)
