"""A small random model of each family, written by transformers itself."""

import copy

import pytest
import torch
import transformers
from tiny_models import END, SIZES, VOCAB_SIZE, auto_class, save_byte_level_tokenizer

WINDOW = 40
SHAPE = SIZES | {"max_position_embeddings": 512}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
LLAMA3_ROPE = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
}
GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}
GEMMA4 = SHAPE | ALTERNATING | {"global_head_dim": 32, "final_logit_softcapping": 5.0}
GRANITE = SHAPE | {
    "head_dim": 12,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
    "num_local_experts": 5,
}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
LATENT = {key: value for key, value in SHAPE.items() if key != "head_dim"} | {
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "q_lora_rank": 40,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 18,
}
DEEPSEEK_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 8.0}
MISTRAL_YARN = DEEPSEEK_YARN | {"llama_4_scaling_beta": 0.5}
# With few heads, many ratings would be zero, and transformers breaks ties in no fixed way.
INDEXER = {"index_topk": WINDOW, "index_head_dim": 20, "index_n_heads": 24}
NEMOTRON = (
    SHAPE
    | GROUPED
    | {
        "mamba_num_heads": 6,
        "mamba_head_dim": 20,
        "n_groups": 2,
        "ssm_state_size": 9,
        "moe_shared_expert_intermediate_size": 50,
        "chunk_size": 32,
    }
)
QWEN4 = (
    SHAPE
    | HYBRID
    | {
        "hc_lowrank": 10,
        "hc_count": 3,
        "indexer_n_heads": 24,
        "indexer_head_dim": 16,
        "indexer_budget": WINDOW,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
        },
    }
)
TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "num_heads": 2,
    "intermediate_size": 16,
    "out_hidden_size": 72,
    "projection_intermediate_size": 16,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [1.5, 3.0, 4.0],
}

