"""The names of a GGUF model's files."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from paddock.contract.errors import PaddockError

_ENDING = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)
# Vision towers, draft layers and calibration data lie beside a model, with the same endings.
_COMPANION = re.compile(r"mmproj|(^|/)(mtp-|\._)|imatrix$", re.IGNORECASE)
_TAG = re.compile(r"(?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d|MXFP4\w*)$", re.IGNORECASE)


def all_parts(name: str) -> list[str]:
    """The names of the files that hold the same model as this one, in order."""
    ending = _ENDING.search(name)
    if not ending or not ending[1]:
        return [name]
    stem, suffix, count = name[: ending.start()], name[-len(".gguf") :], max(1, int(ending[1]))
    return [f"{stem}-{number:05}-of-{ending[1]}{suffix}" for number in range(1, count + 1)]


def models_among(files: Iterable[str]) -> dict[str, str]:
    """One file of each model, by its name without part and ending. A whole file is preferred."""
    stems = {_ENDING.sub("", name): name for name in sorted(files) if _ENDING.search(name)}
    return {stem: name for stem, name in stems.items() if not _COMPANION.search(stem)}


def choose(files: Iterable[str], tag: str, place: str) -> list[str]:
    """The parts of the one model that `tag` ends the name of. No tag will do if there is one."""
    models, wanted = models_among(files), re.escape(_ENDING.sub("", tag))
    found = [stem for stem in models if not tag or re.search(rf"(?i)(^|[-._/]){wanted}$", stem)]
    exact = [stem for stem in found if _tag_of(stem).lower() == tag.lower()]
    if len(chosen := exact or found) == 1:
        return all_parts(models[chosen[0]])
    if not models:
        raise PaddockError(f"{place} has no GGUF files")
    tags = [_tag_of(stem) for stem in found or models]
    choices = ", ".join(sorted(tags if len(set(tags)) == len(tags) else found or models))
    problem = "several GGUF files" if found else f"no GGUF file for {tag!r}"
    raise PaddockError(f"{place} has {problem}; write {place}:NAME with one of {choices}")


def is_named_in_full(name: str, tag: str) -> bool:
    """Whether the tag that chose this file leaves out nothing of the file's own."""
    return len(_ENDING.sub("", tag)) >= len(_tag_of(_ENDING.sub("", name)))


def _tag_of(stem: str) -> str:
    return tag[0] if (tag := _TAG.search(stem)) else stem


def projectors_for(model: str, files: Iterable[str]) -> list[str]:
    """The mmproj files beside a model, or above the folder of its parts. The best come first."""
    folder = PurePath(model).parent
    places = [folder, *[folder.parent] * (len(all_parts(model)) > 1)]
    found = [
        name
        for name in files
        if PurePath(name).parent in places
        if re.fullmatch(r"(?i)(?!\._).*mmproj.*\.gguf", PurePath(name).name)
    ]
    return sorted(found, key=lambda name: (not re.search(r"(?i)f16", name), name))
