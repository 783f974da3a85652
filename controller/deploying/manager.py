"""The versions of a running server's models: it starts them, rolls them out and lets them go."""

import asyncio
import contextvars
import gc
import itertools
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Literal, NoReturn, TypeVar

from paddock.contract.errors import RequestError
from paddock.controller.configuration import Listed
from paddock.controller.deploying.changes import Changes
from paddock.controller.deploying.deployment import Deployment, plan_for_others
from paddock.controller.deploying.rollout import Rollout
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.fleet.joined_host import JoinedHost
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.routing.worker import Worker
from paddock.controller.served_model import ModelRegistry
from paddock.host.planning import HostPlan
from paddock.host.residence import REFUSALS, Residence, Room
from paddock.host.sharing import Applicant
from paddock.limits.threads import in_thread
from paddock.proto import join_pb2 as join

_Result = TypeVar("_Result")
_log = logging.getLogger("paddock")

_IDLE_POLL_SECONDS = 0.25


class ModelManager:
    """Its changes are for callers within `residence.changing()`."""

    def __init__(self, residence: Residence, metrics: Metrics, changes: Changes) -> None:
        self.residence, self.changes, self.models = residence, changes, ModelRegistry()
        self.deployments: dict[str, Deployment] = {}
        self.versions: dict[int, Deployment] = {}  # with those that are loading or leaving
        self.hosts: list[JoinedHost] = []
        self.observers: list[Callable[[Worker | None], None]] = []  # of readiness
        self._metrics, self._worker_ids = metrics, itertools.count()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._waking: dict[Deployment, asyncio.Task[None]] = {}
        self._booting: list[asyncio.Future[None]] = []

    @property
    def fleets(self) -> list[Fleet]:
        return [one.fleet for one in self.versions.values()]

    def fleet_with(self, worker_id: int) -> Fleet:
        by_worker = {worker.id: fleet for fleet in self.fleets for worker in fleet.workers}
        if worker_id not in by_worker:
            known = ", ".join(map(str, sorted(by_worker)))
            raise RequestError(f"there is no worker {worker_id}; there are {known}", "NOT_FOUND")
        return by_worker[worker_id]

    def add_host(self, host: JoinedHost) -> None:
        self.hosts.append(host)
        self.publish()
        self._notify()

    def remove_host(self, host: JoinedHost) -> None:
        self.hosts.remove(host)
        self._notify()

    def publish(self) -> None:
        """Tells the joined hosts what to run."""
        if self.hosts:
            terms = join.Terms(
                versions=[one.for_hosts() for one in self.versions.values()],
                changes=join.Changes(changes=self.changes.last.values()),
            )
            for host in self.hosts:
                host.give_terms(terms)

    async def boot(self, first: Sequence[tuple[Listed, Applicant, HostPlan]]) -> None:
        """Starts the processes of the server's first models. `enlist_all` comes next."""
        for listed, applicant, plan in first:
            self.deployments[applicant.name] = one = await self._deploy(listed, applicant, plan)
            one.state = "resting" if one.is_on_demand else "serving"
            if listed.settings.has_own_workers and not one.is_on_demand:
                one.attach(agent := self.residence.agent_for(plan))
                self.residence.residents[agent] = applicant.share
                self._booting.append(asyncio.ensure_future(agent.start(plan.plan.workers)))
        await asyncio.sleep(0)

    def enlist_all(self) -> None:
        for one in self.deployments.values():
            one.read_texts()
            self._enlist(one)

    async def started(self) -> None:
        """Raises if one of the first workers cannot start."""
        await asyncio.gather(*self._booting)
        async with self.residence.changing():
            pass  # after which it follows the limits

    async def stop(self) -> None:
        self.residence.stop_following()
        for task in (tasks := [*self._tasks, *self._booting]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.residence.stop_following()
        await asyncio.gather(*map(self._close, list(self.versions.values())))

    def spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        """In a context of its own, so that it is not charged to the call that began it."""

        def forget(task: asyncio.Task[_Result]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                _log.warning("a change of models has failed: %s", error)

        self._tasks.add(task := asyncio.create_task(work, context=contextvars.Context()))
        task.add_done_callback(forget)
        return task

    async def install(self, listed: Listed, applicant: Applicant) -> Deployment:
        """A version that is in use is replaced only by one that has shown that it starts."""
        old = self.deployments.get(applicant.name)
        is_for_later = listed.settings.models.load_on_demand and (not old or old.state == "resting")
        plan, room = await self._plan(listed, applicant, old, is_for_later)
        new = await self._deploy(listed, applicant, plan)
        try:
            await in_thread(new.read_texts)
            self.models.unlisted[new.model] = "loading"
            for note in plan.notes:
                _log.warning("%s: %s", applicant.name, note)
            if is_for_later:
                self._switch(old, new)
            else:
                await self._bring_up(old, new, plan, room, partial(self._switch, old, new))
        except REFUSALS:
            if self.deployments.get(new.name) is not new:
                await self._close(new)
                await self.residence.spread_out()
            raise
        return new

    def remove(self, name: str) -> asyncio.Task[None]:
        """The task ends with its last request."""
        del self.models.by_name[name]
        going = self._see_off(self.deployments.pop(name))
        self._notify()
        return going

    async def let_idle_ones_go(self) -> NoReturn:
        def is_overdue(one: Deployment) -> bool:
            seconds = one.listed.settings.models.idle_timeout
            return one.can_rest and 0 < seconds < time.monotonic() - one.model.traffic.last_used

        while True:
            has_some = any(one.is_on_demand for one in self.deployments.values())
            await asyncio.sleep(_IDLE_POLL_SECONDS if has_some else 5)
            if any(map(is_overdue, self.deployments.values())):
                async with self.residence.changing():
                    for one in filter(is_overdue, list(self.deployments.values())):
                        await self._rest(one)
                    await self.residence.spread_out()

    async def _plan(
        self, listed: Listed, applicant: Applicant, old: Deployment | None, is_for_later: bool
    ) -> tuple[HostPlan, Room | None]:
        residence = self.residence
        if not listed.settings.has_own_workers:
            return await in_thread(partial(plan_for_others, applicant, residence.machine)), None
        if is_for_later:
            return await in_thread(partial(residence.plan_alone, applicant)), None
        room = await residence.find_room(
            [applicant], old.agent if old else None, partial(self._rest_any, old)
        )
        return await in_thread(partial(residence.settle, applicant, room)), room

    async def _deploy(self, listed: Listed, applicant: Applicant, plan: HostPlan) -> Deployment:
        one = await Deployment.open(listed, applicant, plan, self._metrics, self._worker_ids)
        one.fleet.observers.append(self._notify)
        if not listed.settings.has_own_workers:
            one.router.refuse("no worker has joined yet")
        self.versions[one.id] = one
        self.publish()
        return one

    async def _bring_up(
        self,
        old: Deployment | None,
        new: Deployment,
        plan: HostPlan,
        room: Room | None,
        switch: Callable[[], None],
    ) -> None:
        async def start_here(rollout: Rollout) -> None:
            if room:
                new.attach(agent := self.residence.agent_for(plan))
                shares = {agent: new.applicant.share}
                if failures := await self.residence.move_in(shares, room, rollout.release):
                    raise failures[agent]

        async def try_again() -> bool:
            if has_rested := await self._rest_any(old):
                new.attempt += 1
                self.publish()
            return has_rested

        new.state, new.replaces, new.attempt = "trial", old.id if old else None, new.attempt + 1
        self.publish()
        rollout = Rollout(old, new, self.hosts, switch)
        await rollout.run(start_here(rollout), try_again)

    def _enlist(self, one: Deployment) -> None:
        model = one.model
        self.deployments[model.name], self.models.by_name[model.name] = one, model
        self.models.unlisted.pop(model, None)
        model.traffic.can_wake = lambda: one.listed.settings.has_own_workers or bool(self.hosts)
        self._set_state(one, "resting" if one.state == "resting" else "serving")

    def _set_state(self, one: Deployment, state: Literal["resting", "serving"]) -> None:
        traffic, one.state = one.model.traffic, state
        traffic.is_idle, traffic.last_used = state == "resting", time.monotonic()
        traffic.gate = partial(self._wait_for_wake, one) if traffic.is_idle else None
        self.publish()
        self._notify()

    def _switch(self, old: Deployment | None, new: Deployment) -> None:
        self._enlist(new)
        if old:
            self._see_off(old)

    def _see_off(self, one: Deployment) -> asyncio.Task[None]:
        """It gets no more requests, and goes when its last has ended."""
        self.models.unlisted[one.model] = "leaving"
        if one.state != "resting":
            one.state = "leaving"
        if one.agent:
            self.residence.see_off(one.agent)
        self.publish()

        async def close_when_empty() -> None:
            await one.model.traffic.emptied()
            await self._close(one)

        return self.spawn(close_when_empty())

    async def _close(self, one: Deployment) -> None:
        one.state = "resting"
        self.publish()
        await one.stop_workers(self.residence)
        await one.listening.aclose()
        del self.versions[one.id]
        self.publish()
        if model := getattr(one, "model", None):  # its texts may have been at fault
            self.models.unlisted.pop(model, None)
            model.traffic.gate = None
        asyncio.get_running_loop().call_later(_IDLE_POLL_SECONDS, _collect_garbage)

    async def _rest(self, one: Deployment) -> None:
        self._set_state(one, "resting")
        await one.stop_workers(self.residence)
        _log.info("%s is idle, and has been let go", one.name)

    async def _rest_any(self, but: Deployment | None) -> bool:
        """The one that has been idle for longest."""
        idle = [one for one in self.deployments.values() if one.can_rest and one is not but]
        if idle:
            await self._rest(min(idle, key=lambda one: one.model.traffic.last_used))
        return bool(idle)

    async def _wait_for_wake(self, one: Deployment) -> None:
        if one not in self._waking:
            self._waking[one] = task = self.spawn(self._wake(one))
            task.add_done_callback(lambda _: self._waking.pop(one))
        try:
            await asyncio.shield(self._waking[one])
        except REFUSALS:
            cause = f"the model {one.name!r} cannot be loaded now; the server's log says why"
            raise RequestError(cause, "UNAVAILABLE", retry_after=5) from None

    async def _wake(self, one: Deployment) -> None:
        """From the files that it has held open, so that nothing is fetched."""
        async with self.residence.changing():
            if self.deployments.get(one.name) is not one:
                return
            plan, room = await self._plan(one.listed, one.applicant, None, False)
            try:
                await self._bring_up(
                    None, one, plan, room, partial(self._set_state, one, "serving")
                )
            except REFUSALS:
                await self._rest(one)
                await self.residence.spread_out()
                raise

    def _notify(self, worker: Worker | None = None) -> None:
        for observer in self.observers:
            observer(worker)


def _collect_garbage() -> None:
    """A model is frozen, so that collections are short. Its cycles would keep its files open."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
