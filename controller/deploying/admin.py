"""Load, unload and reload: from an admin call to this controller, or to one of its replicas."""

import asyncio
import contextlib
import logging
from collections.abc import Container, Coroutine, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from paddock.contract.errors import PaddockError, RequestError
from paddock.controller.configuration import Configuration, Listed
from paddock.controller.deploying.adapters import (
    find_base,
    is_bare_adapter,
    open_adapters,
    open_together,
)
from paddock.controller.deploying.deployment import Deployment, fetch, preview
from paddock.controller.deploying.manager import ModelManager
from paddock.controller.served_model import ServedModel
from paddock.host.residence import REFUSALS
from paddock.host.sharing import Applicant
from paddock.limits.threads import in_thread
from paddock.models.adapters.adapter import Adapter
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub.download import commit_of
from paddock.proto import join_pb2 as join

_Result = TypeVar("_Result")
_log = logging.getLogger("paddock")


class ModelAdmin:
    """A caller that leaves does not stop a change."""

    def __init__(
        self, configuration: Configuration, manager: ModelManager, is_joinable: bool
    ) -> None:
        self._configuration, self.manager, self._is_joinable = configuration, manager, is_joinable
        self._deployments, self._changing = manager.deployments, manager.residence.changing
        self._from_file = {
            name for one in self._deployments.values() for name in _names(one.listed)
        }
        self._following = asyncio.Lock()

    async def load(self, texts: Mapping[str, str]) -> ServedModel:
        """`texts` are its settings, as in a file."""
        return await self._for_caller(self._load(texts, None))

    async def unload(self, name: str) -> None:
        await self._for_caller(self._unload(name, None))

    async def reload(self) -> list[str]:
        return await self._for_caller(self._reload(None))

    def follow(self, heard: Iterable[join.Change]) -> asyncio.Task[None]:
        """Makes the changes that other controllers have made."""

        async def follow(changes: list[join.Change]) -> None:
            async with self._following:
                for change in changes:
                    try:
                        if change.kind == "load":
                            await self._load(change.settings, change)
                        elif change.kind == "reload":
                            await self._reload(change)
                        elif change.name in self._names():
                            await self._unload(change.name, change)
                        else:
                            self.manager.changes.last[change.name] = change
                    except REFUSALS as error:
                        _log.warning(
                            "another controller's %s has failed here: %s", change.kind, error
                        )

        return self.manager.spawn(follow(self.manager.changes.take_new(heard)))

    async def _for_caller(self, change: Coroutine[Any, Any, _Result]) -> _Result:
        try:
            return await asyncio.shield(self.manager.spawn(change))
        except RequestError:
            raise
        except REFUSALS as error:
            raise RequestError(str(error), "FAILED_PRECONDITION") from None

    @contextlib.contextmanager
    def _announcing(
        self, heard: join.Change | None, kind: str, name: str, texts: Mapping[str, str]
    ) -> Iterator[None]:
        """At its start, since a rollout without room needs every controller's consent."""
        changes = self.manager.changes
        earlier = changes.last.get(name)
        changes.last[name] = heard or changes.record(kind, name, texts)
        self.manager.publish()
        try:
            yield
        except REFUSALS:
            changes.restore(name, earlier)
            self.manager.publish()
            raise

    def _names(self) -> dict[str, Deployment]:
        return {name: one for one in self._deployments.values() for name in _names(one.listed)}

    async def _load(self, texts: Mapping[str, str], heard: join.Change | None) -> ServedModel:
        given = self._configuration.for_another(texts)
        listed = await in_thread(partial(open_adapters, given, _log.info))
        name, served = listed.settings.name, [one.listed for one in self._deployments.values()]
        if base := find_base(listed, served):
            own = {"model": given.settings.models.model, "name": name}
            own |= {"base_model": base.settings.name} | _pinned(given, listed.adapters[name])
            with self._announcing(heard, "load", name, own):
                one = await self._change_adapters(base.settings.name, listed.adapters, ())
            model = one.model.adapted[name]
        else:
            if "base_model" not in listed.own:
                await in_thread(partial(self._suggest_base, listed))
            applicant = await in_thread(partial(preview, listed, _log.info))
            first = listed.adapters.get(name) or applicant.models[0]
            assert isinstance(first, Adapter | Checkpoint)
            with self._announcing(heard, "load", name, {**texts, **_pinned(given, first)}):
                model = (await self._install(listed, applicant)).model
        _log.info("%s is loaded, with the digest %s", name, model.digest[:12])
        return model

    def _suggest_base(self, listed: Listed) -> None:
        """Before a second copy of a base is fetched, only because it has another name here."""
        if not is_bare_adapter(listed) or listed.settings.name in self._deployments:
            return
        for one in list(self._deployments.values()):
            try:
                listed._replace(settings=one.listed.settings).engine_for(one.model.checkpoint)
            except PaddockError:
                continue
            base = listed.settings.models.model
            raise PaddockError(
                f"the adapter's base, {base}, is not served; put it on {one.name} with "
                f"--base-model {one.name}, or load its base with --base-model {base}"
            )

    async def _install(self, listed: Listed, applicant: Applicant) -> Deployment:
        """It takes over the adapters of an old version."""
        if not (listed.settings.has_own_workers or self._is_joinable):
            raise PaddockError("a model needs at least one worker")
        machine, name = self.manager.residence.machine, listed.settings.name
        applicant = await in_thread(partial(fetch, listed, applicant, machine, _log.info))
        async with self._changing():
            old = self._deployments[name].listed.adapters if name in self._deployments else {}
            kept = {own: one for own, one in old.items() if own != name}
            return await self._roll_out(
                listed._replace(adapters=kept | {**listed.adapters}), applicant
            )

    async def _roll_out(self, listed: Listed, applicant: Applicant) -> Deployment:
        self._check_names(listed)
        config = await in_thread(partial(listed.engine_for, applicant.models[0]))
        config = replace(applicant.config, adapter_size=config.adapter_size)
        return await self.manager.install(listed, applicant._replace(config=config))

    async def _change_adapters(
        self, base: str, added: Mapping[str, Adapter], removed: Container[str]
    ) -> Deployment:
        """Only one that is larger than its workers have room for takes a rollout."""
        async with self._changing():
            if (one := self._deployments.get(base)) is None:
                raise PaddockError(f"{base} has been unloaded")
            kept = {name: own for name, own in one.listed.adapters.items() if name not in removed}
            listed = one.listed._replace(adapters=kept | {**added})
            self._check_names(listed)
            # Only the new ones are measured, so that a load takes no longer among a thousand.
            measure = partial(listed._replace(adapters=added).engine_for, one.model.checkpoint)
            if added and (await in_thread(measure)).adapter_size > one.plan.config.adapter_size:
                _log.info("%s gets new workers, with room for such adapters", base)
                return await self._roll_out(listed, one.applicant)
            one.model.offer(await in_thread(partial(one.model.with_adapters, listed.adapters)))
            one.listed = listed
            return one

    def _check_names(self, listed: Listed) -> None:
        for name, owner in self._names().items():
            if name in _names(listed) and owner.name != listed.settings.name:
                kind = "a model" if name == owner.name else f"an adapter on {owner.name}"
                raise PaddockError(f"{name!r} is the name of {kind}; unload that first")

    async def _unload(self, name: str, heard: join.Change | None) -> None:
        if (one := (names := self._names()).get(name)) is None:
            known = ", ".join(map(repr, names)) or "none"
            cause = f"no model is called {name[:200]!r}; this server has {known}"
            raise RequestError(cause, "NOT_FOUND")
        for adapter in _names(one.listed) - {name} if name == one.name and not heard else ():
            self.manager.changes.record("unload", adapter, {})
        with self._announcing(heard, "unload", name, {}):
            await self._remove(name, one.name)

    async def _remove(self, name: str, base: str) -> None:
        if name != base:
            await self._change_adapters(base, {}, [name])
        else:
            async with self._changing():
                going = self.manager.remove(name) if name in self._deployments else None
            if going:
                await going
            async with self._changing():
                await self.manager.residence.spread_out()
        _log.info("%s is unloaded", name)

    async def _reload(self, heard: join.Change | None) -> list[str]:
        if self._configuration.file is None:
            raise PaddockError("this server was started without a settings file")
        self._configuration, needs_restart = self._configuration.again()
        listed = await in_thread(partial(open_together, self._configuration.read()[1], _log.info))
        wanted, news = {name: one for one in listed for name in _names(one)}, []
        with self._announcing(heard, "reload", "", {}):
            for name in sorted(self._from_file):
                owner = self._names().get(name)
                if owner and (name not in wanted or wanted[name].settings.name != owner.name):
                    await self._remove(name, owner.name)
                    news.append(f"{name} is unloaded.")
            self._from_file = set(wanted)
            for one in listed:
                news += await self._follow_file(one)
        return news + [f"{name} has changed, which takes a restart." for name in needs_restart]

    async def _follow_file(self, listed: Listed) -> list[str]:
        old = self._deployments.get(name := listed.settings.name)
        had = old.listed.adapters if old else {}
        new = {own: one for own, one in listed.adapters.items() if one != had.get(own)}
        if (
            old is None
            or old.listed.settings != listed.settings
            or had.get(name) != listed.adapters.get(name)
        ):
            applicant = await in_thread(partial(preview, listed, _log.info))
            await self._install(listed, applicant)
            return [f"{name} {'has its new settings' if old else 'is loaded'}."]
        if new:
            await self._change_adapters(name, new, ())
        return [f"{own} is loaded." for own in new]


def _names(listed: Listed) -> set[str]:
    return {listed.settings.name, *listed.adapters}


def _pinned(given: Listed, files: Adapter | Checkpoint) -> dict[str, str]:
    """A branch on the hub may be elsewhere in another controller's cache."""
    commit = commit_of(files.folder.origin)
    is_path = Path(given.settings.models.model).is_absolute()
    return {"revision": commit} if commit and not is_path else {}
