"""Fetches a model from the Hugging Face hub into its cache: the files that we read, and no more."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from paddock.checkpoint.config import read_config
from paddock.checkpoint.folder import SMALL_FILES, weight_files
from paddock.checkpoint.gguf.names import check_architecture, choose, models_among
from paddock.errors import PaddockError, one_line

Announce = Callable[[str], object]


def fetch(model: str, revision: str | None, announce: Announce, config_only: bool = False) -> Path:
    """A folder, or for `OWNER/NAME:TAG` a GGUF file. The hub is asked only if one is missing."""
    with _explained(model, revision):
        return _cached(model, revision, config_only) or _download(
            model, revision, announce, config_only
        )


def refresh(model: str, revision: str | None, announce: Announce) -> Path:
    """As `fetch`, but it takes what the revision names now, if the hub answers."""
    try:
        with _explained(model, revision):
            return _download(model, revision, announce, config_only=False)
    except PaddockError as error:
        with contextlib.suppress(PaddockError), _explained(model, revision):
            if cached := _cached(model, revision, config_only=False):
                announce(f"Keeping the copy on disk, since {error}")
                return cached
        raise


def _cached(model: str, revision: str | None, config_only: bool) -> Path | None:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    repository, _, tag = model.partition(":")
    if tag:
        with contextlib.suppress(errors.LocalEntryNotFoundError, PaddockError):
            folder = Path(
                snapshot_download(
                    repository, revision=revision, local_files_only=True, ignore_patterns="*"
                )
            )
            files = [str(file.relative_to(folder)) for file in folder.rglob("*")]
            parts = choose(files, tag, repository)
            return folder / parts[0] if {*parts} <= {*files} else None
        return None
    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = ["tokenizer.json", "tokenizer_config.json", *weight_files(folder)]
    return folder if config_only or all((folder / name).exists() for name in needed) else None


def _download(model: str, revision: str | None, announce: Announce, config_only: bool) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    repository, _, tag = model.partition(":")
    if tag:
        return _download_gguf(repository, tag, revision, announce, config_only)
    # The weights come last: a model that we cannot run is refused before they are fetched,
    # and their presence shows that the rest is there. Only they are worth a progress bar.
    try:
        with _quietly():
            folder = Path(hf_hub_download(repository, "config.json", revision=revision)).parent
            read_config(folder)
            if config_only:
                return folder
            announce(f"Downloading {model}")
            snapshot_download(
                repository,
                revision=folder.name,
                allow_patterns=[*SMALL_FILES, "[0-9]_*/config.json"],
            )
        for name in weight_files(folder):
            hf_hub_download(repository, name, revision=folder.name)
    except errors.RemoteEntryNotFoundError:
        from huggingface_hub import list_repo_files

        files = list_repo_files(repository, revision=revision)
        if models := models_among(files):
            choose(files, "", repository)  # refuses several, and lists them
            raise PaddockError(
                f"{repository} has a GGUF file; write {repository}:{next(iter(models.values()))}"
            ) from None
        if "config.json" not in files:
            raise
    return folder  # opening it will say what it lacks


def _download_gguf(
    repository: str, tag: str, revision: str | None, announce: Announce, config_only: bool
) -> Path:
    from huggingface_hub import hf_hub_download, model_info

    info = model_info(repository, revision=revision)
    parts = choose((file.rfilename for file in info.siblings or ()), tag, repository)
    # The hub reads one of the files, which may be the vision tower.
    if (architecture := (info.gguf or {}).get("architecture", "clip")) != "clip":
        check_architecture(architecture, repository)
    if config_only:
        raise PaddockError(
            f"a GGUF model's sizes are in its file; run `paddock pull {repository}:{tag}` first"
        )
    announce(f"Downloading {repository}:{tag}")
    # Asking by the revision's name records it, so that the next start needs no network.
    first = Path(hf_hub_download(repository, parts[0], revision=revision))
    for name in parts[1:]:
        hf_hub_download(repository, name, revision=first.parents[name.count("/")].name)
    return first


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
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except PaddockError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise PaddockError(_explain(model, revision, error)) from None


def _explain(model: str, revision: str | None, error: BaseException) -> str:
    from huggingface_hub import errors

    wanted = f"{model!r} at revision {revision!r}" if revision else repr(model)
    if isinstance(error, errors.GatedRepoError):
        return f"the model {wanted} is gated: accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, errors.HFValidationError):
        return f"{model!r} is neither a folder nor a hub name such as 'owner/model'"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"the model {wanted} was not found: the hub has no config.json for it"
    for cause in (error, error.__cause__):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404):
            return (
                f"the model {wanted} was not found: it is not a folder, and the hub answered "
                f"{status} (check the name; a private model needs HF_TOKEN)"
            )
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        return f"the model {wanted} was not found on disk, and the hub cannot be reached"
    return f"cannot download the model {wanted}: {one_line(error)}"
