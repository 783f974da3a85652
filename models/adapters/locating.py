"""Tells an adapter from a model, on disk or on the hub, and finds its base."""

from pathlib import Path

from paddock.contract.errors import PaddockError
from paddock.models.adapters.adapter import Adapter
from paddock.models.files.folder import ADAPTER_CONFIG, is_adapter
from paddock.models.files.hub.download import Announce
from paddock.models.files.hub.locate import locate


def open_if_adapter(name: str, revision: str | None, announce: Announce) -> Adapter | None:
    """Of a model, it fetches only the config."""
    path = locate(name, revision, announce, "config")
    return Adapter.open(path) if is_adapter(path) else None


def open_adapter(name: str, announce: Announce) -> Adapter:
    if (adapter := open_if_adapter(name, None, announce)) is None:
        raise PaddockError(f"{name} is not an adapter: it has no {ADAPTER_CONFIG}")
    return adapter


def base_of(adapter: Adapter) -> tuple[str, str | None]:
    """Its name and revision. A path may be from the adapter's folder, or the folder above."""
    name, folder = adapter.config.base_model_name_or_path, adapter.folder.origin
    hint = "name it with --base-model"
    if not name:
        raise PaddockError(f"the adapter in {folder} does not say what its base is; {hint}")
    for path in (Path(name), folder / name, folder.parent / name):
        if path.exists():
            return str(path.resolve()), None
    if name[0] in "/.~" or name.count("/") > 1:
        raise PaddockError(f"the base of the adapter in {folder}, {name}, is not there; {hint}")
    return name, adapter.config.revision
