"""The small models that llama.cpp's converter was given, as changes to the usual tiny ones."""

from seeing_families import save_seeing_family
from tiny_families import LONG_ROPE, YARN

NARROW = {"hidden_size": 24, "intermediate_size": 20, "moe_intermediate_size": 8}
# What llama.cpp takes for granted, or GGUF cannot say.
GRANITE = {"head_dim": 4}
MAMBA = GRANITE | {"mamba_n_heads": 3, "mamba_d_head": 16}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16}
FAMILIES = {
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "head_dim": 8},
    "phi3": {
        "head_dim": 4,
        "rope_parameters": LONG_ROPE | {"short_factor": [1.2], "long_factor": [3.0]},
    },
    "ministral3": {},
    "granite": GRANITE,
    "granite-moe": GRANITE,
    "granite-hybrid": MAMBA,
    "deepseek-v3": {},
    "deepseek-v3.2": {"index_head_dim": 12},
    "glm4-moe": {},
    "glm4-lite": {"rope_interleave": True, "rms_norm_eps": 1e-6},
    "glm5": {"index_head_dim": 12, "rms_norm_eps": 1e-6},
    "gpt-oss": {"swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}},
    "qwen3-next": {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "minimax-m2": {},
    "llama4": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "head_dim": 8}
    | {"attention_chunk_size": 8192, "floor_scale": 8192, "intermediate_size_mlp": 16},
    "nemotron-h": NEMOTRON | {"hybrid_override_pattern": "M*-M"},
    "nemotron-3": NEMOTRON | {"time_step_limit": (0.0, float("inf"))},
    "gemma3": {
        "num_hidden_layers": 6,
        "layer_types": None,
        "head_dim": 8,
        "query_pre_attn_scalar": 8,
    },
    "gemma4-edge": {"head_dim": 8, "global_head_dim": 16},
    "gemma4-moe": {"head_dim": 8, "global_head_dim": 16},
}
DRAFTING = {
    **{family: FAMILIES[family] for family in ("deepseek-v3.2", "glm4-moe", "nemotron-3")},
    "qwen3.5-moe": FAMILIES["qwen3-next"],
}
SEEING = {
    "qwen3-vl": {},
    "qwen3-vl-moe": {},
    "qwen3.5": {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{family: FAMILIES[family] for family in ("gemma3", "gemma4-edge", "gemma4-moe")},
}
# An mmproj file does not hold the preprocessor's limits, so these are the published ones.
PREPROCESSING = {
    "qwen3": {"patch_size": 8, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}},
    "gemma4": {"max_soft_tokens": 280},
}


def save_seeing(folder, family):
    steps = next((one for start, one in PREPROCESSING.items() if family.startswith(start)), {})
    tower = {"hidden_size": 16, "intermediate_size": 20, "patch_size": steps.get("patch_size", 4)}
    tower |= {"head_dim": 8} if "gemma4" in family else {}
    save_seeing_family(folder, family, steps, tower, **NARROW | SEEING[family])
