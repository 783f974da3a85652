"""The models of a running server: it loads them, rolls new versions out, and lets them go."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import logging
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from paddock.affinity import PlacementError
from paddock.contract.errors import PaddockError, RequestError
from paddock.controller.configuration import Configuration, Listed
from paddock.controller.fleet.deployment import Deployment, fetch, preview
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.fleet.rollout import replace_in_place
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.served_model import ModelRegistry, ServedModel
from paddock.host.agent import Agent
from paddock.host.planning import HostPlan
from paddock.host.residence import Residence
from paddock.host.sharing import Applicant, Arrangement
from paddock.limits.threads import in_thread

_Result = TypeVar("_Result")
_log = logging.getLogger("paddock")

_IDLE_POLL_SECONDS = 0.25
# How long a load waits for the memory of versions that are finishing their requests.
_LEAVING_SECONDS = 60
_REFUSALS = PaddockError, PlacementError


class ModelManager:
    def __init__(
        self, configuration: Configuration, residence: Residence, metrics: Metrics
    ) -> None:
        self.models = ModelRegistry()
        self.deployments: dict[str, Deployment] = {}
        self.on_change: Callable[[], None] = lambda: None  # of a model's readiness
        self.has_other_hosts = False
        self._configuration = configuration
        self._residence, self._metrics = residence, metrics
        self._worker_ids = itertools.count()
        self._open: list[Deployment] = []
        self._from_file: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._waking: dict[Deployment, asyncio.Task[None]] = {}

    @property
    def fleets(self) -> list[Fleet]:
        return [one.fleet for one in self._open]

    def fleet_with(self, worker_id: int) -> Fleet:
        by_worker = {worker.id: fleet for fleet in self.fleets for worker in fleet.workers}
        if worker_id not in by_worker:
            known = ", ".join(map(str, sorted(by_worker)))
            raise RequestError(f"there is no worker {worker_id}; there are {known}", "NOT_FOUND")
        return by_worker[worker_id]

    async def boot(self, first: Sequence[tuple[Listed, Applicant, HostPlan]]) -> None:
        """Starts the processes of the server's first models. `enlist_all` comes next."""
        for listed, applicant, plan in first:
            self.deployments[applicant.name] = one = await self._deploy(listed, applicant, plan)
            if not listed.settings.models.load_on_demand:
                self._residence.residents[self._attach(one, plan)] = applicant.share
        self._from_file = set(self.deployments)
        await asyncio.sleep(0)

    def enlist_all(self) -> None:
        for one in self.deployments.values():
            one.read_texts()
            self._enlist(one)

    async def started(self) -> None:
        """Raises if one of the first workers cannot start."""
        for one in self.deployments.values():
            await one.agent.started() if one.agent else None
        if any(agent.supervisors for agent in self._residence.residents):
            async with self._residence.changing():
                pass  # after which it follows the limits

    async def stop(self) -> None:
        self._residence.stop_following()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._residence.stop_following()
        await asyncio.gather(*(one.close() for one in self._open))

    async def load(self, texts: Mapping[str, str]) -> ServedModel:
        """`texts` are its settings, as in a file. A caller that leaves does not stop it."""

        async def load() -> ServedModel:
            return await self._load(self._configuration.for_another(texts))

        return await self._for_admin(load)

    async def unload(self, name: str) -> None:
        await self._for_admin(partial(self._unload, name))

    async def reload(self) -> list[str]:
        return await self._for_admin(self._reload)

    async def let_idle_ones_go(self) -> NoReturn:
        def is_overdue(one: Deployment) -> bool:
            seconds = one.listed.settings.models.idle_timeout
            return _can_rest(one) and 0 < seconds < time.monotonic() - one.model.last_used

        while True:
            has_some = any(map(_is_on_demand, self.deployments.values()))
            await asyncio.sleep(_IDLE_POLL_SECONDS if has_some else 5)
            if any(map(is_overdue, self.deployments.values())):
                async with self._residence.changing():
                    for one in list(self.deployments.values()):
                        await self._rest(one) if is_overdue(one) else None
                    await self._residence.spread_out()

    async def _for_admin(self, change: Callable[[], Coroutine[Any, Any, _Result]]) -> _Result:
        if self.has_other_hosts:
            cause = (
                "a server that other hosts can join has one model, which takes a restart to change"
            )
            raise RequestError(cause, "FAILED_PRECONDITION")
        try:
            return await asyncio.shield(self._spawn(change()))
        except RequestError:
            raise
        except _REFUSALS as error:
            raise RequestError(str(error), "FAILED_PRECONDITION") from None

    def _spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        """In a context of its own, so that it is not charged to the call that began it."""

        def forget(task: asyncio.Task[_Result]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                _log.warning("a change of models has failed: %s", error)

        self._tasks.add(task := asyncio.create_task(work, context=contextvars.Context()))
        task.add_done_callback(forget)
        return task

    async def _load(self, listed: Listed) -> ServedModel:
        if not listed.settings.has_own_workers:
            raise PaddockError("a model needs at least one worker")
        machine = self._residence.machine
        applicant = await in_thread(
            lambda: fetch(listed, preview(listed, _log.info), machine, _log.info)
        )
        async with self._residence.changing():
            old = self.deployments.get(applicant.name)
            if _is_wanted_later(listed, old):
                plan = await in_thread(partial(self._residence.plan_alone, applicant))
                new = await self._prepare(listed, applicant, plan)
                self._switch(old, new)
            else:
                new = await self._roll_out(listed, applicant, old)
        _log.info("%s is loaded, with the digest %s", applicant.name, new.model.digest[:12])
        return new.model

    async def _roll_out(
        self, listed: Listed, applicant: Applicant, old: Deployment | None
    ) -> Deployment:
        residence, replaced = self._residence, old.agent if old else None
        arrangement, is_beside = await self._find_room(applicant, replaced)
        plan = await in_thread(partial(residence.settle, applicant, arrangement))
        new = await self._prepare(listed, applicant, plan)
        try:
            if is_beside or old is None:
                await self._start(new, plan, arrangement, replaced)
                self._switch(old, new)
            else:
                others = [one for one in residence.residents if one is not replaced]
                agent = self._attach(new, plan, starts_all=False)
                await replace_in_place(old, agent, partial(self._switch, old, new))
                residence.residents[agent] = applicant.share
                await residence.move(others, arrangement)
        except _REFUSALS:
            if new.model in self.models.unlisted:
                await self._close(new)
            raise
        return new

    async def _find_room(
        self, applicant: Applicant, replaced: Agent | None
    ) -> tuple[Arrangement, bool]:
        """And whether the replaced one can stay meanwhile. The mildest way comes first."""
        arrange = partial(self._residence.arrange, [applicant], replaced)
        deadline = time.monotonic() + _LEAVING_SECONDS
        while True:
            found = []
            for stays in (True, False) if replaced else (True,):
                with contextlib.suppress(*_REFUSALS):
                    found.append((await in_thread(partial(arrange, stays)), stays))
            if found:  # a context is for good, and so counts for more than a smooth start
                return max(found, key=lambda one: one[0].fitted[0].context)
            if resting := [
                one
                for one in self.deployments.values()
                if _can_rest(one) and one.agent is not replaced
            ]:
                await self._rest(min(resting, key=lambda one: one.model.last_used))
            elif self._residence.leaving and time.monotonic() < deadline:
                await asyncio.sleep(_IDLE_POLL_SECONDS)
            else:
                return await in_thread(partial(arrange, True, True)), True

    async def _start(
        self, one: Deployment, plan: HostPlan, arrangement: Arrangement, replaced: Agent | None
    ) -> None:
        """The others move only once it serves, unless it needs some of their memory."""
        residence = self._residence
        others = [agent for agent in residence.residents if agent is not replaced]
        if arrangement.resizes:
            await residence.move(others, arrangement)
        await (agent := self._attach(one, plan)).started()
        if not arrangement.resizes:
            await residence.move(others, arrangement)
        residence.residents[agent] = one.applicant.share

    async def _prepare(self, listed: Listed, applicant: Applicant, plan: HostPlan) -> Deployment:
        one = await self._deploy(listed, applicant, plan)
        try:
            await in_thread(one.read_texts)
        except PaddockError:
            self._open.remove(one)
            await one.close()
            raise
        self.models.unlisted[one.model] = "loading"
        for note in plan.notes:
            _log.warning("%s: %s", applicant.name, note)
        return one

    async def _deploy(self, listed: Listed, applicant: Applicant, plan: HostPlan) -> Deployment:
        one = await Deployment.open(listed, applicant, plan, self._metrics, self._worker_ids)
        one.fleet.observers.append(lambda _: self.on_change())
        self._open.append(one)
        return one

    def _attach(self, one: Deployment, plan: HostPlan, starts_all: bool = True) -> Agent:
        agent = one.agent = self._residence.agent_for(plan, one.fleet.local_dial, starts_all)
        agent.attach(partial(one.fleet.take_report, agent))
        return agent

    def _enlist(self, one: Deployment) -> None:
        model = one.model
        self.deployments[model.name], self.models.by_name[model.name] = one, model
        self.models.unlisted.pop(model, None)
        if one.agent is None:
            model.is_idle, model.gate = True, partial(self._wait_for_wake, one)
        self.on_change()

    def _switch(self, old: Deployment | None, new: Deployment) -> None:
        self._enlist(new)
        if old:
            self._see_off(old)

    def _see_off(self, one: Deployment) -> asyncio.Task[None]:
        """It gets no more requests, and goes when its last has ended."""
        self.models.unlisted[one.model] = "leaving"
        if agent := one.agent:
            del self._residence.residents[agent]
            self._residence.leaving.add(agent)

        async def close_when_empty() -> None:
            await one.model.emptied()
            await self._close(one)
            self._residence.leaving -= {agent}

        return self._spawn(close_when_empty())

    async def _close(self, one: Deployment) -> None:
        await one.close()
        self._open.remove(one)
        del self.models.unlisted[one.model]
        one.model.gate = None
        asyncio.get_running_loop().call_later(_IDLE_POLL_SECONDS, _collect_garbage)

    async def _unload(self, name: str) -> None:
        async with self._residence.changing():
            if (one := self.deployments.pop(name, None)) is None:
                known = ", ".join(map(repr, self.deployments)) or "none"
                cause = f"no model is called {name[:200]!r}; this server has {known}"
                raise RequestError(cause, "NOT_FOUND")
            del self.models.by_name[name]
            going = self._see_off(one)
            self.on_change()
        await going
        async with self._residence.changing():
            await self._residence.spread_out()
        _log.info("%s is unloaded", name)

    async def _reload(self) -> list[str]:
        if self._configuration.file is None:
            raise PaddockError("this server was started without a settings file")
        self._configuration, needs_restart = self._configuration.again()
        wanted = {one.settings.name: one for one in self._configuration.read()[1]}
        changes = []
        for name in sorted(self._from_file & self.deployments.keys() - wanted.keys()):
            await self._unload(name)
            changes.append(f"{name} is unloaded.")
        self._from_file = set(wanted)
        for name, one in wanted.items():
            if (old := self.deployments.get(name)) is None or old.listed != one:
                await self._load(one)
                changes.append(f"{name} {'has its new settings' if old else 'is loaded'}.")
        return changes + [f"{name} has changed, which takes a restart." for name in needs_restart]

    async def _rest(self, one: Deployment) -> None:
        assert one.agent is not None
        del self._residence.residents[one.agent]
        one.model.is_idle, one.model.gate = True, partial(self._wait_for_wake, one)
        await one.stop_workers()
        _log.info("%s is idle, and has been let go", one.model.name)

    async def _wait_for_wake(self, one: Deployment) -> None:
        if one not in self._waking:
            self._waking[one] = task = self._spawn(self._wake(one))
            task.add_done_callback(lambda _: self._waking.pop(one))
        try:
            await asyncio.shield(self._waking[one])
        except _REFUSALS:
            cause = f"the model {one.model.name!r} cannot be loaded now; the server's log says why"
            raise RequestError(cause, "UNAVAILABLE", retry_after=5) from None

    async def _wake(self, one: Deployment) -> None:
        """From the files that it has held open, so that nothing is fetched."""
        async with self._residence.changing():
            if self.deployments.get(one.model.name) is not one:
                return
            arrangement, _ = await self._find_room(one.applicant, None)
            plan = await in_thread(partial(self._residence.settle, one.applicant, arrangement))
            try:
                await self._start(one, plan, arrangement, None)
            except _REFUSALS:
                await one.stop_workers()
                raise
            one.model.is_idle, one.model.gate, one.model.last_used = False, None, time.monotonic()


def _collect_garbage() -> None:
    """A model is frozen, so that collections are short. Its cycles would keep its files open."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _is_on_demand(one: Deployment) -> bool:
    return one.listed.settings.models.load_on_demand


def _can_rest(one: Deployment) -> bool:
    return _is_on_demand(one) and not (one.model.is_idle or one.model.open_calls)


def _is_wanted_later(listed: Listed, old: Deployment | None) -> bool:
    """A version that is in use is replaced only by one that has shown that it starts."""
    return listed.settings.models.load_on_demand and not (old and old.agent)
