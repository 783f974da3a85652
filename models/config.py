"""Finds a model's family from config.json. What we cannot run exactly is refused by name."""

from typing import Any

from pydantic import AliasChoices, Field

from paddock.models.families import ALIASES, FAMILIES, WRAPPERS, family_of
from paddock.models.families.base.decoder import Decoder
from paddock.models.files.schema import Count, Schema, blaming

_CLASSIFIER = "ForSequenceClassification"
_HEADS = (
    "ForCausalLM",
    "ForConditionalGeneration",
    "Model",
    "TextModel",
    "ForMaskedLM",
    _CLASSIFIER,
)


class Outer(Schema):
    """What config.json says whatever the family."""

    model_type: str = ""
    architectures: list[str] | str = ""
    text_config: dict[str, Any] | None = None
    dtype: Any = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    tie_word_embeddings: bool | None = None


class _Labels(Schema):
    id2label: dict[str, Any] = Field(default_factory=dict)
    num_labels: Count = 2


def parse_config(stored: dict[str, Any], source: object, is_gguf: bool = False) -> Decoder:
    with blaming(source):
        outer = Outer.model_validate(stored)
        architecture, family = _identify(outer)
        text, labels = stored, 0
        if outer.text_config is not None:
            text = outer.text_config | {key: stored.get(key) for key in family.outer_keys}
            # The output layer is not the text model's.
            if outer.tie_word_embeddings is not None:
                text["tie_word_embeddings"] = outer.tie_word_embeddings
            elif family.model_fields["tie_word_embeddings"].default:
                text["tie_word_embeddings"] = True
        if architecture.endswith(_CLASSIFIER):
            named = _Labels.model_validate(stored)
            labels = len(named.id2label) or named.num_labels
        ours = {"architecture": architecture, "labels": labels, "is_gguf": is_gguf}
        ours["sees"] = bool(family.outer_tensors and text.get("vision_config"))
        return family.model_validate(text | ours)


def _identify(outer: Outer) -> tuple[str, type[Decoder]]:
    if outer.model_type in WRAPPERS and outer.text_config:
        return _identify(Outer.model_validate(outer.text_config | {"architectures": None}))
    classes = {kind: path.rpartition(".")[2] for kind, path in FAMILIES.items()}
    kind, named = outer.model_type.removesuffix("_text"), outer.architectures
    kind = ALIASES.get(kind, kind)
    usual = f"{classes[kind]}ForCausalLM" if kind in classes else outer.model_type or None
    name = (named[0] if isinstance(named, list) else named) if named else usual
    for its_kind, stem in classes.items():
        if name and name.replace("LLaMA", "Llama") in (stem + head for head in _HEADS):
            if kind and kind != its_kind:
                raise ValueError(
                    f"the architecture {name!r} is not supported "
                    f"with the model type {outer.model_type!r}"
                )
            return name, family_of(its_kind)
    known = ", ".join([*classes.values(), *WRAPPERS.values()])
    raise ValueError(f"the architecture {name!r} is not supported; Paddock runs {known}")
