"""Fetches a model from the Hugging Face hub into its cache: the files that we read, and no more."""

import contextlib
import glob
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from paddock.contract.errors import PaddockError, one_line
from paddock.models.files.folder import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    CONFIG_FILES,
    INDEX_FILE,
    SINGLE_FILE,
    SMALL_FILES,
    has_weights,
    weight_files,
)
from paddock.models.files.gguf.names import all_parts, choose, models_among, projectors_for
from paddock.models.files.held import HeldFile
from paddock.models.files.hub.cache import CachedCopy, find_copy, listed_files
from paddock.models.model import Model
from paddock.models.pooling import module_files

Announce = Callable[[str], object]

_ANSWER_SECONDS = 10
# How much of a model is fetched.
Depth = Literal["config", "small files", "weights"]


def fetch(
    model: str,
    revision: str | None,
    announce: Announce,
    depth: Depth = "weights",
    sees: bool = True,
) -> Path:
    """A folder, or for `OWNER/NAME:TAG` a GGUF file. A whole copy on disk needs no network."""
    with _explained(model, revision):
        copy = find_copy(model, revision, depth == "config", sees)
    if copy and copy.is_whole:
        return copy.path
    # What is there is completed from its own commit, so that a start never changes the weights.
    return _renew(model, copy.commit if copy else revision, announce, depth, sees, copy)


def refresh(model: str, revision: str | None, announce: Announce) -> Path:
    """As `fetch`, but it takes what the revision names now, if the hub answers."""
    with _explained(model, revision):
        copy = find_copy(model, revision, False, True)
    return _renew(model, revision, announce, "weights", True, copy)


def commit_of(path: Path) -> str | None:
    """If the path is in the hub's cache."""
    return next((one.name for one in (path, *path.parents) if one.parent.name == "snapshots"), None)


def outline(model: str, path: Path, sees: bool) -> Mapping[Path, HeldFile]:
    """For all the weight files of what `fetch` returned, unless they are all there."""
    folder = next(one for one in (path, *path.parents) if one.name == commit_of(path))
    repository = model.partition(":")[0]
    names = weight_files(folder) if path.is_dir() else all_parts(str(path.relative_to(folder)))
    if not path.is_dir():
        names += projectors_for(names[0], listed_files(repository, folder.name) or ())[:sees]
    if all((folder / name).exists() for name in names):
        return {}
    from paddock.models.files.hub import weights as large

    try:
        with _explained(model, folder.name):
            return large.outline(folder, large.describe(repository, folder, names))
    except PaddockError:
        if has_weights(path):  # it can still serve text
            return {}
        raise


def _renew(
    model: str,
    revision: str | None,
    announce: Announce,
    depth: Depth,
    sees: bool,
    copy: CachedCopy | None,
) -> Path:
    try:
        with _explained(model, revision, is_on_disk=bool(copy)):
            return _download(model, revision, announce, depth, sees)
    except PaddockError as error:
        if copy and (
            copy := find_copy(model, copy.commit, depth == "config", sees)
        ):  # more may be known now
            if copy.missing:
                raise PaddockError(
                    f"the copy of {model} on disk lacks {copy.missing[0]}, and {error}"
                ) from None
            announce(f"Keeping the copy on disk, since {error}")
            return copy.path
        raise


def _download(
    model: str, revision: str | None, announce: Announce, depth: Depth, sees: bool
) -> Path:
    from huggingface_hub import model_info

    repository, _, tag = model.partition(":")
    info = model_info(repository, revision=revision, timeout=_ANSWER_SECONDS)
    files = [file.rfilename for file in info.siblings or ()]
    if not tag and ADAPTER_CONFIG in files and not {SINGLE_FILE, INDEX_FILE}.intersection(files):
        folder = _download_small(repository, revision, ADAPTER_FILES)
        return _download_small(repository, folder.name, module_files(folder))
    if tag:
        parts = choose(files, tag, repository)
        # The hub reads one of the files, which may be the vision tower.
        if (architecture := (info.gguf or {}).get("architecture", "clip")) != "clip":
            from paddock.models.files.gguf.settings import families_of  # which imports numpy

            families_of(architecture, repository)
        folder, weights = _download_small(repository, revision, []), parts
        weights += projectors_for(parts[0], files)[:sees]
    else:
        _check_for_config(repository, files)
        folder = _download_small(repository, revision, CONFIG_FILES)
        Model.from_config(folder, False)  # what we cannot run is refused before its weights come
        if depth == "config":
            return folder
        _download_small(repository, folder.name, SMALL_FILES)
        _download_small(repository, folder.name, module_files(folder))
        weights = [name for name in weight_files(folder) if name in files]  # opening names the rest
        if not weights and models_among(files):
            raise _wants_tag(repository, files)
    if depth == "weights" and (wanted := [one for one in weights if not (folder / one).exists()]):
        from paddock.models.files.hub import weights as large

        large.download(repository, folder, large.describe(repository, folder, wanted), announce)
    return folder / weights[0] if tag else folder


def _check_for_config(repository: str, files: list[str]) -> None:
    if "config.json" in files:
        return
    if models_among(files):
        raise _wants_tag(repository, files)
    raise PaddockError(f"the model {repository!r} was not found: the hub has no config.json for it")


def _wants_tag(repository: str, files: list[str]) -> PaddockError:
    [first, *_] = choose(files, "", repository)  # refuses several, and lists them
    return PaddockError(f"{repository} has a GGUF file; write {repository}:{first}")


def _download_small(repository: str, revision: str | None, names: Iterable[str]) -> Path:
    """It also records the revision's commit and list of files, for starts without a network."""
    from huggingface_hub import snapshot_download

    patterns = list(map(glob.escape, names))
    with _quietly():
        if not patterns:
            return Path(snapshot_download(repository, revision=revision, ignore_patterns="*"))
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    with warnings.catch_warnings(action="ignore"):
        disable_progress_bars()
        try:
            yield
        finally:
            enable_progress_bars()


@contextlib.contextmanager
def _explained(model: str, revision: str | None, is_on_disk: bool = False) -> Iterator[None]:
    try:
        yield
    except PaddockError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise PaddockError(_explain(model, revision, is_on_disk, error)) from None


def _explain(model: str, revision: str | None, is_on_disk: bool, error: BaseException) -> str:
    from huggingface_hub import errors

    wanted = f"{model!r} at revision {revision!r}" if revision else repr(model)
    if isinstance(error, errors.GatedRepoError):
        return f"the model {wanted} is gated: accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, errors.HFValidationError):
        return f"{model!r} is neither a folder nor a hub name such as 'owner/model'"
    for cause in (error, error.__cause__):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404):
            return (
                f"the model {wanted} was not found: it is not a folder, and the hub answered "
                f"{status} (check the name; a private model needs HF_TOKEN)"
            )
    is_offline = isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled)
    # By name, since the hub's client does not say which HTTP library it uses.
    if is_offline or any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
        lack = "" if is_on_disk else f"the model {wanted} was not found on disk, and "
        return f"{lack}the hub cannot be reached"
    return f"cannot download the model {wanted}: {one_line(error)}"
