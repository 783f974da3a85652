"""Runs what a host's controllers ask for. Those that ask for the same share its workers."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, cast

from paddock.affinity import PlacementError, Plan
from paddock.affinity.notation import counted, format_list, format_size
from paddock.affinity.planning.memory_plan import DoesNotFit
from paddock.contract.errors import PaddockError
from paddock.host.agent import Agent
from paddock.host.fitting import CacheTooSmall
from paddock.host.joining.session import Session
from paddock.host.joining.terms import explain, meet
from paddock.host.planning import Machine
from paddock.host.residence import REFUSALS, Residence
from paddock.host.settings import JoinerSettings
from paddock.host.sharing import Applicant
from paddock.limits.threads import in_thread
from paddock.models.checkpoint import Checkpoint
from paddock.proto import join_pb2 as join

_log = logging.getLogger("paddock")

# For a second controller to take up a rollout that has no room for both versions.
_FOLLOWING_SECONDS = 120
_POLL_SECONDS, _SETTLING_SECONDS = 0.02, 0.25


@dataclass(eq=False)
class _Hosted:
    """One version of a model."""

    work: join.Workload
    states: set[str] = field(default_factory=set)  # that its controllers give it
    newest: str = ""  # the instance of one of those
    replaces: "_Hosted | None" = None
    fetching: asyncio.Task[None] | None = None
    applicant: Applicant | None = None
    agent: Agent | None = None
    is_up: bool = False
    awaited_slot: int | None = None  # of the one that it replaces
    failure: PaddockError | PlacementError | None = None

    @property
    def is_wanted(self) -> bool:
        return bool(self.states - {"resting"})

    def progress(self) -> join.Progress:
        digest = cast(Checkpoint, self.applicant.models[0]).digest if self.applicant else ""
        if self.failure:
            state = "full" if isinstance(self.failure, DoesNotFit | CacheTooSmall) else "failed"
            return join.Progress(state=state, cause=explain(self.failure))
        state = "serving" if self.is_up else "starting" if self.awaited_slot is None else "waiting"
        return join.Progress(state=state, slot=self.awaited_slot or 0, digest=digest)


class Hosting:
    """When the last controller has gone, all stays as it is, for the next."""

    def __init__(self, settings: JoinerSettings, read_machine: Callable[[], Machine]) -> None:
        self.sessions: list[Session] = []
        self.on_change: Callable[[], None] = lambda: None
        self._settings, self._read_machine = settings, read_machine
        self._residence = Residence(read_machine())
        self._hosted: dict[bytes, _Hosted] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._starting: tuple[list[_Hosted], asyncio.Task[None]] | None = None
        self._has_work, self._has_room_to_give = asyncio.Event(), False
        self._has_garbage = False

    @property
    def agents(self) -> list[Agent]:
        return [one.agent for one in self._hosted.values() if one.agent]

    @property
    def is_serving(self) -> bool:
        """All that it can, of what is not on trial."""
        return any(one.has_terms for one in self.sessions) and all(
            one.is_up
            and one.agent
            and {w.report.state for w in one.agent.supervisors} == {"serving"}
            for one in self._hosted.values()
            if "serving" in one.states and not one.failure
        )

    def follow(self) -> None:
        """Call it whenever a session has come, gone or got new terms."""
        if speaking := [session for session in self.sessions if session.has_terms]:
            self._take_terms(speaking)
        for session in self.sessions:
            others = (one.changes for one in self.sessions if one is not session)
            session.relay([change for changes in others for change in changes])
        self._tell()

    async def run(self) -> NoReturn:
        """Raises if the host can run none of the models."""
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            if not (self._residence.residents or self._residence.leaving or self._tasks):
                self._residence.machine = self._read_machine()  # free memory has changed since
            async with self._residence.changing():
                while batch := self._next_batch():
                    self._starting = batch, (task := self._spawn(self._start(batch)))
                    await asyncio.wait([task])
                    self._starting = None
                    if not task.cancelled():
                        task.result()
                    self._tell()
                if self._has_room_to_give:
                    self._has_room_to_give = False
                    await self._residence.spread_out()
            needed = [one for one in self._hosted.values() if "serving" in one.states]
            if needed and not self.agents and all(one.failure for one in needed):
                raise PaddockError(needed[0].progress().cause)
            if self._has_garbage:  # a version's cycles keep its files open, even deleted ones
                self._has_garbage = False
                asyncio.get_running_loop().call_later(_SETTLING_SECONDS, gc.collect)

    async def stop(self) -> None:
        self._residence.stop_following()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(one.stop() for one in [*self.agents, *self._residence.leaving]))

    def _take_terms(self, sessions: list[Session]) -> None:
        is_first = not self.agents
        for one in self._hosted.values():
            one.states, one.replaces = set(), None
        for session in sessions:
            for key, version in session.versions:
                one = self._hosted.setdefault(key, _Hosted(version.work))
                one.states.add(version.state)
                one.newest = max(one.newest, session.instance)
                if session.is_new_attempt(version):
                    one.failure = None
            for key, version in session.versions:
                if version.HasField("replaces"):
                    old = self._hosted.get(session.key_of(version.replaces))
                    self._hosted[key].replaces = None if old is self._hosted[key] else old
        for key, one in list(self._hosted.items()):
            if not one.is_wanted:
                self._stop_workers(one)
            elif one.agent and one.is_up and one.states <= {"leaving", "resting"}:
                self._residence.see_off(one.agent)
            elif one.agent and one.applicant and one.agent in self._residence.leaving:
                self._residence.leaving.remove(one.agent)
                self._residence.residents[one.agent] = one.applicant.share
            if not one.states:
                if one.fetching:
                    one.fetching.cancel()
                del self._hosted[key]
                self._has_garbage = True
            elif not (one.applicant or one.fetching or one.failure):
                one.fetching = self._spawn(self._fetch(one, is_first and len(self._hosted) == 1))
        if self._starting and not any(one.is_wanted for one in self._starting[0]):
            self._starting[1].cancel()
        self._has_work.set()

    def _tell(self) -> None:
        for session in self.sessions:
            hosted = {key: self._hosted[key] for key, _ in session.versions}
            session.tell({key: (one.agent, one.progress()) for key, one in hosted.items()})
        self.on_change()

    async def _fetch(self, one: _Hosted, is_sole: bool) -> None:
        try:
            one.applicant = await in_thread(
                partial(meet, one.work, self._settings, self._residence.machine, is_sole)
            )
        except REFUSALS as error:
            self._fail(one, error)
        one.fetching = None
        self._tell()
        self._has_work.set()

    def _next_batch(self) -> list[_Hosted]:
        """A host's first models are planned together. A successor comes alone, and last."""
        due = [one for one in self._hosted.values() if one.is_wanted]
        due = [one for one in due if not (one.agent or one.failure)]
        plain = [one for one in due if not (one.replaces and one.replaces.is_wanted)]
        if not self.agents and any(one.fetching for one in plain):
            return []
        ready = [one for one in plain if one.applicant]
        ready.sort(key=lambda one: one.newest, reverse=True)  # if not all fit, an upgrade wins
        later = (one for one in due if one.applicant and one.replaces not in due)
        return ready or list(later)[:1]

    async def _start(self, batch: list[_Hosted]) -> None:
        residence, old = self._residence, batch[0].replaces
        try:
            applicants = [cast(Applicant, one.applicant) for one in batch]
            room = await residence.find_room(applicants, old.agent if old else None)
            plans = [
                await in_thread(partial(residence.settle, one, room, index))
                for index, one in enumerate(applicants)
            ]
        except REFUSALS as error:
            return self._fail(batch[-1], error)  # and the rest try again
        if not all(one.is_wanted for one in batch):
            return None
        agents = dict(zip(map(residence.agent_for, plans), batch, strict=True))
        for agent, one in agents.items():
            one.agent = agent
            _announce(one.work.name, agent.plan.plan)
        self._tell()
        shares = dict(zip(agents, (one.share for one in applicants), strict=True))
        failures = await residence.move_in(shares, room, partial(self._await_release, batch[0]))
        for agent, one in agents.items():
            if one.agent is not agent:
                residence.residents.pop(agent, None)  # it has been stopped meanwhile
            elif agent in failures:
                self._stop_workers(one)
                self._fail(one, failures[agent])
            else:
                one.is_up = True
        return None

    async def _await_release(self, new: _Hosted, slot: int) -> None:
        """From each controller that still uses the old version."""
        old, deadline = new.replaces, time.monotonic() + _FOLLOWING_SECONDS
        new.awaited_slot = slot
        self._tell()
        try:
            while old and (agent := old.agent) and new.agent:
                if not (holding := [one for one in self.sessions if one.holds(agent, slot)]):
                    return
                if time.monotonic() > deadline and not all(one.has(new.agent) for one in holding):
                    raise PaddockError("another controller has not taken the change")
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            new.awaited_slot = None
            self._tell()

    def _fail(self, one: _Hosted, error: PaddockError | PlacementError) -> None:
        one.failure = error
        if len(self._hosted) > 1:
            _log.warning("%s cannot run here: %s", one.work.name, explain(error))

    def _stop_workers(self, one: _Hosted) -> None:
        async def stop(agent: Agent, was_up: bool) -> None:
            await self._residence.stop(agent)
            for other in self._hosted.values() if was_up else ():
                if other.progress().state == "full" and "serving" in other.states:
                    other.failure = None
            self._has_room_to_give = self._has_garbage = True
            self._has_work.set()

        if agent := one.agent:
            self._residence.see_off(agent)
            self._spawn(stop(agent, one.is_up))
        one.agent, one.is_up = None, False

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        return task


def _announce(name: str, chosen: Plan) -> None:
    for warning in chosen.warnings:
        _log.warning("%s", warning)
    for one in chosen.workers:
        _log.info(
            "planned a worker of %s%s on CPUs %s, with %s of KV cache, for %s",
            counted(one.threads, "thread"),
            f" in {len(one.teams)} teams" if len(one.teams) > 1 else "",
            format_list(one.cpus),
            format_size(one.kv_bytes),
            name,
        )
