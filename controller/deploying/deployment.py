"""One version of a model on a server: from its settings to its workers."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, cast

from paddock.affinity import Wishes
from paddock.controller.configuration import Listed
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.footprint import reserve_for
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.routing.router import Router
from paddock.controller.served_model import ServedModel
from paddock.host.agent import Agent, Attachment
from paddock.host.joining.identity import identify
from paddock.host.planning import HostPlan, Machine, fetch_weights, plan_host
from paddock.host.residence import Residence
from paddock.host.sharing import Applicant
from paddock.models.checkpoint import Checkpoint
from paddock.models.opening import Announce, preview_models
from paddock.proto import join_pb2 as join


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
    config = listed.engine_for(models[0])
    return Applicant(settings.name, models, config, wishes, names.share, reserve)


def fetch(listed: Listed, applicant: Applicant, machine: Machine, announce: Announce) -> Applicant:
    """One that would not fit even alone is refused first."""
    if not listed.settings.has_own_workers:
        return applicant
    previews = cast(list[Checkpoint], applicant.models)
    own = machine._replace(wishes=applicant.wishes)
    names = listed.settings.models.listed
    models = fetch_weights(names, previews, applicant.config, own, applicant.reserve, announce)
    return applicant._replace(models=models)


def plan_for_others(applicant: Applicant, machine: Machine) -> HostPlan:
    """For a model that has workers only on joined hosts."""
    models = cast(list[Checkpoint], applicant.models)
    own = machine._replace(wishes=applicant.wishes)
    return plan_host(models, applicant.config, own, applicant.reserve)


@dataclass(eq=False)
class Deployment:
    listed: Listed
    applicant: Applicant
    plan: HostPlan
    router: Router
    fleet: Fleet
    listening: contextlib.AsyncExitStack
    id: int = field(default_factory=itertools.count().__next__)
    model: ServedModel = field(init=False)
    attachment: Attachment | None = None  # to its agent on this host, if it has one now
    # As join.proto's Version explains them.
    state: Literal["resting", "trial", "serving", "leaving"] = "resting"
    replaces: int | None = None
    attempt: int = 0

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

    @property
    def name(self) -> str:
        return self.applicant.name

    @property
    def agent(self) -> Agent | None:
        return self.attachment.agent if self.attachment else None

    @property
    def is_on_demand(self) -> bool:
        return self.listed.settings.models.load_on_demand

    @property
    def can_rest(self) -> bool:
        return self.is_on_demand and self.state == "serving" and not self.model.traffic.open_calls

    def read_texts(self) -> None:
        """Its tokenizer and its templates. That takes long enough to do while the workers start."""
        settings, plan = self.listed.settings, self.plan
        origin, adapters = settings.models.model, self.listed.adapters
        own = settings.requests, self.router, adapters.get(settings.name)
        self.model = ServedModel(origin, plan.models[0], plan.config, *own)
        self.model.offer(self.model.with_adapters(adapters))

    def attach(self, agent: Agent) -> None:
        self.attachment = Attachment(agent, self.fleet.local_dial, self.fleet.take_report)

    def for_hosts(self) -> join.Version:
        # No host should give up because a model that comes and goes does not fit just now.
        state = "trial" if self.is_on_demand and self.state == "serving" else self.state
        return join.Version(
            id=self.id, work=self._work, state=state, replaces=self.replaces, attempt=self.attempt
        )

    @cached_property
    def _work(self) -> join.Workload:
        settings, plan = self.listed.settings, self.plan
        names, placement = settings.models, vars(settings.placement)
        named = [(names.model, names.revision), (names.draft_model or "", None)]
        own = self.listed.own.intersection(join.OwnPlacement.DESCRIPTOR.fields_by_name)
        return join.Workload(
            name=self.name,
            models=[identify(*name, one) for name, one in zip(named, plan.models, strict=False)],
            config=join.EngineConfig(**vars(plan.config)),
            share=names.share,
            placement=join.OwnPlacement(**{name: placement[name] or None for name in own}),
        )

    async def stop_workers(self, residence: Residence) -> None:
        """Those on this host. Other hosts go by its state."""
        attachment, self.attachment = self.attachment, None
        if attachment:
            attachment.agent.detach(attachment)
        for host in {worker.host for worker in self.fleet.workers if worker.host}:
            self.fleet.dismiss(host)
        if attachment:
            await residence.stop(attachment.agent)
