"""Meets a controller's terms on this host: finds the same models, and plans for them."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from paddock.affinity import Limits, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.notation import counted, format_list, format_size
from paddock.affinity.planning.following import follow_limits
from paddock.affinity.planning.memory_plan import DoesNotFit
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.contract.wire import fields_of
from paddock.host.fitting import CacheTooSmall, Reserve
from paddock.host.joining.identity import find_difference
from paddock.host.planning import HostPlan, Machine, fetch_weights, plan_host
from paddock.host.settings import JoinerSettings, ModelSettings
from paddock.models.checkpoint import Checkpoint
from paddock.models.opening import preview
from paddock.proto import join_pb2 as join

_log = logging.getLogger("paddock")

# This process, which takes the controller's place in its host's plan.
_OWN = Reserve(128 << 20)


def meet(terms: join.Terms, settings: JoinerSettings, given: Limits, claims: Claims) -> HostPlan:
    """`given` are the limits from before this process narrowed its own mask. It may download."""
    config = EngineConfig(**fields_of(terms.config))
    if config.device != settings.device:  # which decides what a worker needs
        raise PaddockError(f"the controller has --device {config.device}, and the host must too")
    if settings.instruction_set != "auto":
        config = replace(config, instruction_set=settings.instruction_set)
    wanted = _wanted(terms.models, settings.models)
    models = [
        _preview(*one, config.sees and not index, bool(settings.models.model))
        for index, one in enumerate(wanted)
    ]

    def read_machine() -> Machine:
        topology, now = read_topology(), read_limits()
        limits = follow_limits(given, now, topology)
        limits = replace(limits, free_memory=now.free_memory, memory_groups=now.memory_groups)
        return Machine(topology, limits, settings.placement.wishes(settings.device), claims)

    try:
        names = [name for name, _ in wanted]
        models = fetch_weights(names, models, config, read_machine(), _OWN, _log.info)
        for theirs, (name, revision), model in zip(terms.models, wanted, models, strict=True):
            if difference := find_difference(theirs, name, revision, model):
                raise PaddockError(difference)
        chosen = plan_host(models, config, read_machine(), _OWN)
    except DoesNotFit as error:
        hint = "the controller's --max-model-len and --weights decide what a worker needs"
        raise PaddockError(f"{error}; {hint}") from None
    except CacheTooSmall as error:
        raise PaddockError(
            f"{error} on the host, or lower the controller's --max-model-len"
        ) from None
    for warning in chosen.plan.warnings:
        _log.warning("%s", warning)
    for one in chosen.plan.workers:
        _log.info(
            "planned a worker of %s%s on CPUs %s, with %s of KV cache",
            counted(one.threads, "thread"),
            f" in {len(one.teams)} teams" if len(one.teams) > 1 else "",
            format_list(one.cpus),
            format_size(one.kv_bytes),
        )
    return chosen


def _wanted(
    served: Sequence[join.ModelIdentity], own: ModelSettings
) -> list[tuple[str, str | None]]:
    wanted = [(model.name, model.revision or None) for model in served]
    if own.model and own.model != served[0].name:
        wanted[0] = own.model, own.revision
    elif own.revision:
        wanted[0] = served[0].name, own.revision
    return wanted


def _preview(name: str, revision: str | None, sees: bool, is_own: bool) -> Checkpoint:
    try:
        return preview(name, revision, sees, _log.info)
    except PaddockError as error:
        if is_own or not name.startswith("/"):
            raise
        hint = "name this host's copy of the controller's model as MODEL"
        raise PaddockError(f"{error}; {hint}") from None
