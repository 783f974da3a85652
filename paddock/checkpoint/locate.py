"""Turns a model's name into a folder, downloading only what is missing."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path

from paddock.checkpoint.config import read_config
from paddock.checkpoint.tensors import INDEX_FILE, weight_files
from paddock.errors import PaddockError, one_line

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    INDEX_FILE,
]


def locate(
    model: str,
    revision: str | None = None,
    announce: Callable[[str], object] = lambda _: None,
    config_only: bool = False,
) -> Path:
    """`model` is a folder or a hub name. A model that is already on disk needs no network."""
    try:
        path = Path(model).expanduser()
        is_folder, exists = path.is_dir(), path.exists()
    except (OSError, RuntimeError) as error:
        raise PaddockError(f"cannot read {model!r}: {one_line(error)}") from None
    if model and is_folder:
        if revision:
            raise PaddockError(f"--revision is for models on the hub, and {model} is a folder")
        return path.absolute()
    if model and exists:
        raise PaddockError(f"{model} is a file; name the folder with config.json and the weights")
    if not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise PaddockError(f"there is no model folder at {model!r}")
    try:
        return _cached(model, revision, config_only) or _download(
            model, revision, announce, config_only
        )
    except PaddockError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise PaddockError(_explain(model, revision, error)) from None


def _cached(model: str, revision: str | None, config_only: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = ["tokenizer.json", "tokenizer_config.json", *weight_files(folder)]
    return folder if config_only or all((folder / name).exists() for name in needed) else None


def _download(
    model: str, revision: str | None, announce: Callable[[str], object], config_only: bool
) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    # The weights come last: a model that we cannot run is refused before they are fetched,
    # and their presence shows that the rest is there. Only they are worth a progress bar.
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        disable_progress_bars()
        stack.callback(enable_progress_bars)
        folder = Path(hf_hub_download(model, "config.json", revision=revision)).parent
        read_config(folder)
        if config_only:
            return folder
        announce(f"Downloading {model}")
        commit = folder.name
        snapshot_download(model, revision=commit, allow_patterns=_SMALL_FILES)
    with contextlib.suppress(errors.RemoteEntryNotFoundError):  # opening it will say what it lacks
        for name in weight_files(folder):
            hf_hub_download(model, name, revision=commit)
    return folder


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
