"""Llama 4's text model: attention in chunks where there is a rope, and one expert a token."""

from dataclasses import replace
from typing import Literal

from paddock.models.families.base.decoder import (
    Experts,
    Heads,
)
from paddock.models.families.base.gguf_names import (
    GgufConfig,
    GgufNames,
    GgufShapes,
    expert_names,
    shared_expert_names,
)
from paddock.models.families.base.rope_settings import Theta
from paddock.models.families.llama.smollm3 import SomeRopes
from paddock.models.files.schema import Count, Index, NonNegative, Positive
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, apply, linear, pointwise, rms_norm

_SETTINGS = {
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "attention.sliding_window": "attention_chunk_size",
    "attention.rope_pattern": "no_rope_layers",
}
_PARTS = "gate", "up", "down"
_TENSORS = {
    **{f"ffn_{part}": (f"feed_forward.{part}_proj",) for part in _PARTS},
    **expert_names(
        "feed_forward.router", *(f"feed_forward.experts.{{}}.{part}_proj" for part in _PARTS)
    ),
    **shared_expert_names("feed_forward.shared_expert"),
}
_CHUNKED = "chunked_attention"


class Llama4(SomeRopes):
    gguf = GgufNames("llama4", _SETTINGS, _TENSORS)
    interleaves_rope = True

    num_key_value_heads: Heads | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 5e5
    intermediate_size_mlp: Count = 16384
    num_experts: Experts = 16
    num_experts_per_tok: Literal[1] = 1
    moe_layers: frozenset[Index] | None = None
    interleave_moe_layer_step: Count = 1
    use_qk_norm: bool = True
    attention_chunk_size: Count | None = 8192
    attn_temperature_tuning: int | bool = True
    floor_scale: Count = 8192
    attn_scale: NonNegative = 0.1

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        """As in llama.cpp, only Maverick has 128 experts, and no norms on its heads."""
        changes = {
            "intermediate_size": config["moe_intermediate_size"],
            "intermediate_size_mlp": config["intermediate_size"],
            "use_qk_norm": config["num_experts"] != 128,
        }
        if config.get("attention_chunk_size") == 0:
            changes |= {"attention_chunk_size": None, "no_rope_layer_interval": 2**30}
        return changes

    def cache(self, index: int) -> ops.KvLayer:
        size = self.attention_chunk_size or 0
        return replace(
            super().cache(index),
            window=size * self.is_of_type(index, _CHUNKED, self.has_rope(index)),
        )

    def attention(self, scope: Scope, cache: ops.KvLayer) -> ops.Attention:
        return replace(
            super().attention(scope, cache), mask="chunked" if cache.window else "causal"
        )

    def norm_heads(self, scope: Scope, index: int, qkv: Node, kv_heads: int) -> Node:
        heads, size = self.num_attention_heads, self.head_shape(index)[1]
        if self.has_rope(index) and self.use_qk_norm:  # turning changes no length
            return rms_norm(qkv, layers.ones(size, heads + kv_heads), epsilon=self.rms_norm_eps)
        if not self.has_rope(index) and self.attn_temperature_tuning:
            return apply(ops.PositionScale(heads * size, self.attn_scale, self.floor_scale, 1), qkv)
        return qkv

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        scope, count, inner = scope / "feed_forward", self.num_experts, self.intermediate_size
        is_sparse = (index + 1) % self.interleave_moe_layer_step == 0
        if not (is_sparse if self.moe_layers is None else index in self.moe_layers):
            return self.gated_network(scope, rows, self.intermediate_size_mlp, residual)
        shared = self.gated_network(scope / "shared_expert", rows, inner, residual)
        scores = linear(rows, scope.matrix("router", count, rows.width), role="exact")
        # The score weighs the expert's input, and not its output.
        weighed = pointwise("sigmoid_gate", rows, Node(ops.BestScore(), 1, (scores,)))
        op = ops.Mixture(
            *layers.experts(scope / "experts", count, rows.width, inner), ops.Routing(1)
        )
        return layers.mixture(weighed, scores, op, shared)
