"""How much memory a model takes in a worker."""

from paddock.checkpoint.config import ModelConfig


def parameter_count(config: ModelConfig) -> int:
    attention = 2 * (config.heads + config.kv_heads) * config.head_size
    per_layer = config.hidden_size * (attention + 3 * config.intermediate_size + 2)
    tables = config.vocab_size * (1 if config.tied_embeddings else 2)
    return config.layers * per_layer + config.hidden_size * (tables + 1)


def kv_bytes_per_token(config: ModelConfig) -> int:
    """Keys and values in f16, with each head padded to whole vectors of 16."""
    return config.layers * config.kv_heads * -(-config.head_size // 16) * 16 * 2 * 2


def activation_bytes_per_token(config: ModelConfig) -> int:
    qkv = (config.heads + 2 * config.kv_heads) * config.head_size
    return 4 * (4 * config.hidden_size + 2 * qkv + 2 * config.intermediate_size)
