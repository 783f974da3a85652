"""The published sizes of large models, and how much of each a benchmark takes."""

from typing import Any, NamedTuple

from paddock.doctor.random_models import LLAMA_3_8B, QWEN3_30B_A3B


class Shape(NamedTuple):
    title: str
    config: dict[str, Any]
    sample_layers: int  # that are quantized, and then repeated
    layers: int
    layers_for_contexts: int
    usual_type: str = "Q4_K_M"


_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}
_DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "first_k_dense_replace": 0,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,  # of 256, so that three servers fit in 24 GB
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 163840,
    "rope_scaling": _YARN | {"type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}
_GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "rope_scaling": _YARN | {"rope_type": "yarn", "factor": 32.0, "truncate": False},
}
_QWEN3_5_35B_A3B = {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 262144,
}
_NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*E",
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "n_shared_experts": 1,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "layer_norm_epsilon": 1e-5,
    "max_position_embeddings": 262144,
}
# Of two layers, the _M mixtures give one more bits: half, as in the whole model.
SHAPES = {
    "8b": Shape("Llama-3-8B's shapes", LLAMA_3_8B, 2, 4, 2),
    "30b-a3b": Shape("Qwen3-30B-A3B's shapes", QWEN3_30B_A3B, 2, 4, 2),
    "deepseek-v3": Shape("DeepSeek-V3's shapes", _DEEPSEEK_V3, 1, 2, 2),
    "gpt-oss": Shape("gpt-oss-120b's shapes", _GPT_OSS_120B, 2, 2, 2, "MXFP4_MOE"),
    "qwen3.5": Shape("Qwen3.5-35B-A3B's shapes", _QWEN3_5_35B_A3B, 4, 4, 4),
    "nemotron-3": Shape("Nemotron 3 Nano's shapes", _NEMOTRON_3_NANO, 7, 7, 7),
}