# Each name has a model type, and its settings.
FAMILIES = {
    "llama3": ("llama", SHAPE | {"rope_parameters": LLAMA3_ROPE}),
    "llama-biased": ("llama", SHAPE | {"attention_bias": True, "mlp_bias": True}),
    "qwen2": (
        "qwen2",
        SHAPE | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", SHAPE | {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "mistral": ("mistral", SHAPE | {"sliding_window": WINDOW}),
    "mixtral": ("mixtral", SHAPE | {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "bloom": ("bloom", {"vocab_size": VOCAB_SIZE, "hidden_size": 72, "n_layer": 2, "n_head": 6}),
    "qwen3-moe": ("qwen3_moe", SHAPE | EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", SHAPE | EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3.5": ("qwen3_5_text", SHAPE | HYBRID),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        SHAPE | HYBRID | EXPERTS | {"shared_expert_intermediate_size": 50},
    ),
    "gemma3": (
        "gemma3_text",
        SHAPE | ALTERNATING | {"query_pre_attn_scalar": 30, "rope_parameters": GEMMA3_ROPES},
    ),
    "gemma4-edge": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": ALTERNATING["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 20,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 7,
            "top_k_experts": 3,
            "moe_intermediate_size": 40,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        SHAPE
        | ALTERNATING
        | {
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "swiglu_limit": 1.5,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4),
    "smollm3": ("smollm3", SHAPE | {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "phi3": (
        "phi3",
        SHAPE
        | {"head_dim": 12, "pad_token_id": 0, "rope_parameters": LONG_ROPE}
        | {"original_max_position_embeddings": 126},
    ),
    "ministral": ("ministral", SHAPE | ALTERNATING),
    "ministral3": ("ministral3", SHAPE | {"rope_parameters": MISTRAL_YARN}),
    "mistral4": ("mistral4", LATENT | GROUPED | {"rope_parameters": MISTRAL_YARN}),
    "granite": ("granite", GRANITE),
    "granite-moe": ("granitemoe", GRANITE),
    "granite-shared": ("granitemoeshared", GRANITE | {"shared_intermediate_size": 50}),
    "granite-hybrid": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 50}
        | {"mamba_n_heads": 4, "mamba_d_state": 9, "mamba_chunk_size": 32},
    ),
    "deepseek-v3": ("deepseek_v3", LATENT | GROUPED | {"rope_parameters": DEEPSEEK_YARN}),
    "deepseek-v3.2": (
        "deepseek_v32",
        LATENT | GROUPED | INDEXER | {"rope_parameters": DEEPSEEK_YARN},
    ),
    "deepseek-v4": (
        "deepseek_v4",
        {key: value for key, value in SHAPE.items() if key != "intermediate_size"}
        | ROUTED
        | INDEXER
        | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
        | {"num_key_value_heads": 1, "qk_rope_head_dim": 6, "q_lora_rank": 40, "index_topk": 10}
        | {"o_groups": 2, "o_lora_rank": 20, "sliding_window": WINDOW, "swiglu_limit": 1.5}
        | {"rope_parameters": YARN},
    ),
    "glm4-moe": ("glm4_moe", SHAPE | ROUTED | {"use_qk_norm": True, "attention_bias": True}),
    "glm4-lite": (
        "glm4_moe_lite",
        LATENT | ROUTED | {"q_lora_rank": None, "rope_interleave": False},
    ),
    "glm5": (
        "glm_moe_dsa",
        LATENT
        | ROUTED
        | INDEXER
        | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]},
    ),
    "glm5-next": (
        "glm5_next_text",
        LATENT
        | ROUTED
        | INDEXER
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "mlp_layer_types": ["dense", "sparse"],
        }
        | {"qk_rope_head_dim": 0, "index_kpool": 4, "linear_head_dim": 20, "linear_num_heads": 3}
        | {"swiglu_limit": 1.5, "pad_token_id": 0},
    ),
    "qwen3-next": (
        "qwen3_next",
        SHAPE | HYBRID | EXPERTS | {"shared_expert_intermediate_size": 50},
    ),
    "qwen4": ("qwen4_text", QWEN4 | {"output_gate_type": "sigmoid"}),
    "qwen4-moe": ("qwen4_moe_text", QWEN4 | EXPERTS | {"shared_expert_intermediate_size": 50}),
    "minimax-m2": (
        "minimax_m2",
        SHAPE | {"num_local_experts": 7, "num_experts_per_tok": 3, "rotary_dim": 12},
    ),
    "mimo-v2": (
        "mimo_v2_flash",
        SHAPE | ROUTED | ALTERNATING | {"num_key_value_heads": 1, "v_head_dim": 18},
    ),
    "llama4": (
        "llama4_text",
        SHAPE
        | {"num_local_experts": 5, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 90}
        | {"no_rope_layer_interval": 2, "attention_chunk_size": WINDOW, "floor_scale": 30},
    ),
    "nemotron-h": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M*-E", "num_hidden_layers": 4},
    ),
    "nemotron-3": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "ME*M", "num_hidden_layers": 4, "moe_latent_size": 30}
        | {"time_step_limit": (0.3, 1.5)},
    ),
}


def random_model(family, **changes):
    model_type, settings = FAMILIES[family]
    settings = copy.deepcopy(settings | changes)
    settings["eos_token_id"] = END
    if model_type == "glm5_next_text":  # transformers has it only with its tower
        model_type, settings = "glm5_next", {"text_config": settings, "vision_config": TOWER}
    return fill(transformers.AutoConfig.for_model(model_type, **settings))


def fill(config):
    """Every gain, bias and scale is random, so that leaving one out shows."""
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for name, weight in model.state_dict().items():
        if not weight.is_floating_point():  # each token's experts
            weight.copy_(
                torch.rand(len(weight), config.n_routed_experts).argsort()[:, : weight.shape[1]]
            )
        elif name.endswith("A_log"):  # slow decays, so that the state reaches far back
            weight.uniform_(-6, 0)
        elif weight.dim() > 1:
            weight.normal_(0, 0.12)
        else:
            weight.add_(torch.rand_like(weight) - 0.5)
    return model.to(torch.bfloat16)


def save_family(folder, family, **changes):
    random_model(family, **changes).save_pretrained(folder)
    save_byte_level_tokenizer(folder)
    return folder


def with_each(choices):
    """A few families have nearly all the operations, so they get every choice. Others get one."""
    every = "qwen3.5-moe", "gpt-oss", "deepseek-v3.2", "nemotron-3"
    return [
        pytest.param(family, choice, id=f"{family}-{choice}".replace(" ", ""))
        for number, family in enumerate(FAMILIES)
        for choice in (choices if family in every else [choices[number % len(choices)]])
    ]
