"""A GGUF file's settings, under the names that transformers has for them."""

from typing import Any

from pydantic import Field

from paddock.contract.errors import PaddockError
from paddock.contract.sampling import RECOMMENDED
from paddock.models.families import FAMILIES, family_of
from paddock.models.families.base.gguf_names import GgufNames
from paddock.models.files.gguf.header import Header
from paddock.models.files.schema import Count, Index, Schema
from paddock.models.pooling import MODULES_FILE

_RENAMED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.dimension_sections": "mrope_section",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "extra_gain",
}
ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
_WITHOUT_EFFECT = {
    *("vocab_size", "rope.scaling.finetuned"),
    "classifier.output_labels",
    # Its converter writes these, but llama.cpp does not read them for these architectures.
    *(f"rope.scaling.yarn_{name}" for name in ("attn_factor", "ext_factor", "truncate")),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
}
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_NO_POOLING, _MEAN, _LAST, _RANK = 0, 1, 3, 4


class _Shape(Schema):
    """What is not simply renamed."""

    block_count: Count
    nextn_predict_layers: Index = 0
    embedding_length: Count
    heads: Count = Field(alias="attention.head_count")
    key_length: Count = Field(0, alias="attention.key_length")
    value_length: Count = Field(0, alias="attention.value_length")
    rope_width: Count = Field(0, alias="rope.dimension_count")
    linear_factor: Any = Field(None, alias="rope.scale_linear")
    pooling_type: Index = _NO_POOLING


def families_of(architecture: str, place: object) -> dict[str, GgufNames]:
    """By model type."""
    known = {kind: names for kind in FAMILIES if (names := family_of(kind).gguf)}
    if found := {kind: one for kind, one in known.items() if architecture in one.architectures}:
        return found
    raise PaddockError(
        f"{place}: the architecture {architecture[:100]!r} is not supported in GGUF; Paddock reads "
        + ", ".join(dict.fromkeys(one for names in known.values() for one in names.architectures))
    )


def _own_settings(header: Header) -> tuple[str, GgufNames, dict[str, Any]]:
    architecture = str(header.values.get("general.architecture"))
    families, prefix = families_of(architecture, header.file), f"{architecture}."
    if (kind := header.values.get("general.type", "model")) != "model":
        raise header.error(f"it is not a model, but of the type {kind!r}")
    own = {k.removeprefix(prefix): one for k, one in header.values.items() if k.startswith(prefix)}
    model_type, names = max(
        families.items(), key=lambda one: (bool(own.get(one[1].marked_by)), not one[1].marked_by)
    )
    known = {*_RENAMED, *_ROPE, *_WITHOUT_EFFECT, *names.settings, *names.rope}
    known |= {field.alias or name for name, field in _Shape.model_fields.items()}
    for key in header.values:
        # "prism" marks weights that are stored rotated.
        if key.startswith(("prism.", prefix)) and key.removeprefix(prefix) not in known:
            raise header.error(f"the setting {key!r} is not supported")
    return model_type, names, own


def make_config(header: Header) -> dict[str, Any]:
    model_type, names, own = _own_settings(header)
    shape = _Shape.parse(own, header.file)
    if "token_embd.weight" not in header.tensors:
        raise header.error("it has no token_embd.weight, so it is not a whole model")
    head = shape.key_length or max(1, shape.embedding_length // shape.heads)
    if shape.value_length not in (0, head) and "attention.value_length" not in names.settings:
        raise header.error("keys and values of different lengths are not supported")
    config = {new: own[old] for old, new in (_RENAMED | dict(names.settings)).items() if old in own}
    config.setdefault("intermediate_size", config.get("moe_intermediate_size"))
    kind = "ForSequenceClassification" if shape.pooling_type == _RANK else "ForCausalLM"
    config |= {
        "model_type": model_type,
        "architectures": [family_of(model_type).__name__ + kind],
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": shape.block_count - shape.nextn_predict_layers,
        "num_nextn_predict_layers": shape.nextn_predict_layers,
        "head_dim": head,
        "num_key_value_heads": config.get("num_key_value_heads"),  # none is one for each head
        "rope_theta": 10000,
        "rope_parameters": _rope(header, own, shape, head)
        | {new: own[old] for old, new in names.rope.items() if old in own},
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
        "norm_topk_prob": True,
    }
    shapes = {name: tensor.shape for name, tensor in header.tensors.items()}
    try:
        return config | family_of(model_type).from_gguf(config, shapes)
    except (LookupError, TypeError, ValueError) as error:
        raise header.error(f"a setting is missing, or of the wrong type ({error})") from None


def _rope(header: Header, own: dict[str, Any], shape: _Shape, head: int) -> dict[str, Any]:
    rope = {new: own[old] for old, new in _ROPE.items() if old in own}
    rope.setdefault("factor", shape.linear_factor)
    # As in llama.cpp, a factor alone is linear.
    kind = rope.get("rope_type", "linear") if rope.get("factor") else "none"
    if "rope_factors_long.weight" in header.tensors:
        rope |= {"rope_type": "longrope", "attention_factor": rope.pop("extra_gain", 1)}
    elif kind == "none" and rope.get("rope_type") != "longrope":
        rope = {name: rope.get(name) for name in ("rope_theta", "extra_gain", "mrope_section")}
    else:
        rope.setdefault("rope_type", kind)
    rope["partial_rotary_factor"] = (shape.rope_width or head) / head
    for name, key in ROPE_TENSORS.items():
        if divisors := header.tensors.get(name):
            if divisors.format != "f32" or divisors.size > head:
                raise header.error(f"{name} does not fit the model's heads")
            rope[key] = (
                [1.0] * divisors.size
                if divisors.is_outline
                else memoryview(divisors.read()).cast("f").tolist()
            )
    return rope


def make_sampling(header: Header) -> dict[str, Any]:
    stored = {
        name: header.values.get(f"general.sampling.{_SAMPLING.get(name, name)}")
        for name in RECOMMENDED
    }
    return stored | {"suppress_tokens": header.values.get("tokenizer.ggml.suppress_tokens")}


def make_pooling(header: Header) -> dict[str, Any]:
    """Files by name, as sentence-transformers writes them. llama.cpp normalizes vectors."""
    kind = _Shape.parse(_own_settings(header)[2], header.file).pooling_type
    if kind == _NO_POOLING:
        return {}
    settings: dict[str, Any]
    if kind == _RANK:  # the classifier's rows are those of "yes" and "no"
        modules, settings = ["LogitScore"], {"true_token_id": 0, "false_token_id": 1}
    else:
        mode = {_MEAN: "mean", _LAST: "lasttoken"}.get(kind, "cls")
        modules, settings = ["Pooling", "Normalize"], {"pooling_mode": mode}
    listed = [{"type": name, "path": "pooling"} for name in modules]
    return {MODULES_FILE: listed, "pooling/config.json": settings}
