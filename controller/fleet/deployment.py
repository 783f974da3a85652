"""One version of a model on a server: from its settings to its workers."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import cast

from paddock.affinity import Wishes
from paddock.controller.configuration import Listed
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.footprint import reserve_for
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.routing.router import Router
from paddock.controller.served_model import ServedModel
from paddock.host.agent import Agent
from paddock.host.planning import HostPlan, Machine, fetch_weights
from paddock.host.sharing import Applicant
from paddock.models.checkpoint import Checkpoint
from paddock.models.opening import Announce, preview_models


def preview(listed: Listed, announce: Announce) -> Applicant:
    """No weights are downloaded."""
    settings, names = listed.settings, listed.settings.models
    models = preview_models(
        names.model, names.revision, names.draft_model, settings.engine.sees, announce
    )
    wishes = Wishes(workers=0)
    if settings.has_own_workers:
        wishes = settings.placement.wishes(settings.engine.device)
    reserve = reserve_for(settings.service, models[0].config.vocab_size)
    config = listed.engine_for(models[0].context_length)
    return Applicant(settings.name, models, config, wishes, names.share, reserve)


def fetch(listed: Listed, applicant: Applicant, machine: Machine, announce: Announce) -> Applicant:
    """One that would not fit even alone is refused first."""
    previews, own = (
        cast(list[Checkpoint], applicant.models),
        machine._replace(wishes=applicant.wishes),
    )
    names = listed.settings.models.listed
    models = fetch_weights(names, previews, applicant.config, own, applicant.reserve, announce)
    return applicant._replace(models=models)


@dataclass(eq=False)
class Deployment:
    listed: Listed
    applicant: Applicant
    plan: HostPlan
    router: Router
    fleet: Fleet
    listening: contextlib.AsyncExitStack
    model: ServedModel = field(init=False)
    agent: Agent | None = None  # none while it is idle

    @classmethod
    async def open(
        cls,
        listed: Listed,
        applicant: Applicant,
        plan: HostPlan,
        metrics: Metrics,
        ids: Iterator[int],
    ) -> "Deployment":
        service = listed.settings.service
        router = Router(metrics, service.routing, service.max_queued, applicant.name)
        fleet = Fleet(router, plan.config, plan.footprint.specs[0], metrics, ids)
        await (listening := contextlib.AsyncExitStack()).enter_async_context(fleet.listening())
        # Whenever it is loaded again, it must hold the context that clients were promised.
        applicant = applicant._replace(config=replace(applicant.config, max_model_len=plan.context))
        return cls(listed, applicant, plan, router, fleet, listening)

    def read_texts(self) -> None:
        """Its tokenizer and its templates. That takes long enough to do while the workers start."""
        settings, plan = self.listed.settings, self.plan
        origin = settings.models.model
        self.model = ServedModel(
            origin, plan.models[0], plan.config, settings.requests, self.router
        )

    async def stop_workers(self) -> None:
        if agent := self.agent:
            self.agent = None
            agent.attach(None)
            self.fleet.dismiss(agent)
            await agent.stop()

    async def close(self) -> None:
        await self.stop_workers()
        await self.listening.aclose()
