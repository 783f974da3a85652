"""Hands the blocks of a moved stream from one worker's cache to another's on the same host.

A call is one line: `has` or `read`, and keys in hexadecimal. The answer is a byte for each key, or
the entry. One more byte vouches for it, unless the entry was written over while it was being sent.
"""

import contextlib
import itertools
import secrets
import socket
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from paddock.limits.local_peers import is_own_user
from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.cache.block_pool import Entry
from paddock.worker.cache.kv_store import KvStore
from paddock.worker.cache.tiers.tier import Bytes

# The other end is given up after this much silence.
_SECONDS = 2.0
_WHOLE = b"\1"


@contextlib.contextmanager
def offering_cache(cache: BlockManager, store: KvStore) -> Iterator[str]:
    """Gives the address. It holds no block and takes no lock, so the steps go on."""

    def answer(peer: socket.socket) -> None:
        with peer, contextlib.suppress(OSError):
            peer.settimeout(_SECONDS)
            if not is_own_user(peer) or not (words := peer.makefile().readline().split()):
                return
            entries = [Entry.of_key(bytes.fromhex(word)) for word in words[1:]]
            found = [cache.pool_of(one).find_computed(one.name) for one in entries]
            if words[0] == "has":
                peer.sendall(bytes(map(bool, found)) + _WHOLE)
            elif found[0]:
                block, use = found[0]
                for view in store.entry(entries[0].is_state, block):
                    peer.sendall(np.ascontiguousarray(view).data)
                if cache.pool_of(entries[0]).uses[block] == use:
                    peer.sendall(_WHOLE)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    with socket.socket(socket.AF_UNIX) as listener:
        address = f"paddock-cache-{secrets.token_hex(8)}"
        listener.bind(f"\0{address}")
        listener.listen(socket.SOMAXCONN)
        threading.Thread(target=accept, name="donor", daemon=True).start()
        try:
            yield address
        finally:
            listener.shutdown(socket.SHUT_RDWR)  # closing it would not end the wait in accept


class Donor:
    """The cache of a sequence's last worker. Once that has failed to answer, it has nothing."""

    def __init__(self, address: str) -> None:
        self._address, self._keys = address, set[bytes]()

    def look_up(self, keys: Sequence[bytes]) -> None:
        """All that `has` will be asked about."""
        if self._call("has", keys, (flags := np.empty(len(keys), np.uint8))):
            self._keys = set(itertools.compress(keys, flags))

    def has(self, name: bytes) -> bool:
        return name in self._keys

    def read(self, name: bytes, into: Bytes) -> bool:
        return name in self._keys and self._call("read", [name], into)

    def _call(self, verb: str, keys: Sequence[bytes], into: Bytes) -> bool:
        try:
            with socket.socket(socket.AF_UNIX) as peer, peer.makefile("rb") as reply:
                peer.settimeout(_SECONDS)
                peer.connect(f"\0{self._address}")
                if not is_own_user(peer):  # who has taken the address since the worker ended
                    raise PermissionError
                peer.sendall(" ".join([verb, *map(bytes.hex, keys), "\n"]).encode())
                return reply.readinto(into.data) == len(into) and reply.read() == _WHOLE
        except OSError:
            self._keys = set()
            return False
