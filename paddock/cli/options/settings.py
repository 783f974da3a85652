"""The server's settings as a command's options."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from paddock.affinity.notation import format_size
from paddock.cli.options.command import warn
from paddock.contract.setting_types import NAMED_PATH
from paddock.controller import setting_sources as sources
from paddock.controller.configuration import Configuration, Listed
from paddock.controller.setting_definitions import DEFINITIONS
from paddock.controller.setting_sources import Given
from paddock.controller.settings import JOINING_ONLY, Settings


def takes_settings(command: click.Command, names: Iterable[str] | None = None) -> click.Command:
    """The command hands their values to `configure` or `gather`."""
    meaning = "Settings in YAML. PADDOCK_* variables override it, and flags override those."
    command.params.append(click.Option(["--config"], type=Path, metavar="FILE", help=meaning))
    command.params += map(
        option_for, names or (one for one in DEFINITIONS if one not in JOINING_ONLY)
    )
    return command


def configure(flags: Mapping[str, Any], models: Sequence[str]) -> Configuration:
    if flags.get("lora_modules"):  # as in vLLM, several may follow the one flag
        more = tuple(one for one in models if "=" in one and not Path(one).exists())
        models = [one for one in models if one not in more]
        flags = {**flags, "lora_modules": flags["lora_modules"] + more}
    if models and flags.get("model") is not None and [flags["model"]] != list(models):
        raise click.UsageError("MODEL and --model name two different models")
    config = flags["config"] or os.environ.get("PADDOCK_CONFIG")
    given = sources.from_environment(os.environ, warn) | flagged(flags)
    return Configuration.of(Path(config) if config else None, given, models)


def flagged(flags: Mapping[str, Any]) -> dict[str, Given]:
    def text(name: str, value: Any) -> str:
        if not isinstance(value, tuple):
            return str(value)
        return json.dumps(value) if DEFINITIONS[name].metavar == NAMED_PATH else ",".join(value)

    return {
        name: Given(text(name, value), f"--{name.replace('_', '-')}")
        for name in DEFINITIONS
        if (value := flags.get(name)) not in (None, ())
    }


def gather(flags: Mapping[str, Any], model: str | None = None) -> dict[str, Given]:
    """For a command that takes one model."""
    return configure(flags, [model] if model else []).shared()


def checked_models(configuration: Configuration) -> tuple[Settings, list[Listed]]:
    try:
        return configuration.read()
    except sources.BadSetting as error:
        raise click.UsageError(str(error)) from None


def checked_settings(given: Mapping[str, Given]) -> Settings:
    try:
        return sources.to_settings(given)
    except sources.BadSetting as error:
        raise click.UsageError(str(error)) from None


def option_for(name: str) -> click.Option:
    _, _, default, meaning, metavar, alias = DEFINITIONS[name]
    flag = name.replace("_", "-")
    if isinstance(default, bool):
        meaning += f" [default: {'on' if default else 'off'}]"
        return click.Option([f"--{flag}/--no-{flag}", name], default=None, help=meaning)
    if (default or default == 0) and "[default" not in meaning:
        default = format_size(default).replace(" ", "") if metavar == "SIZE" else default
        meaning += f" [default: {default}{'s' if metavar == 'TIME' else ''}]"
    flags = [f"--{one}" for one in (flag, alias) if one]
    return click.Option([*flags, name], metavar=metavar, multiple=default == (), help=meaning)
