"""In the controller, what stands for another host, and for its agent of each model."""

import asyncio
import contextlib

from paddock.affinity.observing import Whereabouts
from paddock.contract.supervision import Command
from paddock.host.network.renewal import Renewing
from paddock.proto import inference_pb2 as api
from paddock.proto import join_pb2 as join

# A scrape does not wait longer for a host; it gets the last answer instead.
_OBSERVE_SECONDS = 1.0


class JoinedHost:
    def __init__(
        self, name: str, greeting: join.Greeting, authorities: Renewing[str] | None
    ) -> None:
        self.name, self.authorities = name, authorities
        self.status = api.HostStatus(name=name, nodes=greeting.nodes)
        self.rank = greeting.name, greeting.instance  # the same in all its controllers
        self.outbox = asyncio.Queue[join.JoinResponse]()
        self.has_reported = False
        self.wants_to_leave = asyncio.Event()
        self.agents: dict[int, JoinedAgent] = {}  # by the id of the version
        self._seen: dict[int, Whereabouts] = {}
        self._has_answered = asyncio.Event()
        self._has_answered.set()

    @property
    def is_leaving(self) -> bool:
        return self.wants_to_leave.is_set()

    def give_terms(self, terms: join.Terms) -> None:
        ids = (version.id for version in terms.versions)
        self.agents = {one: self.agents.get(one) or JoinedAgent(self, one) for one in ids}
        self.outbox.put_nowait(join.JoinResponse(terms=terms))

    async def observe(self) -> dict[int, Whereabouts]:
        if self._has_answered.is_set():
            self._has_answered.clear()
            self.outbox.put_nowait(join.JoinResponse(observe=True))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_answered.wait(), _OBSERVE_SECONDS)
        return self._seen

    def take_observations(self, seen: dict[int, Whereabouts]) -> None:
        self._seen = seen
        self._has_answered.set()


class JoinedAgent:
    def __init__(self, host: JoinedHost, version: int) -> None:
        self.name, self.host, self._version = host.name, host, version
        self.progress = join.Progress()
        self.announced: set[int] = set()  # workers that the log has called ready

    def command(self, command: Command) -> None:
        authorities = self.host.authorities.current() if self.host.authorities else ""
        sent = join.Command(**command._asdict(), authorities=authorities)
        self.host.outbox.put_nowait(join.JoinResponse(command=sent, version=self._version))

    async def observe(self) -> dict[int, Whereabouts]:
        return await self.host.observe()
