"""Turns a model's name into a folder or a GGUF file, downloading only what is missing."""

from collections.abc import Callable
from pathlib import Path

from paddock.contract.errors import PaddockError, one_line
from paddock.models.files.folder import ADAPTER_CONFIG
from paddock.models.files.gguf.names import choose, models_among
from paddock.models.files.hub import download as hub


def locate(
    model: str,
    revision: str | None = None,
    announce: Callable[[str], object] = lambda _: None,
    depth: hub.Depth = "weights",
) -> Path:
    """`model` is a folder, a GGUF file or a hub name. One that is on disk needs no network."""
    return find_on_disk(model, revision) or hub.fetch(model, revision, announce, depth)


def find_on_disk(model: str, revision: str | None) -> Path | None:
    """The folder or the GGUF file that `model` is the path of. None if it may be a hub name."""
    try:
        found = _follow(model) if model else None
    except (OSError, RuntimeError, ValueError) as error:
        raise PaddockError(f"cannot read {model!r}: {one_line(error)}") from None
    if found and revision:
        kind = "folder" if found.is_dir() else "file"
        raise PaddockError(f"--revision is for models on the hub, and {model} is a {kind}")
    place = model.partition(":")[0]
    is_file_name = place.lower().endswith(".gguf") and "/" not in place
    if not found and (is_file_name or not place or place[0] in "/.~" or place.count("/") > 1):
        raise PaddockError(f"there is no model folder or GGUF file at {model!r}")
    return found


def _follow(model: str) -> Path | None:
    place, tag = model, ""
    if not Path(model).expanduser().exists() and ":" in model:
        place, _, tag = model.rpartition(":")
    path = Path(place).expanduser().absolute()
    if not path.is_dir():
        return path if path.is_file() and not tag else None
    has_config = (path / "config.json").exists() or (path / ADAPTER_CONFIG).exists()
    if not tag and has_config and any(path.glob("*.safetensors")):
        return path
    files = [str(file.relative_to(path)) for depth in ("*", "*/*") for file in path.glob(depth)]
    return path / choose(files, tag, place)[0] if tag or models_among(files) else path
