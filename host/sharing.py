"""Fits several models to one machine: those that are new, beside those that run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from paddock.affinity import Limits, Placement, PlacementError, Plan, Topology, Wishes, plan
from paddock.affinity.planning.dividing import Tenant, plan_together
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.host.fitting import Fitted, Reserve, fit
from paddock.host.footprint import Footprint
from paddock.host.planning import HostPlan
from paddock.host.replanner import plan_leniently
from paddock.models.graph.measure import products
from paddock.models.model import Model


class Applicant(NamedTuple):
    name: str
    models: Sequence[Model]  # with its draft model, if any
    config: EngineConfig
    wishes: Wishes
    share: float | None
    reserve: Reserve


class Incumbent(NamedTuple):
    plan: HostPlan
    wishes: Wishes
    share: float | None
    workers: Sequence[Placement]


class Arrangement(NamedTuple):
    fitted: list[Fitted]  # for each applicant
    moves: list[Plan]  # for each incumbent
    resizes: bool = False  # the incumbents' caches

    @property
    def plans(self) -> list[Plan]:
        return [*self.moves, *(one.plan for one in self.fitted)]


def arrange(
    topology: Topology,
    limits: Limits,
    applicants: Sequence[Applicant],
    incumbents: Sequence[Incumbent] = (),
    beside: Sequence[Placement] = (),
    resizes: bool = False,
) -> Arrangement:
    """Unless it `resizes`, the incumbents keep their memory, and only move to other cores."""
    fitted: dict[str, Fitted] = {}

    def fit_one(one: Applicant, topology: Topology, limits: Limits, wishes: Wishes) -> Plan:
        try:
            fitted[one.name] = fit(one.models, one.config, topology, limits, wishes, one.reserve)
        except (PaddockError, PlacementError) as error:
            raise type(error)(f"{one.name}: {error}") if len(tenants) > 1 else error from None
        return fitted[one.name].plan

    tenants = []
    for own, wishes, share, workers in incumbents:
        held = 0 if resizes else sum(worker.peak_bytes for worker in workers)
        if held:
            wishes = replace(wishes, kv_bytes=min(worker.kv_bytes for worker in workers))
        # To make room for another, it must really fit. Otherwise serving comes first.
        move = (
            partial(plan, model=own.size) if applicants else partial(plan_leniently, size=own.size)
        )
        tenants.append(Tenant(own.size, wishes, _cost(own.models[0]), share, move, held))
    for one in applicants:
        size = one.reserve.added_to(Footprint(one.models, one.config).size())
        cost = _cost(one.models[0])
        tenants.append(Tenant(size, one.wishes, cost, one.share, partial(fit_one, one)))
    common = max((one.reserve.common for one in applicants), default=0)
    common = max([common, *(one.plan.reserve.common for one in incumbents)])
    plans = plan_together(topology, limits, tenants, common, beside) if tenants else []
    own_plans = zip(applicants, plans[len(incumbents) :], strict=True)
    made = [fitted[one.name]._replace(plan=chosen) for one, chosen in own_plans]
    return Arrangement(made, plans[: len(incumbents)], resizes)


def _cost(model: Model) -> int:
    return products(model.graph.body, model.graph.logits or model.graph.features)
