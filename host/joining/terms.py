"""Meets a controller's terms on this host: finds the same models, and says what they need."""

import logging
from dataclasses import replace

from paddock.affinity import PlacementError
from paddock.affinity.planning.memory_plan import DoesNotFit
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.contract.wire import fields_of
from paddock.host.fitting import CacheTooSmall, Reserve
from paddock.host.joining.identity import find_difference
from paddock.host.planning import Machine, fetch_weights
from paddock.host.settings import JoinerSettings
from paddock.host.sharing import Applicant
from paddock.models.checkpoint import Checkpoint
from paddock.models.opening import complete, preview
from paddock.proto import join_pb2 as join

_log = logging.getLogger("paddock")

# This process, which takes the controller's place in its host's plan.
_OWN = Reserve(128 << 20, common=128 << 20)


def key_of(work: join.Workload) -> bytes:
    """Alike for controllers that ask for the same, whether or not they have the weights."""
    plain = join.Workload()
    plain.CopyFrom(work)
    for model in plain.models:
        for field in ("digest", "files_digest") if model.revision else ("name",):
            model.ClearField(field)
    return plain.SerializeToString(deterministic=True)


def meet(
    work: join.Workload, settings: JoinerSettings, machine: Machine, is_sole: bool
) -> Applicant:
    """It may download. If the host's own copy is not of a `sole` model, that is a mistake."""
    config = EngineConfig(**fields_of(work.config))
    if config.device != settings.device:  # which decides what a worker needs
        raise PaddockError(f"the controller has --device {config.device}, and the host must too")
    if settings.instruction_set != "auto":
        config = replace(config, instruction_set=settings.instruction_set)
    if disk := settings.disk:
        config = replace(config, cache_dir=disk[0], cache_dir_size=disk[1])
    wishes = replace(settings.placement, **fields_of(work.placement)).wishes(settings.device)
    machine, own = machine._replace(wishes=wishes), settings.models

    def find(index: int, theirs: join.ModelIdentity) -> Checkpoint:
        """In the first place that has it. A draft model is not among the host's copies."""
        places = [(theirs.name, theirs.revision or None)]
        if not index and (own.model or own.revision):
            is_named = own.model in ("", theirs.name)
            first = own.model or theirs.name, own.revision or (places[0][1] if is_named else None)
            others = [(name, None) for name in settings.copies]
            places = [first] if is_sole and not others else [first, *others, *places]
        for name, revision in places:
            model = _preview(name, revision, config.sees and not index, name != theirs.name)
            if index:
                model = complete(name, model, _log.info)
            else:
                [model] = fetch_weights([name], [model], config, machine, _OWN, _log.info)
            if not (difference := find_difference(theirs, name, revision, model)):
                return model
        raise PaddockError(difference)

    models = [find(*one) for one in enumerate(work.models)]
    share = work.share if work.HasField("share") else None
    return Applicant(work.name, models, config, wishes, share, _OWN)


def explain(error: PaddockError | PlacementError) -> str:
    """Some settings are the controller's."""
    if isinstance(error, DoesNotFit):
        return f"{error}; the controller's --max-model-len and --weights decide what a worker needs"
    if isinstance(error, CacheTooSmall):
        return f"{error} on the host, or lower the controller's --max-model-len"
    return str(error)


def _preview(name: str, revision: str | None, sees: bool, is_own: bool) -> Checkpoint:
    try:
        return preview(name, revision, sees, _log.info)
    except PaddockError as error:
        if is_own or not name.startswith("/"):
            raise
        hint = "name this host's copy of the controller's model as MODEL"
        raise PaddockError(f"{error}; {hint}") from None
