"""Option types, and options that several commands share."""

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from paddock.affinity import PlacementError
from paddock.contract.errors import PaddockError
from paddock.contract.setting_types import Duration
from paddock.controller.setting_definitions import parse

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in the newest click
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except (PlacementError, ValueError) as error:
            self.fail(str(error), param, ctx)


class Between(click.FloatRange):
    """Unlike its base, it refuses NaN."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("it must be a number", param, ctx)
        return number


COUNT = click.IntRange(1, 2**31 - 1)
DURATION = Parsed("time", partial(parse, Duration))

count_option = partial(click.option, type=COUNT, metavar="N")


def check_outputs(paths: list[Path], force: bool) -> None:
    """Before the work that would be lost."""
    for path in paths:
        try:
            exists, folder = path.exists(), path.parent
            is_ours = os.access(path if exists else folder, os.W_OK) and folder.is_dir()
        except OSError as error:
            raise PaddockError(f"cannot write {path}: {error.strerror}") from None
        if not is_ours or path.is_dir():
            raise PaddockError(f"cannot write {path}")
        if exists and not force:
            raise PaddockError(f"{path} exists; choose another --output, or give --force")


def warn(line: str) -> None:
    click.echo(f"paddock: warning: {line}", err=True)
