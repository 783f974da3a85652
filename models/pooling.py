"""How a text becomes a vector or a score, as sentence-transformers' files describe it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from paddock.contract.errors import PaddockError
from paddock.models.files.held import AnyPath
from paddock.models.files.schema import Count, Index, Schema
from paddock.models.files.small_files import read_json, read_json_value

MODULES_FILE = "modules.json"
PROMPTS_FILE = "config_sentence_transformers.json"
INPUTS_FILE = "sentence_bert_config.json"
_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_mean_tokens": "mean",
}


@dataclass(frozen=True)
class Pooling:
    """An embedding is the first, the last or the mean hidden state.

    A score is the logit of the first of `outputs`, less that of the second if there is one.
    """

    kind: Literal["cls", "last", "mean", "logits"]
    normalize: bool = False
    outputs: tuple[int, ...] = ()


class _Module(Schema):
    type: str = ""
    path: str = ""


class _Score(Schema):
    true_token_id: Index
    false_token_id: Index | None = None


class _Prompts(Schema):
    prompts: dict[str, str | None] = Field(default_factory=dict)
    default_prompt_name: str | None = None


class _Inputs(Schema):
    modality_config: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    processing_kwargs: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    do_lower_case: bool = False
    max_seq_length: Count | None = None


class _TokenizerLimit(Schema):
    model_max_length: Annotated[float, Field(ge=1)] | None = None  # 1e30 stands for none


def read_pooling(folder: AnyPath, labels: int) -> Pooling | None:
    """None if the checkpoint names none. `labels` is how many a classifier has."""
    if labels > 2:
        raise PaddockError(
            f"a classifier with {labels} labels is not supported; it must have 1 or 2"
        )
    pooling = None
    for module in _modules(folder):
        match name := module.type.rpartition(".")[2]:
            case "Transformer":
                pass
            case "Pooling" if pooling is None:
                pooling = _read_mode(folder / _settings_file(folder, module))
            case "LogitScore" if pooling is None:
                score = _Score.read(folder / _settings_file(folder, module))
                tokens = tuple(score.model_dump(exclude_none=True).values())
                pooling = Pooling("logits", outputs=tokens)
            case "Normalize" if pooling:
                pooling = replace(pooling, normalize=True)
            case _:
                raise PaddockError(f"{folder / MODULES_FILE}: the module {name!r} is not supported")
    if labels and pooling is None:
        return Pooling("logits", outputs=tuple(reversed(range(labels))))
    return pooling


def read_text_limit(folder: AnyPath) -> int | None:
    """In tokens. Newer versions of sentence-transformers keep it with the tokenizer."""
    if own := _Inputs.read(folder / INPUTS_FILE, optional=True).max_seq_length:
        return own
    limit = _TokenizerLimit.read(folder / "tokenizer_config.json", optional=True).model_max_length
    return int(min(limit, 2**31)) if limit else None


def module_files(folder: AnyPath) -> list[str]:
    """The names of the modules' settings. What is wrong with them is for `read_pooling` to say."""
    with contextlib.suppress(PaddockError):
        return [str(_settings_file(folder, module)) for module in _modules(folder)]
    return []


def _modules(folder: AnyPath) -> list[_Module]:
    path = folder / MODULES_FILE
    modules = read_json_value(path) if path.exists() else []
    if not isinstance(modules, list):
        raise PaddockError(f"{path} must hold a JSON list")
    return [_Module.parse(stored, path) for stored in modules]


def _settings_file(folder: AnyPath, module: _Module) -> Path:
    if (inner := Path(module.path)).is_absolute() or ".." in inner.parts:
        raise PaddockError(f"{folder / MODULES_FILE}: {str(inner)!r} is outside the model's folder")
    return inner / "config.json"


def _read_mode(path: AnyPath) -> Pooling:
    settings = read_json(path)
    flagged = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    mode = settings.get("pooling_mode") or [_OLD_MODES.get(key, key) for key in flagged] or "mean"
    if mode in ("lasttoken", ["lasttoken"]):
        return Pooling("last")
    if mode in ("cls", ["cls"]):
        return Pooling("cls")
    if mode not in ("mean", ["mean"]):
        raise PaddockError(
            f"{path}: the pooling {mode!r} is not supported; Paddock has cls, lasttoken and mean"
        )
    if settings.get("include_prompt") not in (None, True):
        raise PaddockError(f"{path}: a mean without the prompt (include_prompt) is not supported")
    return Pooling("mean")


@dataclass(frozen=True)
class Framing:
    """What goes around a text before the model sees it."""

    prompts: Mapping[str, str]  # by name
    default_prompt: str
    # If texts go through the chat template, its variables; and whether content is a list of parts.
    template_kwargs: Mapping[str, Any] | None
    wants_parts: bool
    lower_case: bool


def read_framing(folder: AnyPath) -> Framing:
    named = _Prompts.read(folder / PROMPTS_FILE, optional=True)
    prompts = {name: text for name, text in named.prompts.items() if text is not None}
    if (default := named.default_prompt_name) is not None and default not in prompts:
        raise PaddockError(
            f"{folder / PROMPTS_FILE}: default_prompt_name is {default!r}, "
            "which is not among the prompts"
        )
    inputs = _Inputs.read(folder / INPUTS_FILE, optional=True)
    message = inputs.modality_config.get("message")
    kwargs = inputs.processing_kwargs.get("chat_template") or {}
    return Framing(
        prompts=prompts,
        default_prompt=prompts.get(str(default), ""),
        template_kwargs=None if message is None else kwargs,
        wants_parts=(message or {}).get("format") == "structured",
        lower_case=inputs.do_lower_case,
    )
