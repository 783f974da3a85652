"""The types of settings. pydantic checks each, after a word has been turned into a number."""

import json
import re
from collections.abc import Sequence
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from paddock.affinity.notation import parse_list, parse_size

# As in vLLM, a small letter is a power of 1,000 and a capital one of 1,024.
_MULTIPLES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "m": 60, "min": 60}
# A path may hold any character, so a list of these is kept as JSON.
NAMED_PATH = "NAME=PATH"


class Metavar(str):
    """What stands for a type's value in --help."""


def setting(default: Any, meaning: str, metavar: str = "", alias: str = "") -> Any:
    """A field with a flag, a PADDOCK_* variable and a key in a file. `alias` is vLLM's name."""
    metadata = {"meaning": meaning, "metavar": metavar, "alias": alias}
    return field(default=default, metadata=metadata, repr=metavar != "KEY")


def one_of(names: Sequence[str]) -> AfterValidator:
    """For a choice that is a plain string to the type checker."""

    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"{name!r} should be one of {', '.join(names)}")
        return name

    return AfterValidator(check)


def also_spelt(**spellings: str) -> BeforeValidator:
    return BeforeValidator(lambda text: spellings.get(text, text))


def _multiplied(text: str) -> str | int:
    match = re.fullmatch(r"(\d{1,20})(?:\.0*)?([kKmM])", text.strip())
    return int(match[1]) * _MULTIPLES[match[2]] if match else text


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}\.?\d*|\.\d+) ?(ms|s|min|m|)", text.strip())):
        raise ValueError(f"{text!r} is not a time such as 250ms, 30s or 2min")
    return float(match[1]) * _SECONDS[match[2]]


def words(text: str) -> tuple[str, ...]:
    """Separated by commas or white space, or a JSON list. Errors never quote them."""
    try:
        listed = json.loads(text) if text.lstrip().startswith("[") else [text]
    except ValueError:
        raise ValueError("it starts like a JSON list, but is not one") from None
    if not (found := tuple(word for one in listed for word in re.findall(r"[^\s,]+", str(one)))):
        raise ValueError("it is empty")
    return found


def readable(text: str) -> Path:
    if not text:
        raise ValueError("it is empty")
    try:
        (path := Path(text).expanduser()).open("rb").close()
    except OSError as error:
        raise ValueError(f"cannot read {text}: {error.strerror}") from None
    return path


def _above_zero(size: int) -> int:
    if not size:
        raise ValueError("the size must be above zero")
    return size


WholeNumber = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_multiplied), Metavar("N")]
Count = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_multiplied), Metavar("N")]
Port = Annotated[int, Field(ge=0, le=65535), Metavar("PORT")]
Duration = Annotated[float, BeforeValidator(_seconds), Metavar("TIME")]
SizeOrZero = Annotated[int, BeforeValidator(parse_size), Metavar("SIZE")]
Size = Annotated[SizeOrZero, AfterValidator(_above_zero)]
Numbers = Annotated[
    frozenset[int], Field(min_length=1), BeforeValidator(parse_list), Metavar("LIST")
]
Words = Annotated[tuple[str, ...], BeforeValidator(words)]
File = Annotated[Path, BeforeValidator(readable), Metavar("FILE")]
