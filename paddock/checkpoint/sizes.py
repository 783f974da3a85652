"""How much memory a model takes in a worker."""

from paddock.checkpoint.config import ModelConfig

# Quantized weights have an f16 scale for each 32.
_WEIGHT_BITS = {"f32": 32, "f16": 16, "bf16": 16, "int8": 8.5, "int4": 4.5}
_KV_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1}


def vocabulary_format(weights: str) -> str:
    """The format of the embedding and output layers, where the others are in `weights`."""
    return "int8" if weights == "int4" else weights


def parameter_count(config: ModelConfig) -> int:
    attention = 2 * (config.heads + config.kv_heads) * config.head_size
    per_layer = config.hidden_size * (attention + 3 * config.intermediate_size + 2)
    return config.layers * per_layer + config.hidden_size + vocabulary_parameters(config)


def weight_bytes(config: ModelConfig, weights: str) -> int:
    in_tables = vocabulary_parameters(config)
    bits = (parameter_count(config) - in_tables) * _WEIGHT_BITS[weights]
    return int(bits + in_tables * _WEIGHT_BITS[vocabulary_format(weights)]) // 8


def vocabulary_parameters(config: ModelConfig) -> int:
    return config.vocab_size * config.hidden_size * (1 if config.tied_embeddings else 2)


def kv_bytes_per_token(config: ModelConfig, kv_format: str) -> int:
    """Each head is padded to whole vectors of 16, and in int8 has an f32 scale."""
    head = -(-config.head_size // 16) * 16 * _KV_BYTES[kv_format] + 4 * (kv_format == "int8")
    return config.layers * config.kv_heads * 2 * head


def activation_bytes_per_token(config: ModelConfig) -> int:
    qkv = (config.heads + 2 * config.kv_heads) * config.head_size
    return 4 * (4 * config.hidden_size + 2 * qkv + 2 * config.intermediate_size)
