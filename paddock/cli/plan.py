"""`paddock plan`"""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paddock.affinity import ModelSize, Plan, Topology, read_limits, read_topology
from paddock.affinity import plan as make_plan
from paddock.affinity.planning.typical import INSTRUCTION_SETS, best_instruction_set
from paddock.cli.options.settings import checked_models, configure, takes_settings
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.controller.configuration import Listed
from paddock.host.settings import ModelSettings

if TYPE_CHECKING:
    from paddock.host.fitting import Fitted
    from paddock.models.model import Model


@takes_settings
@click.command()
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@click.option("--sysroot", type=Path, metavar="DIR", help="Plan for the machine saved there.")
@click.option("--capture", type=Path, metavar="FILE", help="Save this machine, as a tar file.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def plan(
    names: tuple[str, ...],
    sysroot: Path | None,
    capture: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Show what `serve` would do with the same flags, and why. It starts nothing."""
    from paddock.affinity.claims import Claims
    from paddock.affinity.machine.gpus import read_gpus
    from paddock.cli.displays.plan import PlanView, draw, plans_json
    from paddock.controller.deploying.adapters import open_together
    from paddock.controller.footprint import reserve_for
    from paddock.host.sharing import Applicant, arrange

    root = sysroot or Path("/")
    if not root.is_dir():
        raise PaddockError(f"--sysroot {root} is not a folder; a capture must be unpacked first")
    if capture:
        _save(root, capture)
    settings, listed = checked_models(configure(given, names))
    listed = open_together(listed, lambda _: None)
    topology, limits, gpus = read_topology(root), read_limits(root), read_gpus(root)
    if not sysroot:
        limits = replace(limits, claimed=Claims(create=False).holders(topology.cpus))

    def kernels_for(engine: EngineConfig) -> str:
        return _instruction_set(engine.instruction_set, topology, is_live=not sysroot)

    def apply(one: Listed) -> Applicant:
        own = one.settings
        wishes = own.placement.wishes(own.engine.device, root)
        kernels, models = kernels_for(own.engine), _models(own.models, own.engine.sees)
        config = replace(one.engine_for(models[0]), instruction_set=kernels)
        reserve = reserve_for(own.service, models[0].config.vocab_size)
        return Applicant(own.name, models, config, wishes, own.models.share, reserve)

    def view(chosen: Plan, model: "Fitted | None", engine: EngineConfig) -> PlanView:
        kernels = kernels_for(engine)
        return PlanView(chosen, model, topology, gpus, None if engine.uses_torch else kernels)

    # Those that are loaded on demand are shown only if there are no others.
    applicants = [apply(one) for one in listed if not one.settings.models.load_on_demand]
    applicants = applicants or list(map(apply, listed[:1]))
    fitted = zip(applicants, arrange(topology, limits, applicants).fitted, strict=True)
    views = {one.name: view(model.plan, model, one.config) for one, model in fitted}
    if not views:
        wishes = settings.placement.wishes(settings.engine.device, root)
        bare = ModelSize(uses_torch=settings.engine.uses_torch)
        views[""] = view(make_plan(topology, limits, wishes, bare), None, settings.engine)
    if as_json:
        click.echo(json.dumps(plans_json(views), indent=2))
    else:
        draw(views, limits)


def _instruction_set(wanted: str, topology: Topology, is_live: bool) -> str:
    if not is_live:
        if wanted not in ("auto", *INSTRUCTION_SETS):
            names = ", ".join(INSTRUCTION_SETS)
            raise PaddockError(f"there is no instruction set '{wanted}'; there are {names}")
        return best_instruction_set(topology.processor) if wanted == "auto" else wanted
    from paddock.worker._kernels import Runtime

    try:
        return Runtime(wanted, [[]]).instruction_set
    except (ValueError, RuntimeError) as error:
        raise PaddockError(str(error)) from None


def _models(names: ModelSettings, sees: bool) -> "list[Model]":
    """Planning for a large model does not download it. config.json or a GGUF header will do."""
    from paddock.models.checkpoint import Checkpoint
    from paddock.models.files.folder import has_weights
    from paddock.models.files.hub.download import outline
    from paddock.models.files.hub.locate import find_on_disk, locate
    from paddock.models.model import Model

    def read(name: str, revision: str | None, sees: bool) -> Model:
        path = locate(name, revision, depth="config")
        if path.is_dir() and not has_weights(path):
            return Model.from_config(path, sees)
        return Checkpoint.open(
            path, None if find_on_disk(name, revision) else outline(name, path, sees), sees
        )

    return list(map(read, names.listed, [names.revision, None], [sees, False]))


def _save(root: Path, archive: Path) -> None:
    from paddock.affinity.machine.capture import capture

    try:
        capture(root, archive)
    except OSError as error:
        raise PaddockError(f"cannot write {archive}: {error.strerror}") from None
    click.echo(f"Saved {archive}. Unpack it, and plan with --sysroot.", err=True)
