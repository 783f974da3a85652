"""`paddock load`, `paddock unload` and `paddock reload`"""

import contextlib
import json
from pathlib import Path
from typing import Any

import click

from paddock.cli.maintenance import admin_key
from paddock.cli.options.connection import Connection, connects
from paddock.cli.options.settings import checked_settings, flagged, option_for
from paddock.controller.setting_definitions import DEFINITIONS
from paddock.controller.setting_sources import is_of_a_model

_PATHS = "model", "draft_model", "base_model", "chat_template"


@click.command()
@click.argument("model")
@click.option("--name", metavar="NAME", help="What requests call it. [default: MODEL]")
@admin_key
@connects
def load(model: str, name: str | None, connection: Connection, **flags: Any) -> None:
    """Add MODEL, or a LoRA adapter, to a running server. A name in use gets a new version."""
    texts = {key: given.text for key, given in flagged(flags).items()} | {"model": model}
    texts |= {key: _absolute(texts[key]) for key in texts.keys() & _PATHS}
    if "lora_modules" in texts:
        pairs = checked_settings(flagged(flags)).models.lora_modules
        texts["lora_modules"] = json.dumps([f"{own}={_absolute(path)}" for own, path in pairs])
    with connection.client() as client:
        loaded = client.load(texts.pop("model"), name=name or model, settings=texts)
    click.echo(f"{loaded.name} is loaded, with the digest {loaded.digest[:12]}.")


def _absolute(text: str) -> str:
    """The server is in another folder."""
    with contextlib.suppress(OSError):  # it is a name on the hub, or a template's text
        (path := Path(text)).stat()
        return str(path.absolute())
    return text


load.params += [
    option_for(one)
    for one in DEFINITIONS
    if is_of_a_model(one) and one not in ("model", "served_model_name")
]


@click.command()
@click.argument("name")
@admin_key
@connects
def unload(name: str, connection: Connection) -> None:
    """Take the model called NAME off a running server, once its open requests have ended."""
    with connection.client() as client:
        client.unload(name)
    click.echo(f"{name} is unloaded.")


@click.command()
@admin_key
@connects
def reload(connection: Connection) -> None:
    """Make a running server read its settings file again, and follow its list of models."""
    with connection.client() as client:
        click.echo("\n".join(client.reload()) or "Nothing has changed.")
