"""Reference-counted pages, or slots of state. Those that nobody holds are the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from paddock.contract.outputs import CacheEvents


class Entry(NamedTuple):
    """A named page or state, as the tiers know it."""

    name: bytes
    is_state: bool = False
    place: int = 0  # of its block in its sequence

    @property
    def key(self) -> bytes:
        return bytes([self.is_state]) + self.name

    @classmethod
    def of_key(cls, key: bytes) -> "Entry":
        return cls(key[1:], bool(key[0]))


class _Stripe:
    """The blocks in some range that nobody holds."""

    def __init__(self, blocks: range) -> None:
        # A stack, so that pages that have been touched are used again before fresh ones.
        self.free = list(reversed(blocks))
        # Named blocks, least recently used first.
        self.evictable = OrderedDict[int, None]()
        self.expendable = OrderedDict[int, None]()  # the same, but these all go first

    def __len__(self) -> int:
        return len(self.free) + len(self.evictable) + len(self.expendable)


class BlockPool:
    """Its stripes are equal ranges of blocks, which may lie on different NUMA nodes."""

    def __init__(self, total: int, stripes: int = 1) -> None:
        self.total = total
        self._holders = [0] * total
        self.uses = [0] * total  # how often each has been given out, and so written over
        self._computed_uses = [0] * total  # the last of those in which a step has filled it
        self._each = each = -(-total // stripes)
        self._stripes = [_Stripe(range(total)[n * each : (n + 1) * each]) for n in range(stripes)]
        self._block_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}
        self._gained: dict[bytes, None] = {}
        self._lost: list[bytes] = []

    @property
    def free(self) -> int:
        return sum(len(stripe.free) for stripe in self._stripes)

    @property
    def available(self) -> int:
        return sum(map(len, self._stripes))

    def __contains__(self, name: bytes) -> bool:
        return name in self._block_named

    def __getitem__(self, name: bytes) -> int:
        return self._block_named[name]

    def find_computed(self, name: bytes) -> tuple[int, int] | None:
        """For any thread: a block and its use. Its bytes are the name's until it has another use.

        A block has its name before the step that fills it has run.
        """
        if (block := self._block_named.get(name)) is None:
            return None
        use = self._computed_uses[block]
        return (block, use) if self.name_of(block) == name and self.uses[block] == use else None

    def name_of(self, block: int) -> bytes | None:
        return self._name_of.get(block)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def stripe_of(self, block: int) -> int:
        return block // self._each

    def roomiest(self, but: int | None = None) -> int:
        stripes = self._stripes
        return max(range(len(stripes)), key=lambda n: (n != but, len(stripes[n])))

    def allocate(self, stripe: int = 0) -> int:
        """From that stripe, unless all its blocks are held."""
        unheld = self._stripes[stripe] or self._stripes[self.roomiest()]
        if unheld.free:
            block = unheld.free.pop()
        else:
            block, _ = (unheld.expendable or unheld.evictable).popitem(last=False)
            self._unname(block)
        self._holders[block] = 1
        self.uses[block] += 1
        return block

    def share(self, block: int) -> None:
        unheld = self._stripes[self.stripe_of(block)]
        unheld.evictable.pop(block, None)
        unheld.expendable.pop(block, None)
        self._holders[block] += 1

    def release(self, block: int, is_expendable: bool = False) -> None:
        self._holders[block] -= 1
        if self._holders[block] > 0:
            return
        unheld = self._stripes[self.stripe_of(block)]
        if block in self._name_of:
            (unheld.expendable if is_expendable else unheld.evictable)[block] = None
        else:
            unheld.free.append(block)

    def publish(self, block: int, name: bytes) -> None:
        """Lets others find a full block, unless a twin already has that name."""
        if name not in self._block_named:
            self._block_named[name] = block
            self._name_of[block] = name
            self._gained[name] = None

    def forget(self, name: bytes) -> None:
        """Frees the block of that name, if there is one and nobody holds it."""
        block = self._block_named.get(name)
        if block is not None and not self.is_held(block):
            unheld = self._stripes[self.stripe_of(block)]
            del unheld.evictable[block]
            self._unname(block)
            unheld.free.append(block)

    def _unname(self, block: int) -> None:
        name = self._name_of.pop(block)
        del self._block_named[name]
        self._gained.pop(name, None)
        self._lost.append(name)

    def repeat_events(self) -> None:
        self._gained = dict.fromkeys(self._block_named)

    def take_events(self) -> CacheEvents:
        """After a step: the names lost, and the names gained, since the last call."""
        for block in map(self._block_named.__getitem__, self._gained):
            self._computed_uses[block] = self.uses[block]
        events = CacheEvents(self._lost, list(self._gained))
        self._lost, self._gained = [], {}
        return events

    def audit(self, held: Iterable[int]) -> None:
        """Raises unless every block is either free, cached, or held as often as `held` has it."""
        holders = Counter(held)
        free = [block for stripe in self._stripes for block in stripe.free]
        unheld = [block for one in self._stripes for block in (*one.evictable, *one.expendable)]
        places = sorted([*free, *unheld, *holders])
        counted = {block: count for block, count in enumerate(self._holders) if count}
        if places != list(range(self.total)) or counted != holders:
            raise AssertionError("a KV block is leaked or counted twice")
        names = {block: name for name, block in self._block_named.items()}
        if names != self._name_of or names.keys() - holders.keys() != set(unheld):
            raise AssertionError("the prefix cache's names do not match its blocks")
