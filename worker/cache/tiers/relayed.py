"""Both ends of a hand-over between two hosts, which goes through the stream's controller."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from paddock.contract.requests import RELAYED_BYTES, CacheQuery
from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.cache.block_pool import Entry
from paddock.worker.cache.kv_store import KvStore, byte_range
from paddock.worker.cache.tiers.tier import Bytes

# Gives an answer to each query, or fewer if the controller has gone.
Ask = Callable[[Sequence[CacheQuery]], Iterable[bytes]]


def answer(cache: BlockManager, store: KvStore, query: CacheQuery) -> bytes:
    """For any thread. It holds no block, so it gives nothing of one that was written over."""
    entries = list(map(Entry.of_key, query.keys))
    found = [cache.pool_of(one).find_computed(one.name) for one in entries]
    if not query.size:
        return bytes(map(bool, found))
    if not found[0]:
        return b""
    block, use = found[0]
    data = byte_range(store.entry(entries[0].is_state, block), query.start, query.size)
    return data if cache.pool_of(entries[0]).uses[block] == use else b""


class RelayedDonor:
    """Once it has failed to give a block, it has nothing."""

    def __init__(self, ticket: str, ask: Ask) -> None:
        self._ticket, self._ask, self._keys = ticket, ask, set[bytes]()

    def look_up(self, keys: Sequence[bytes]) -> None:
        """All that `has` will be asked about."""
        for flags in self._ask([CacheQuery(self._ticket, keys)]):
            self._keys = set(itertools.compress(keys, flags))

    def has(self, name: bytes) -> bool:
        return name in self._keys

    def read(self, name: bytes, into: Bytes) -> bool:
        if name not in self._keys:
            return False
        queries = [
            CacheQuery(self._ticket, [name], start, min(RELAYED_BYTES, len(into) - start))
            for start in range(0, len(into), RELAYED_BYTES)
        ]
        for query, data in itertools.zip_longest(queries, self._ask(queries)):
            if len(data or b"") != query.size:
                self._keys = set()
                return False
            into[query.start : query.start + query.size] = np.frombuffer(data, np.uint8)
        return True
