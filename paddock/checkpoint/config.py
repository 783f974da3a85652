"""A model's shape, from config.json. What we cannot run exactly is refused by name."""

from dataclasses import dataclass
from pathlib import Path

from paddock.checkpoint.files import Fields, read_json

MAX_HEAD_SIZE = 512


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"
    factor: float = 1.0
    # Llama 3 stretches only waves that turn few times over the original context.
    original_context: int = 0
    low_turns: float = 0.0
    high_turns: float = 0.0


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope: Rope
    context_length: int
    tied_embeddings: bool
    stored_format: str  # what the config claims; the tensors themselves have the last word


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    fields = Fields(read_json(path), path)
    architecture = _architecture(fields)
    for feature in ("quantization_config", "attention_bias", "mlp_bias", "rope_interleaved"):
        if fields.values.get(feature):
            raise fields.error(f"{feature} is not supported")
    if (activation := fields.values.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise fields.error(f"the activation {activation!r} is not supported")

    hidden_size, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    head_size = fields.count("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise fields.error(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    if head_size % 2 or head_size > MAX_HEAD_SIZE:
        raise fields.error(f"the head size must be even and at most {MAX_HEAD_SIZE}: {head_size}")
    dtype = str(fields.values.get("dtype", fields.values.get("torch_dtype")))
    return ModelConfig(
        architecture=architecture,
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.count("intermediate_size"),
        layers=fields.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=fields.number("rms_norm_eps", 1e-6),
        rope=_rope(fields),
        context_length=fields.count("max_position_embeddings", 2048),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        stored_format={"float16": "f16", "float32": "f32"}.get(dtype, "bf16"),
    )


def _architecture(fields: Fields) -> str:
    model_type = fields.values.get("model_type")
    named = fields.values.get("architectures") or model_type
    name = named[0] if isinstance(named, list) else named
    if name not in ("LlamaForCausalLM", "LLaMAForCausalLM", "llama"):
        raise fields.error(
            f"the architecture {name!r} is not supported; Paddock runs LlamaForCausalLM"
        )
    if model_type not in (None, "llama"):
        raise fields.error(f"the model type {model_type!r} is not supported; Paddock runs llama")
    return "LlamaForCausalLM"


def _rope(fields: Fields) -> Rope:
    # transformers 5 writes rope_parameters; earlier versions wrote rope_scaling and rope_theta.
    stored = fields.values.get("rope_scaling") or fields.values.get("rope_parameters") or {}
    rope = Fields(stored, fields.source)
    if rope.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1)) != 1:
        raise fields.error("partial_rotary_factor is not supported")
    theta = rope.number("rope_theta", fields.number("rope_theta", 10000))
    match kind := rope.values.get("rope_type", rope.values.get("type", "default")):
        case "default":
            return Rope(theta)
        case "linear":
            return Rope(theta, kind, rope.number("factor"))
        case "llama3":
            context = rope.count("original_max_position_embeddings")
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            return Rope(theta, kind, rope.number("factor"), context, low, high)
    raise fields.error(f"the rope scaling {kind!r} is not supported")
