"""Fits models to this machine: the workers' places, and the context that all of them can hold."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import NamedTuple

from paddock.affinity import Limits, ModelSize, Placement, Plan, Topology, Wishes
from paddock.affinity.claims import Claims
from paddock.contract.cache_dir import open_private_folder
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.host.fitting import Fitted, Reserve, fit
from paddock.host.footprint import Footprint
from paddock.models.checkpoint import Checkpoint
from paddock.models.opening import Announce, complete


class Machine(NamedTuple):
    """What a plan is made from, besides the models."""

    topology: Topology
    limits: Limits
    wishes: Wishes
    claims: Claims

    @contextlib.contextmanager
    def turn(self) -> Iterator[Limits]:
        """The limits with others' claims, which stand until it ends."""
        if self.wishes.cores and (problem := self.claims.problem):
            raise PaddockError(f"--cores cannot tell which cores are free: {problem}")
        with self.claims.turn():
            yield replace(self.limits, claimed=self.claims.holders(self.topology.cpus))

    def claim(self, *plans: Plan) -> None:
        self.claims.hold({cpu for one in plans for worker in one.workers for cpu in worker.cpus})


@dataclass(frozen=True)
class HostPlan:
    models: Sequence[Checkpoint]  # the served one, and its draft model if there is one
    footprint: Footprint
    machine: Machine
    plan: Plan
    context: int
    size: ModelSize  # of any later worker, which must hold the context that clients were promised
    notes: tuple[str, ...]
    reserve: Reserve

    @property
    def config(self) -> EngineConfig:
        """With every choice made that is not a worker's own."""
        return replace(self.footprint.config, max_model_len=self.context)

    def config_for(self, placement: Placement) -> EngineConfig:
        return replace(self.footprint.config_for(placement), max_model_len=self.context)


def fetch_weights(
    names: Sequence[str],
    previews: Sequence[Checkpoint],
    config: EngineConfig,
    machine: Machine,
    reserve: Reserve,
    announce: Announce = lambda _: None,
) -> list[Checkpoint]:
    """What cannot fit is refused before it is downloaded."""
    if any(model.content.is_outline for model in previews):
        with machine.turn() as limits:
            fit(previews, config, machine.topology, limits, machine.wishes, reserve)
    return [complete(*pair, announce) for pair in zip(names, previews, strict=False)]


def plan_host(
    models: Sequence[Checkpoint], config: EngineConfig, machine: Machine, reserve: Reserve
) -> HostPlan:
    """With a wish for 0 workers, it plans none."""
    if machine.wishes.workers == 0:
        footprint = Footprint(models, config)
        chosen = Plan((), tuple(sorted(machine.limits.allowed(machine.topology.cpus))), (), ())
        return settle(models, Fitted(footprint, chosen, footprint.context), machine, reserve)
    require_backend(config)
    with machine.turn() as limits:
        fitted = fit(models, config, machine.topology, limits, machine.wishes, reserve)
        machine.claim(fitted.plan)
    return settle(models, fitted, machine, reserve)


def require_backend(config: EngineConfig) -> None:
    """What a worker would find missing is said before any starts."""
    if config.cache_dir:
        if config.uses_torch:
            raise PaddockError(
                "--cache-dir needs the native backend, whose blocks are always alike"
            )
        os.close(open_private_folder(config.cache_dir))
    if config.uses_torch and find_spec("torch") is None:
        flag = "--device cuda" if config.device == "cuda" else "--backend torch"
        raise PaddockError(f"{flag} needs PyTorch, which is not installed")


def settle(
    models: Sequence[Checkpoint], fitted: Fitted, machine: Machine, reserve: Reserve
) -> HostPlan:
    """It reads all the weights, for their digest."""
    footprint, chosen, context = fitted
    notes = models[0].notes(footprint.config.weights) + chosen.warnings
    # On all our cores, before the controller is confined and the workers need theirs.
    cpus = {*chosen.controller_cpus, *(cpu for one in chosen.workers for cpu in one.cpus)}
    for model in models:
        model.hash_on(cpus)
    size = replace(reserve.added_to(footprint.size()), kv_minimum=footprint.kv_bytes(context))
    return HostPlan(models, footprint, machine, chosen, context, size, notes, reserve)
