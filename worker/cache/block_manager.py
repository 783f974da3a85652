"""Gives sequences their pages, and restores from the prefix cache what it can."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from paddock.contract.block_hash import extend_hashes
from paddock.contract.engine_config import EngineConfig
from paddock.contract.outputs import CacheEvents
from paddock.models.graph.cache import CacheSpec, restorable, window_blocks
from paddock.worker.cache.block_pool import BlockPool, Entry
from paddock.worker.cache.states import StateCache, StateMoves
from paddock.worker.engine.sequence import Sequence

_NO_MOVES, _NO_BLOCKS = StateMoves(), range(0)
# The positions that the kernels' attention takes together.
_SPAN = 256


class BlockManager:
    """A sequence has a table for each group of layers. One with a window holds only the pages that
    its next tokens can see. Those that it has left stay in the prefix cache, but are the first to
    go, unless they lie just before one of the sequence's landmarks.
    """

    def __init__(self, spec: CacheSpec, config: EngineConfig, stripes: int = 1) -> None:
        self.spec, self.block_size = spec, spec.block_size
        self.pool = BlockPool(config.blocks * len(spec.windows), stripes)
        slots = spec.state_slots(config.blocks)
        self.states = StateCache(slots, spec.block_size) if slots else None
        self._prefix_caching = config.enable_prefix_caching
        self._budget = config.max_num_batched_tokens
        self._sliding = [(group, window) for group, window in enumerate(spec.windows) if window]
        self._stripes = stripes
        self._unsaved: list[Entry] | None = None  # for the tiers, if there are any
        self._pinned: list[tuple[Entry, int]] = []

    def admit(self, sequence: Sequence) -> bool:
        """Needs room for all its known tokens, and sets `computed` to what could be restored.

        Admitting on less would start prefills that are then preempted half-way.
        """
        cached, restored = self._find_prefix(sequence)
        if not self._has_room(sequence, restored):
            return False
        # Where it parts from others, and where a like prompt would part from it.
        sequence.landmarks = {cached, restored, (sequence.prompt_length - 1) // self.block_size}
        if self.states:
            self.states.admit(sequence, restored)
        if self._unsaved is not None:  # or a prefix that is always cached would age out of them
            self._unsaved += self._entries(sequence, restored)
        sequence.computed = restored * self.block_size
        for first, pages in self._cached_pages(sequence, restored):
            for page in pages:
                self.pool.share(page)
            sequence.tables.append([0] * first + pages)
            sequence.first_held.append(first)
        return self.grow(sequence)

    def can_admit(self, sequence: Sequence) -> bool:
        return self._has_room(sequence, self._find_prefix(sequence)[1])

    def restorable(self, sequence: Sequence) -> int:
        """How many of its tokens admitting it would restore."""
        return self._find_prefix(sequence)[1] * self.block_size

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for the sequence's next step, if there is any. Call it before each."""
        known = len(sequence.tokens)
        if not self._sliding:
            table = sequence.tables[0]
            return known <= len(table) * self.block_size or self._extend(sequence, known, known)
        self._slide(sequence)
        return self._extend(sequence, known, min(known, sequence.computed + self._budget))

    def advance(self, sequence: Sequence, tokens: int) -> StateMoves:
        """Counts tokens as computed by the coming step, and publishes the blocks that they fill.

        Attention stores before it reads, so another sequence may share those in the same step.
        """
        filled = self._count_computed(sequence, tokens)
        return self.states.advance(sequence, filled) if self.states else _NO_MOVES

    def reserve_draft(self, sequence: Sequence, tokens: int) -> StateMoves | None:
        """Makes room for guesses after its computed tokens, if nobody has to give way for that."""
        end = sequence.computed + tokens
        if sum(self._missing(sequence, end, end)) > self.pool.available:
            return None
        moves = self.states.fork(sequence) if self.states else _NO_MOVES
        if moves is not None:
            self._extend(sequence, end, end)
        return moves

    def settle_draft(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Keeps the guesses that are among its tokens by now, and gives back the others' room."""
        if self.states:
            self.states.join(sequence, keeps_fork=accepted == drafted)
            accepted *= accepted == drafted  # else they must go through the older state again
        self._count_computed(sequence, accepted)
        for table in sequence.tables:
            while len(table) > -(-len(sequence.tokens) // self.block_size):
                self.pool.release(table.pop())

    def release(self, sequence: Sequence) -> None:
        for group, _ in self._sliding if sequence.tables else ():
            self._save_pages(sequence.tables[group][sequence.first_held[group] :])
        # Last block first: the end of a prefix is useless without its start, so it goes sooner.
        for _, page in sorted(self._held(sequence), reverse=True):
            self.pool.release(page)
        if self.states:
            self.states.release(sequence)
        sequence.tables, sequence.first_held, sequence.computed = [], [], 0

    def allocate(self, table: list[int], pages: int) -> list[int]:
        for _ in range(pages):
            table.append(self.pool.allocate(self._next_stripe(table)))
        return table

    def blocks_for(self, sequence: Sequence) -> int:
        return self.spec.blocks_for(len(sequence.tokens), self._budget)

    def take_events(self) -> tuple[CacheEvents, CacheEvents]:
        """Since the last call: of the blocks, and of the tails. One group speaks for its kind."""
        events, windows = self.pool.take_events(), self.spec.windows
        blocks, tails = events, CacheEvents()
        if self._sliding:
            blocks = CacheEvents() if windows[0] else _of_group(events, 0)
            tails = _of_group(events, windows.index(max(windows)))
        return blocks, self.states.pool.take_events() if self.states else tails

    def repeat_events(self) -> None:
        self.pool.repeat_events()
        if self.states:
            self.states.pool.repeat_events()

    def audit(self, running: Iterable[Sequence]) -> None:
        pages, slots = ([n for one, n in self._pinned if one.is_state == kind] for kind in (0, 1))
        self.pool.audit([*pages, *(page for one in running for _, page in self._held(one))])
        if self.states:
            self.states.audit(running, slots)

    def keep_entries(self) -> None:
        """For the tiers. Of windows and states, only where a prefix is likely to end."""
        self._unsaved = []
        if self.states:
            self.states.unsaved = self._unsaved

    def take_unsaved(self) -> list[Entry]:
        assert self._unsaved is not None
        taken, self._unsaved[:] = self._unsaved[:], []
        return taken

    def pool_of(self, entry: Entry) -> BlockPool:
        return self.states.pool if self.states and entry.is_state else self.pool

    def could_restore_more(self, sequence: Sequence) -> bool:
        return self.restorable(sequence) + self.block_size <= sequence.first_needed_position()

    def possible_entries(self, sequence: Sequence) -> Iterator[Entry]:
        """All that any of its prefixes could need, once its blocks have been named."""
        for name in sequence.hashes:
            yield from (Entry(_name(name, group)) for group in range(len(self.spec.windows)))
            if self.states:
                yield Entry(name, True)

    def entries_of_prefix(
        self, sequence: Sequence, is_below: Callable[[Entry], bool]
    ) -> list[Entry]:
        """Of the longest that the cache and the tiers have together. It changes nothing, so any
        thread may ask, once the sequence's blocks have been named.
        """
        found = self._search(sequence, lambda one: self._has(one) or is_below(one))
        return self._entries(sequence, found[1])

    def has_room_for(self, entries: list[Entry], spare_blocks: int) -> bool:
        pool, pages = self.pool, [one.name for one in entries if not one.is_state]
        needed = sum(name not in pool or not pool.is_held(pool[name]) for name in pages)
        has_slot = not self.states or self.states.pool.available > 1
        return has_slot and needed + spare_blocks * len(self.spec.windows) <= pool.available

    def pin(self, entries: list[Entry]) -> list[tuple[Entry, int]]:
        """Holds those that the cache has, and returns an empty block for each of the rest."""
        present = [(one, self.pool_of(one)[one.name]) for one in entries if self._has(one)]
        for entry, block in present:
            self.pool_of(entry).share(block)
        empty = []
        for entry in (one for one in entries if not self._has(one)):
            stripe = 0 if entry.is_state else entry.place * self.block_size // _SPAN % self._stripes
            empty.append((entry, self.pool_of(entry).allocate(stripe)))
        self._pinned = present + empty
        return empty

    def unpin(self, filled: list[tuple[Entry, int]]) -> None:
        for entry, block in filled:
            self.pool_of(entry).publish(block, entry.name)
        for entry, block in sorted(self._pinned, key=lambda pair: -pair[0].place):
            self.pool_of(entry).release(block)
        self._pinned = []

    def _has(self, entry: Entry) -> bool:
        return entry.name in self.pool_of(entry)

    def _entries(self, sequence: Sequence, blocks: int) -> list[Entry]:
        """All that a prefix of so many blocks needs, in order of place."""
        firsts = [self._first_seen(blocks * self.block_size, one) for one in self.spec.windows]
        pages = [
            Entry(_name(sequence.hashes[place], group), False, place)
            for place in range(min(firsts), blocks)
            for group, first in enumerate(firsts)
            if place >= first
        ]
        has_state = bool(self.states and blocks)
        return (
            [*pages, Entry(sequence.hashes[blocks - 1], True, blocks - 1)] if has_state else pages
        )

    def _save_pages(self, pages: list[int]) -> None:
        if self._unsaved is not None:
            self._unsaved += map(Entry, filter(None, map(self.pool.name_of, pages)))

    def _held(self, sequence: Sequence) -> Iterator[tuple[int, int]]:
        """Each page, after its place in its table."""
        for table, first in zip(sequence.tables, sequence.first_held, strict=True):
            yield from enumerate(table[first:], first)

    def _slide(self, sequence: Sequence) -> None:
        """Only once a step has run, since its first token sees further back than its last."""
        for group, window in self._sliding:
            table, first = sequence.tables[group], self._first_seen(sequence.computed, window)
            for index in range(sequence.first_held[group], first):
                # A block more than a window, since a chat's next prompt may part a little earlier.
                span = window_blocks(window, self.block_size) + 1
                is_wanted = any(0 < mark - index <= span for mark in sequence.landmarks)
                self._save_pages([table[index]] * is_wanted)
                self.pool.release(table[index], is_expendable=not is_wanted)
            sequence.first_held[group] = first

    def _first_seen(self, position: int, window: int) -> int:
        return max(0, position + 1 - window) // self.block_size if window else 0

    def _missing(self, sequence: Sequence, end: int, sliding_end: int) -> list[int]:
        return [
            max(0, -(-(sliding_end if window else end) // self.block_size) - len(table))
            for table, window in zip(sequence.tables, self.spec.windows, strict=True)
        ]

    def _extend(self, sequence: Sequence, end: int, sliding_end: int) -> bool:
        """Up to these positions, in the groups without a window and in those with one."""
        if sum(missing := self._missing(sequence, end, sliding_end)) > self.pool.available:
            return False
        for table, count in zip(sequence.tables, missing, strict=True):
            if count:
                self.allocate(table, count)
        return True

    def _next_stripe(self, table: list[int]) -> int:
        """A span's pages lie together, since one thread reads them. The next lies elsewhere."""
        last = self.pool.stripe_of(table[-1]) if table else None
        if last is not None and len(table) * self.block_size % _SPAN >= self.block_size:
            return last
        return self.pool.roomiest(but=last)

    def _count_computed(self, sequence: Sequence, tokens: int) -> range:
        """Returns the indices of the blocks that this has published."""
        first = sequence.computed // self.block_size
        sequence.computed += tokens
        if not self._prefix_caching or sequence.computed // self.block_size == first:
            return _NO_BLOCKS
        filled = range(first, sequence.computed // self.block_size)
        self._name_blocks(sequence)
        for index in filled:
            for group, table in enumerate(sequence.tables):
                self.pool.publish(table[index], name := _name(sequence.hashes[index], group))
                if self._unsaved is not None and not self.spec.windows[group]:
                    self._unsaved.append(Entry(name))
        return filled

    def _has_room(self, sequence: Sequence, restored: int) -> bool:
        if self.states and not self.states.pool.available:
            return False
        tokens, needed = len(sequence.tokens), 0
        cached = self._cached_pages(sequence, restored)
        for window, (first, pages) in zip(self.spec.windows, cached, strict=True):
            unheld = -(-tokens // self.block_size) - first - sum(map(self.pool.is_held, pages))
            needed += min(unheld, self.spec.pages_for(window, tokens, self._budget))
        return needed <= self.pool.available

    def _cached_pages(self, sequence: Sequence, blocks: int) -> Iterator[tuple[int, list[int]]]:
        """For each group, the first block that it needs of so many, and the pages from there."""
        for group, window in enumerate(self.spec.windows):
            first = self._first_seen(blocks * self.block_size, window)
            yield first, [self.pool[_name(one, group)] for one in sequence.hashes[first:blocks]]

    def _name_blocks(self, sequence: Sequence) -> None:
        salt, inserts = sequence.cache_salt, sequence.request.inserts
        extend_hashes(sequence.hashes, sequence.tokens, self.block_size, salt, inserts)

    def _find_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """How many of its blocks the layers that keep all positions have, and how many of those
        the others can go on from. Whole blocks only, so that nobody writes to one that is shared.
        """
        if not self._prefix_caching:
            return 0, 0
        self._name_blocks(sequence)
        return self._search(sequence, self._has)

    def _search(self, sequence: Sequence, is_kept: Callable[[Entry], bool]) -> tuple[int, int]:
        hashes, cached = sequence.hashes, sequence.first_needed_position() // self.block_size

        def has(is_state: bool, group: int, index: int) -> bool:
            return is_kept(Entry(_name(hashes[index], group), is_state))

        tails = [(partial(has, True, 0), 1)] if self.states else []
        for group, window in enumerate(self.spec.windows):
            if window:
                tails.append((partial(has, False, group), window_blocks(window, self.block_size)))
            else:
                cached = next((n for n in range(cached) if not has(False, group, n)), cached)
        restored, before = cached, -1
        while restored != before:
            before = restored
            for is_present, span in tails:
                restored = restorable(is_present, restored, span)
        return cached, restored


def _name(block_hash: bytes, group: int) -> bytes:
    return block_hash + bytes([group]) if group else block_hash


def _of_group(events: CacheEvents, group: int) -> CacheEvents:
    suffix = _name(b"", group)
    return CacheEvents(*([one[:32] for one in names if one[32:] == suffix] for names in events))
