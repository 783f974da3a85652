"""GGUF files of small models, laid out as llama.cpp's converter does it.

benchmarks/gguf_families.py checks the same against that converter itself.
"""

import json

import gguf
import numpy as np
from tiny_families import random_model
from tiny_models import END, SPECIAL, TEMPLATE, VOCAB_SIZE, save_byte_level_tokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Whole blocks of 32, and what GGUF can say: no window, and recurrent heads of one size.
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 32}
_EXPERTS = {"moe_intermediate_size": 32}
_HYBRID = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
GGUF_FAMILIES = {
    "llama3": ("llama", {}),
    "llama-biased": ("llama", {}),
    "mixtral": ("llama", {}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {}),
    "qwen3-moe": ("qwen3moe", _EXPERTS),
    "qwen3.5": ("qwen35", _HYBRID),
    "qwen3.5-moe": ("qwen35moe", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64}),
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def convert(folder, family):
    """Saves the family's model in `folder`. Returns its GGUF settings and tensors."""
    architecture, changes = GGUF_FAMILIES[family]
    model = random_model(family, **SHAPE | changes)
    model.save_pretrained(folder)
    save_byte_level_tokenizer(folder)
    config, rope = model.config, model.config.rope_parameters
    own = {key: getattr(config, name) for name, key in _KEYS.items() if hasattr(config, name)}
    own["attention.value_length"] = config.head_dim
    own["rope.freq_base"] = float(rope["rope_theta"])
    own["rope.dimension_count"] = int(32 * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] == "yarn":
        own |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        own["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if architecture.startswith("qwen35"):
        own |= {"ssm.inner_size": 4 * 16, "full_attention_interval": 2}
    values = {f"{architecture}.{key}": value for key, value in own.items()}

    [kind] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for name, tensor in model.state_dict().items():
        for ours, weights in _rearranged(architecture, name, tensor.float().numpy()):
            tensors[names.get_name(ours, try_suffixes=(".weight", ".bias"))] = weights
    if config.tie_word_embeddings:
        del tensors["output.weight"]
    if rope["rope_type"] == "llama3":
        plain = model.model.rotary_emb.compute_default_rope_parameters(config)[0]
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        tensors["rope_freqs.weight"] = (plain / scaled).numpy()
    return {"general.architecture": architecture} | values | _tokenizer(folder), tensors


def _rearranged(architecture, name, weights):
    if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
        weights = (
            weights.reshape(len(weights) // 32, 2, 16, -1).swapaxes(1, 2).reshape(weights.shape)
        )
    if architecture.startswith("qwen35") and name.endswith("norm.weight") and "linear" not in name:
        weights = weights + 1
    if "linear_attn" in name and "norm" not in name:
        weights = weights.squeeze().T if "out_proj" in name else weights.squeeze()
        weights = -np.exp(weights) if "A_log" in name else weights.copy()
        # The last rows are those of four value heads, which come to take two key heads in turn.
        last = weights[-64:]
        last[:] = last.reshape(2, 2, -1).swapaxes(0, 1).reshape(last.shape)
        weights = weights.T if "out_proj" in name else weights
    if name.endswith("gate_up_proj"):
        halves = zip(("gate", "up"), np.split(weights, 2, axis=1), strict=True)
        return [(name.replace("gate_up", half) + ".weight", one) for half, one in halves]
    return [(name.replace("dt_bias", "dt_proj.bias") + ".weight" * name.endswith("proj"), weights)]


def _tokenizer(folder):
    stored = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(stored["vocab"], key=stored["vocab"].get)
    kinds = [gguf.TokenType.CONTROL if one in SPECIAL else gguf.TokenType.NORMAL for one in tokens]
    padding = range(len(tokens), VOCAB_SIZE)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{number}]" for number in padding],
        "tokenizer.ggml.token_type": kinds + [gguf.TokenType.UNUSED] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in stored["merges"]],
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.chat_template": TEMPLATE,
    }


def write_gguf(path, values, tensors, types=lambda name: "F32", **options):
    """`types` gives each matrix's type. A value of None is left out."""
    writer = gguf.GGUFWriter(path, values["general.architecture"], **options)
    for key, value in values.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind)
    for name, weights in tensors.items():
        if weights.dtype == np.uint8:  # the package cannot make these
            writer.add_tensor(name, weights, raw_dtype=gguf.GGMLQuantizationType.NVFP4)
            continue
        is_matrix = weights.ndim > 1 and weights.shape[-1] % 32 == 0 and "gate_inp" not in name
        kind = gguf.GGMLQuantizationType[types(name) if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(weights), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
