"""Brings a version of a model up on all hosts, and decides when it takes the old one's requests.

Where two copies do not fit, a host asks for an old worker's room, one worker after another. That
one's streams move to the other old ones. The last stays until they have all ended, and if the new
version has no worker by then, new requests wait, up to --shutdown-timeout.

A host needs the consent of all its controllers, so they all take the hosts in one order, and not as
those ask. Otherwise each of two hosts could wait for the controller that has chosen the other.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from paddock.contract.errors import PaddockError
from paddock.controller.deploying.deployment import Deployment
from paddock.controller.fleet.connection import Connection
from paddock.controller.fleet.host import Host
from paddock.controller.fleet.joined_host import JoinedAgent, JoinedHost
from paddock.host.joining.trust import printable

_POLL_SECONDS = 0.02
# Once the new version has shown that it starts, one host in so many may be short of workers.
_HOSTS_FOR_EACH_BUSY = 4


class _HostIsFull(PaddockError):
    pass


class Rollout:
    def __init__(
        self,
        old: Deployment | None,
        new: Deployment,
        hosts: Sequence[JoinedHost],
        switch: Callable[[], None],
    ) -> None:
        """`switch` sends new requests to the new version."""
        self.has_switched = False
        self._old, self._new, self._hosts, self._switch = old, new, hosts, switch
        self._own_request: tuple[Host, int, asyncio.Event] | None = None
        self._released: dict[Connection, bool] = {}  # with whether it was drained before
        self._reopened, self._closed_at = asyncio.Event(), 0.0

    async def release(self, slot: int) -> None:
        """For this host's own workers."""
        if self._old and self._old.attachment:
            self._own_request = self._old.attachment, slot, (released := asyncio.Event())
            await released.wait()

    async def run(
        self, own_part: Awaitable[None], try_again: Callable[[], Awaitable[bool]]
    ) -> None:
        """Until all hosts are done. If it raises before the switch, nothing has changed.

        `try_again` says whether it has made room for a host that is full.
        """
        own = asyncio.ensure_future(own_part)
        try:
            while True:
                try:
                    if self._advance(own):
                        return
                except _HostIsFull:
                    if not await try_again():
                        raise
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            own.cancel()
            await asyncio.wait([own])
            self._reopen()
            for connection, was_drained in self._released.items() if not self.has_switched else ():
                connection.set_drained(was_drained)

    def _advance(self, own: asyncio.Future[None]) -> bool:
        """Returns whether all are done."""
        old, new, pending = self._old, self._new, list[JoinedAgent]()
        if own.done():
            own.result()
        for agent in (host.agents[new.id] for host in self._hosts if not host.is_leaving):
            progress = agent.progress
            state = progress.state if progress.attempt == new.attempt else ""
            if state in ("failed", "full") and not self.has_switched:
                kind = _HostIsFull if state == "full" else PaddockError
                raise kind(f"on {agent.name}: {printable(progress.cause, 1000)}")
            if state not in ("serving", "failed", "full") or new.fleet.awaits_calls_from(agent):
                pending.append(agent)
        is_done = own.done() and not pending
        has_half = bool(old and self._released) and _serving(new) >= max(1, _serving(old))
        if is_done or has_half:
            self._switch_once()
        if old and not is_done:
            self._release_some(old, pending, own.done())
        return is_done

    def _release_some(self, old: Deployment, pending: list[JoinedAgent], is_own_done: bool) -> None:
        pending = sorted(pending, key=lambda one: one.host.rank)
        theirs = {one.host.agents[old.id]: one for one in pending if old.id in one.host.agents}
        requests: list[tuple[Host, int, asyncio.Event | None]] = [
            (host, one.progress.slot, None)
            for host, one in theirs.items()
            if one.progress.state == "waiting"
        ]
        requests += filter(None, [self._own_request])
        unfinished = [*([] if is_own_done else [old.attachment]), *theirs]
        most = max(1, len(self._hosts) // _HOSTS_FOR_EACH_BUSY) if _serving(self._new) else 1
        due = {*unfinished[:most], *(connection.host for connection in self._released)}
        for host, slot, released in requests:
            connection = old.fleet.at(host, slot)
            if connection and connection not in self._released:
                if host not in due or not self._can_spare(old, connection):
                    continue
                self._released[connection] = connection.worker.is_drained
                connection.set_drained(True)
                connection.command("release")
            if released:
                self._own_request = None
                released.set()

    def _can_spare(self, old: Deployment, connection: Connection) -> bool:
        if _serving(old) > connection.worker.serves:
            return True
        traffic, seconds = old.model.traffic, old.listed.settings.service.shutdown_timeout
        if _serving(self._new):
            self._switch_once()
        elif not self._closed_at:
            traffic.gate, self._closed_at = self._reopened.wait, time.monotonic()
        elif time.monotonic() - self._closed_at > seconds and traffic.open_calls:
            raise PaddockError(
                f"two copies do not fit, and the old one still has requests after {seconds:g} s; "
                "try again, or give the server a longer --shutdown-timeout"
            )
        return not traffic.open_calls

    def _switch_once(self) -> None:
        if not self.has_switched:
            self.has_switched = True
            self._switch()
            self._reopen()

    def _reopen(self) -> None:
        if self._old and self._closed_at:
            self._old.model.traffic.gate = None
        self._reopened.set()


def _serving(one: Deployment | None) -> int:
    return sum(worker.serves for worker in one.fleet.workers) if one else 0
