"""The admin calls that a controller has taken, which hosts hand on to its replicas."""

import hmac
import json
import time
from collections.abc import Iterable, Mapping, Sequence

from paddock.proto import join_pb2 as join


class Changes:
    """It keeps the last for each name. They are signed, so that no host can make one up without
    the join secret, and an admin key if the controller has any.
    """

    def __init__(self, keys: Sequence[str] = ()) -> None:
        self.last: dict[str, join.Change] = {}
        self._keys = [key.encode(errors="backslashreplace") for key in keys]
        self._seen: dict[str, int] = {}

    def record(self, kind: str, name: str, settings: Mapping[str, str]) -> join.Change:
        """One that follows another is later, whatever the clocks say."""
        stamp = self._seen[name] = max([time.time_ns(), *(one + 1 for one in self._seen.values())])
        change = self.last[name] = join.Change(kind=kind, name=name, stamp=stamp, settings=settings)
        change.signatures.extend(self._sign(change))
        return change

    def restore(self, name: str, earlier: join.Change | None) -> None:
        """After a change has failed."""
        self.last.pop(name, None)
        if earlier:
            self.last[name] = earlier

    def take_new(self, heard: Iterable[join.Change]) -> list[join.Change]:
        """Each only once, and in order. Adapters come last, since they need their bases."""
        new = {}
        for change in sorted(heard, key=lambda one: one.stamp):
            pairs = ((own, theirs) for own in self._sign(change) for theirs in change.signatures)
            is_signed = any(hmac.compare_digest(*pair) for pair in pairs)
            if is_signed and change.stamp > self._seen.get(change.name, 0):
                self._seen[change.name], new[change.name] = change.stamp, change
        return sorted(new.values(), key=lambda one: ("base_model" in one.settings, one.stamp))

    def _sign(self, change: join.Change) -> list[bytes]:
        facts = change.kind, change.name, change.stamp, sorted(change.settings.items())
        return [hmac.digest(key, json.dumps(facts).encode(), "sha256") for key in self._keys]
