"""`paddock plan`"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from paddock.affinity import ModelSize, read_limits, read_topology
from paddock.affinity import plan as make_plan
from paddock.cli.options.settings import checked_settings, gather, takes_settings
from paddock.contract.errors import PaddockError
from paddock.controller.settings import Settings


@takes_settings
@click.command()
@click.argument("name", metavar="[MODEL]", required=False)
@click.option("--sysroot", type=Path, metavar="DIR", help="Plan for the machine saved there.")
@click.option("--capture", type=Path, metavar="FILE", help="Save this machine, as a tar file.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def plan(
    name: str | None,
    sysroot: Path | None,
    capture: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Show what `serve` would do with the same flags, and why. It starts nothing."""
    from paddock.affinity.claims import Claims
    from paddock.affinity.machine.gpus import read_gpus
    from paddock.cli.displays.plan import draw, plan_json

    root = sysroot or Path("/")
    if not root.is_dir():
        raise PaddockError(f"--sysroot {root} is not a folder; a capture must be unpacked first")
    if capture:
        _save(root, capture)
    settings = checked_settings(gather(given, name))
    topology, limits, gpus = read_topology(root), read_limits(root), read_gpus(root)
    if not sysroot:
        limits = replace(limits, claimed=Claims(create=False).holders(topology.cpus))
    wishes = settings.placement.wishes(settings.engine.device, gpus)
    chosen = make_plan(topology, limits, wishes, _size(settings) if settings.models.model else None)
    if as_json:
        click.echo(json.dumps(plan_json(chosen, topology, gpus), indent=2))
    else:
        draw(chosen, topology, limits, gpus)


def _size(settings: Settings) -> ModelSize:
    """Planning for a large model does not download it. Without its weights, config.json will do."""
    from paddock.controller.footprint import reserve_for
    from paddock.host.footprint import Footprint
    from paddock.models.checkpoint import Checkpoint
    from paddock.models.files.folder import has_weights
    from paddock.models.files.hub.locate import locate
    from paddock.models.model import Model

    names = settings.models
    paths = [locate(names.model, names.revision, config_only=True)]
    paths += [locate(names.draft_model, config_only=True)] if names.draft_model else []
    models = [Checkpoint.open(one) if has_weights(one) else Model.from_config(one) for one in paths]
    reserve = reserve_for(settings.service, models[0].config.vocab_size)
    return reserve.added_to(Footprint(models, settings.engine).size())


def _save(root: Path, archive: Path) -> None:
    from paddock.affinity.machine.capture import capture

    try:
        capture(root, archive)
    except OSError as error:
        raise PaddockError(f"cannot write {archive}: {error.strerror}") from None
    click.echo(f"Saved {archive}. Unpack it, and plan with --sysroot.", err=True)
