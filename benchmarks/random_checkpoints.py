"""Writes large checkpoints quickly: real shapes and layouts, and random values."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

Tensors = dict[str, NDArray[Any]]
GROUP = 128
QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "awq": {"quant_method": "awq"},
    "gptq": {"quant_method": "gptq"},
    "gptq, activation order": {"quant_method": "gptq"},
    "compressed-tensors int4": {"quant_method": "compressed-tensors", "config_groups": {}},
    "compressed-tensors int8": {"quant_method": "compressed-tensors", "config_groups": {}},
}
_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "max_position_embeddings": "context_length",
}

_random = np.random.default_rng(0)
# Of an odd length, so that no two rows of a matrix are alike.
_WEIGHTS = (0.02 * _random.standard_normal(1_000_003)).astype(np.float16)
_BYTES = _random.integers(256, size=1_000_003, dtype=np.uint8)


def random_floats(*shape: int) -> NDArray[np.float16]:
    return np.resize(np.roll(_WEIGHTS, _random.integers(10**6)), shape)


def _integers(kind: type[np.generic], *shape: int) -> NDArray[Any]:
    return np.resize(_BYTES, math.prod(shape) * np.dtype(kind).itemsize).view(kind).reshape(shape)


def _shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = (config[f"num_{kind}_heads"] * head for kind in ("attention", "key_value"))
    layer: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden)),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    networks, inner = ["mlp"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        networks = [f"mlp.experts.{index}" for index in range(experts)]
        inner = config["moe_intermediate_size"]
        layer |= {"mlp.gate": (experts, hidden), "self_attn.q_norm": (head,)}
        layer["self_attn.k_norm"] = (head,)
    for name in networks:
        layer |= dict.fromkeys((f"{name}.gate_proj", f"{name}.up_proj"), (inner, hidden))
        layer[f"{name}.down_proj"] = hidden, inner
    yield "model.norm", (hidden,)
    for name in ("model.embed_tokens", "lm_head"):
        yield name, (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())


def _quantized(form: str, outputs: int, inputs: int) -> Tensors:
    groups = inputs // GROUP
    scales = np.abs(random_floats(groups, outputs))
    if form == "compressed-tensors int8":
        return {
            "weight": _integers(np.int8, outputs, inputs),
            "weight_scale": random_floats(outputs, 1),
        }
    if form == "compressed-tensors int4":
        return {
            "weight_packed": _integers(np.int32, outputs, inputs // 8),
            "weight_scale": scales.reshape(outputs, groups),
            "weight_shape": np.array([outputs, inputs]),
        }
    parts: Tensors = {"scales": scales, "qzeros": _integers(np.int32, groups, outputs // 8)}
    if form == "awq":
        return parts | {"qweight": _integers(np.int32, inputs, outputs // 8)}
    # Layers that read the same input have the same order.
    order = np.random.default_rng(0).permutation(inputs) if "order" in form else np.arange(inputs)
    parts["g_idx"] = (order // GROUP).astype(np.int32)
    return parts | {"qweight": _integers(np.int32, inputs // 8, outputs)}


def write_safetensors(folder: Path, config: dict[str, Any], form: str = "f16") -> Path:
    """`form` is f16 or one of QUANTIZATIONS."""
    tensors: Tensors = {}
    for name, shape in _shapes(config):
        if form in QUANTIZATIONS and name.endswith("_proj"):
            tensors |= {f"{name}.{part}": one for part, one in _quantized(form, *shape).items()}
        else:
            tensors[f"{name}.weight"] = (
                random_floats(*shape) if shape[1:] else np.ones(shape, np.float16)
            )
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    stored = config | {"quantization_config": QUANTIZATIONS.get(form)}
    (folder / "config.json").write_text(json.dumps(stored))
    return folder


def write_gguf(file: Path, config: dict[str, Any], form: str) -> Path:
    """A Llama, for loading alone. `form` is a type, or Q4_K_M."""
    writer = gguf.GGUFWriter(file, "llama")
    for name, key in _GGUF_KEYS.items():
        writer.add_uint32(f"llama.{key}", config[name])
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["a"])
    writer.add_token_types([gguf.TokenType.NORMAL])
    writer.add_token_scores([0.0])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, shape in _shapes(config):
        theirs = f"{names.get_name(name)}.weight"
        if len(shape) == 1:
            writer.add_tensor(theirs, np.ones(shape, np.float32))
            continue
        # As in llama.cpp, the mixture gives six bits to these in half of the layers.
        is_finer = name == "lm_head" or (".0." in name and name.endswith(("v_proj", "down_proj")))
        chosen = form if "_K_M" not in form else "Q6_K" if is_finer else form.removesuffix("_M")
        kind = gguf.GGMLQuantizationType[chosen]
        data = _integers(np.uint8, *gguf.quant_shape_to_byte_shape(shape, kind))
        data = data & 0x0F | 0x10  # any two such bytes are a likely f16 scale
        writer.add_tensor(theirs, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
