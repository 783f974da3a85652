"""Judges a model in the hub's cache, which any tool may have filled, and only in part."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from paddock.contract.errors import PaddockError
from paddock.models.files.folder import (
    ADAPTER_FILES,
    CONFIG_FILES,
    SMALL_FILES,
    is_adapter,
    weight_files,
)
from paddock.models.files.gguf.names import choose, is_named_in_full, projectors_for
from paddock.models.pooling import module_files


@dataclass(frozen=True)
class CachedCopy:
    """Its weights are there."""

    path: Path  # a folder, or a GGUF file
    commit: str
    missing: list[str] | None  # None if it is not known, or it can do without them

    @property
    def is_whole(self) -> bool:
        return self.missing == []


def listed_files(repository: str, commit: str) -> list[str] | None:
    from huggingface_hub import errors, get_cached_repo_tree

    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
    return None


def find_copy(model: str, revision: str | None, config_only: bool, sees: bool) -> CachedCopy | None:
    from huggingface_hub import errors, snapshot_download

    repository, _, tag = model.partition(":")
    try:
        folder = Path(
            snapshot_download(
                repository, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        )
    except errors.LocalEntryNotFoundError:
        return None
    listed = listed_files(repository, folder.name)
    with contextlib.suppress(PaddockError):  # the hub may have what this commit has not
        if tag:
            return _gguf_copy(folder, listed, tag, sees)
        return _folder_copy(folder, listed, config_only)
    return None


def _folder_copy(folder: Path, listed: list[str] | None, config_only: bool) -> CachedCopy | None:
    if is_adapter(folder):
        own = [name for name in ADAPTER_FILES if name in (listed or ADAPTER_FILES[:2])]
        return CachedCopy(folder, folder.name, _absent(folder, own))
    needed = ["config.json"] if config_only else ["config.json", *weight_files(folder)]
    if _absent(folder, needed):
        return None
    wanted = CONFIG_FILES if config_only else (*SMALL_FILES, *module_files(folder))
    small = [name for name in wanted if name in (listed or ())]
    if config_only:
        return CachedCopy(folder, folder.name, _absent(folder, small))
    return CachedCopy(folder, folder.name, None if listed is None else _absent(folder, small))


def _gguf_copy(folder: Path, listed: list[str] | None, tag: str, sees: bool) -> CachedCopy | None:
    """Only the whole list tells whether `Q4_K_M` may stand for `UD-Q4_K_M`."""
    cached = [str(file.relative_to(folder)) for file in folder.rglob("*")]
    parts = choose(listed or cached, tag, folder.name)
    if _absent(folder, parts) or not (listed or is_named_in_full(parts[0], tag)):
        return None
    lacks_tower = _absent(folder, projectors_for(parts[0], listed or ())[:sees])
    return CachedCopy(folder / parts[0], folder.name, None if lacks_tower else [])


def _absent(folder: Path, names: list[str]) -> list[str]:
    return [name for name in names if not (folder / name).exists()]
