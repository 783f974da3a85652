"""Gemma 3: a norm before and after each block, and windows in most layers."""

from dataclasses import replace

from paddock.models.families.base.decoder import FULL, SLIDING, Decoder, Heads
from paddock.models.families.base.gguf_names import GgufConfig, GgufNames, GgufShapes
from paddock.models.families.base.rope_settings import Theta
from paddock.models.families.gemma.vision import Gemma3Vision
from paddock.models.files.schema import Count, Index, NonNegative, Positive
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, pointwise
from paddock.models.graph.ops import Rope
from paddock.models.graph.weights import Vector, Weight

SETTINGS = {
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
}
TENSORS = {
    "ffn_norm": ("pre_feedforward_layernorm",),
    "post_ffw_norm": ("post_feedforward_layernorm",),
}


class Gemma(Decoder):
    activation, activation_names = ops.GELU, ("gelu_pytorch_tanh",)
    norms_heads = True

    num_attention_heads: Heads = 8
    num_key_value_heads: Heads | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool | None = True
    sliding_window_pattern: Count = 6
    rope_theta: Theta = 1e6
    rope_local_base_freq: Theta = 1e4
    final_logit_softcapping: NonNegative = 0

    def embed(self, table: Weight) -> Node:
        return pointwise("scale", super().embed(table), constant=self.hidden_size**0.5)

    def layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        mixed = self.mix(scope, index, self.norm(scope / "input_layernorm", hidden), None)
        hidden = pointwise("add", hidden, self.norm(scope / "post_attention_layernorm", mixed))
        fed = self.network(scope, index, hidden)
        return pointwise("add", hidden, self.norm(scope / "post_feedforward_layernorm", fed))

    def network(self, scope: Scope, index: int, hidden: Node) -> Node:
        normed = self.norm(scope / "pre_feedforward_layernorm", hidden)
        return self.feed_forward(scope, index, normed, None)

    def logits(self, features: Node, table: Weight) -> Node:
        logits, cap = super().logits(features, table), self.final_logit_softcapping
        return pointwise("soft_cap", logits, constant=cap) if cap else logits

    def slides(self, index: int) -> bool:
        return self.is_of_type(index, SLIDING, (index + 1) % self.sliding_window_pattern > 0)

    def rope(self, index: int) -> Rope:
        """Layers with a window have one of their own."""
        if unknown := sorted(self.rope_parameters.keys() - {FULL, SLIDING}):
            raise ValueError(f"rope_parameters for {unknown[0]!r} are not supported")
        if self.slides(index):
            stored, theta = self.rope_parameters.get(SLIDING), self.rope_local_base_freq
        else:
            stored, theta = self.rope_scaling or self.rope_parameters.get(FULL), self.rope_theta
        return self.read_rope(stored or {}, theta)


class Gemma3(Gemma, Gemma3Vision):
    gguf = GgufNames("gemma3", SETTINGS, TENSORS)

    vocab_size: Count = 262208
    sliding_window: Index | None = 4096
    query_pre_attn_scalar: Positive = 256

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        """llama.cpp knows the one size that scales its queries otherwise by its depth."""
        is_largest = config["num_hidden_layers"] == 62
        share = config["hidden_size"] / config["num_attention_heads"]
        return {
            "rope_parameters": {FULL: config["rope_parameters"]},
            "rope_theta": 1e6,
            "query_pre_attn_scalar": share if is_largest else config["head_dim"],
            "sliding_window_pattern": config.get(
                "sliding_window_pattern", 6 if config.get("sliding_window") else 1
            ),
        }

    def gains(self, scope: Scope, size: int) -> Vector:
        """transformers stores them less one."""
        return replace(scope.vector("weight", size), offset=0 if self.is_gguf else 1)

    def attention(self, scope: Scope, cache: ops.KvLayer) -> ops.Attention:
        return ops.Attention(
            cache, self.query_pre_attn_scalar**-0.5, mask="pictures" if self.sees else "causal"
        )
