"""Gathers settings from a YAML file, then PADDOCK_* variables, then flags; the last wins."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from paddock.affinity import PlacementError
from paddock.contract.errors import PaddockError, one_line
from paddock.contract.setting_types import NAMED_PATH
from paddock.controller.setting_definitions import DEFINITIONS, group_up, parse
from paddock.controller.settings import GUARDS, Settings
from paddock.models.files.small_files import read_text

FORMAT_VERSION = 1

# For a service named paddock or paddock-http, Kubernetes sets PADDOCK_PORT or PADDOCK_HTTP_PORT.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
_NAMES = {
    spelling.replace("-", "_"): name
    for name, definition in DEFINITIONS.items()
    for spelling in (name, definition.alias or name)
}
_MODEL_GROUPS = "models", "placement", "engine", "requests"
_FOR_THE_HOST = "cpuset", "cores", "memory", "doctor_report", "device", "cache_dir_size"


class Given(NamedTuple):
    text: str
    source: str  # for errors


class BadSetting(PaddockError):
    pass


def to_settings(given: Mapping[str, Given]) -> Settings:
    values = {}
    for name, (text, source) in given.items():
        try:
            values[name] = parse(DEFINITIONS[name].type, text)
        except (ValueError, PaddockError, PlacementError) as error:
            raise BadSetting(f"{source}: {error}") from None
    if group_up(values).engine.uses_torch:
        # PyTorch's sums depend on the batch, so there a guess could change an answer.
        values = {"prompt_lookup": False, "draft_head": False} | values
    return group_up(values)


def setting_of_variable(variable: str) -> str | None:
    is_ours = variable.startswith("PADDOCK_")
    return _NAMES.get(variable.removeprefix("PADDOCK_").lower()) if is_ours else None


def from_environment(
    variables: Mapping[str, str], warn: Callable[[str], object]
) -> dict[str, Given]:
    """An unknown variable is not an error, since it may be meant for something else."""
    given = {}
    for variable, text in variables.items():
        key = variable.removeprefix("PADDOCK_").lower()
        if not variable.startswith("PADDOCK_") or _SERVICE_LINK.match(text):
            continue
        if name := setting_of_variable(variable):
            if text.strip() or name in GUARDS:
                given[name] = Given(text.strip(), variable)
        elif likely := _likeliest(key, _NAMES, 0.86):
            warn(f"{variable} is not a setting; did you mean PADDOCK_{likely.upper()}?")
    return given


class FileSettings(NamedTuple):
    shared: dict[str, Given]
    models: list[dict[str, Given]]  # those that it lists, each with its own settings


def from_file(path: Path) -> FileSettings:
    text = read_text(path)
    try:
        root, values = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # Its own message quotes the line, which may hold a key.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f" line {mark.line + 1}" if mark else ""
        raise PaddockError(
            f"{path}{where} is not valid YAML: {one_line(problem or error)}"
        ) from None
    if values is None:
        return FileSettings({}, [])
    if not isinstance(root, yaml.MappingNode):
        raise PaddockError(f"{path} must hold settings, as in `workers: 2`")
    found = FileSettings({}, [])
    for key_node, node in root.value:
        key, where = str(key_node.value), _place(path, key_node)
        if key == "version":
            if values[key] not in (FORMAT_VERSION, str(FORMAT_VERSION)):
                raise PaddockError(f"{where}: this Paddock reads version {FORMAT_VERSION} only")
        elif key != "models":
            _add(found.shared, key, where, node, values.get(key))
        elif found.models or not isinstance(node, yaml.SequenceNode):
            raise PaddockError(f"{where}: models must be one list")
        else:
            found.models.extend(map(partial(_listed_model, path), node.value, values[key]))
    if found.models and "model" in found.shared:
        raise PaddockError(f"{path} has both model and models; list them all under models")
    return found


def is_of_a_model(name: str) -> bool:
    return DEFINITIONS[name].group in _MODEL_GROUPS and name not in _FOR_THE_HOST


def model_setting(key: str, where: str) -> str:
    """The name of a setting that one of several models may have to itself."""
    name = "served_model_name" if key == "name" else _name_of(key, where)
    if not is_of_a_model(name):
        raise PaddockError(f"{where}: {key} is for the whole server, and not for one model")
    return name


def _listed_model(path: Path, entry: yaml.Node, values: Any) -> dict[str, Given]:
    given: dict[str, Given] = {}
    if isinstance(entry, yaml.ScalarNode) and values is not None:
        return {"model": Given(str(entry.value), _place(path, entry))}
    for key_node, node in entry.value if isinstance(entry, yaml.MappingNode) else ():
        key, where = str(key_node.value), _place(path, key_node)
        _add(given, model_setting(key, where).replace("_", "-"), where, node, values.get(key))
    if "model" not in given:
        raise PaddockError(f"{_place(path, entry)}: each of the models needs a `model`")
    return given


def _add(given: dict[str, Given], key: str, where: str, node: yaml.Node, value: Any) -> None:
    if (name := _name_of(key, where)) in given:
        raise PaddockError(f"{where}: {key} is set twice")
    if name in GUARDS and _is_missing(value):
        raise PaddockError(f"{where}: {key} is empty; give it a value, or remove the line")
    if value is not None:
        given[name] = Given(_text_of(name, node, value), f"{where}: {key}")


def _place(path: Path, node: yaml.Node) -> str:
    return f"{path} line {node.start_mark.line + 1}"


def to_file(texts: Mapping[str, str]) -> str:
    keys = {
        name.replace("_", "-"): int(text) if re.fullmatch(r"0|[1-9]\d{0,9}", text) else text
        for name, text in texts.items()
    }
    return yaml.safe_dump({"version": FORMAT_VERSION} | keys, sort_keys=False, allow_unicode=True)


def _name_of(key: str, where: str) -> str:
    spelling = key.lstrip("-").replace("-", "_").lower()
    if spelling in _NAMES:
        return _NAMES[spelling]
    likely = _likeliest(spelling, _NAMES, 0.6)
    hint = f"did you mean {likely.replace('_', '-')}?" if likely else "see `paddock serve --help`"
    raise PaddockError(f"{where}: {key[:60]!r} is not a setting; {hint}")


def _is_missing(value: Any) -> bool:
    return any(map(_is_missing, value)) if isinstance(value, list) else value in (None, {})


def _text_of(name: str, node: yaml.Node, value: Any) -> str:
    """Scalars stay as they were typed: to YAML, a revision 012 is ten and a name `no` is false."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    if isinstance(node, yaml.SequenceNode) and DEFINITIONS[name].metavar not in (
        "JSON",
        NAMED_PATH,
    ):
        return ",".join(_text_of(name, item, None) for item in node.value)
    return json.dumps(value, default=str, skipkeys=True)


def _likeliest(word: str, known: Collection[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), 1, cutoff)), None)
