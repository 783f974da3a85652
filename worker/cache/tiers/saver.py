"""Copies what the KV cache gains to the tiers, beside the steps."""

from collections import deque
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.cache.block_pool import Entry
from paddock.worker.cache.kv_store import KvStore, gather
from paddock.worker.cache.tiers.tier import Tier, entry_buffer
from paddock.worker.engine.helper_threads import leave_the_engines_core


class Saver:
    """It holds no block, so a slow disk delays nobody. A copy that was overtaken is dropped."""

    def __init__(self, tiers: Collection[Tier], cache: BlockManager, store: KvStore) -> None:
        self._tiers, self._cache, self._store = tiers, cache, store
        self._queue = deque[tuple[Entry, int, int]]()
        self._pool = ThreadPoolExecutor(1, "saver", leave_the_engines_core)
        self._buffers = [entry_buffer(store.entry_bytes(kind)) for kind in (False, True)]
        cache.keep_entries()

    def save(self) -> None:
        """Between steps, when all that has a name has been computed."""
        room = max(0, 2 * self._cache.pool.total - len(self._queue))
        entries = self._cache.take_unsaved()[:room]
        for entry in entries:
            if entry.name in (pool := self._cache.pool_of(entry)):
                block = pool[entry.name]
                self._queue.append((entry, block, pool.uses[block]))
        if entries:
            self._pool.submit(self._write)

    def flush(self) -> None:
        self._pool.submit(self._write).result()

    def close(self) -> None:
        """After what is under way."""
        self._pool.shutdown()

    def _write(self) -> None:
        while self._queue:
            entry, block, use = self._queue.popleft()
            uses, buffer = self._cache.pool_of(entry).uses, self._buffers[entry.is_state]
            lacking = [tier for tier in self._tiers if not tier.renew(entry.key)]
            if lacking and uses[block] == use:
                gather(self._store.entry(entry.is_state, block), buffer)
                for tier in lacking if uses[block] == use else ():
                    tier.write(entry.key, buffer)
