"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and a mixture with sigmoid scores.

The cache has the latent alone. Each head's queries are turned into its space, and what they mix is
turned back, so prefill and decode are the same arithmetic.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from paddock.models.families.base import sigmoid_experts
from paddock.models.families.base.decoder import parts_of_heads
from paddock.models.families.base.draft_head import Drafting
from paddock.models.families.base.gguf_names import (
    YARN_SETTINGS,
    GgufConfig,
    GgufNames,
    GgufShapes,
)
from paddock.models.families.base.rope_settings import yarn_gain
from paddock.models.families.base.sigmoid_experts import SigmoidExperts
from paddock.models.files.schema import Count, Index, Positive
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, columns, linear, rms_norm
from paddock.models.graph.weights import Weight

GGUF_SETTINGS = sigmoid_experts.GGUF_SETTINGS | {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "key_length_mla",
    "attention.value_length_mla": "value_length_mla",
    "attention.value_length": "v_head_dim",
    "rope.dimension_count": "qk_rope_head_dim",
}
GGUF_TENSORS = sigmoid_experts.GGUF_TENSORS | {
    "attn_q_a": ("self_attn.q_a_proj",),
    "attn_q_a_norm": ("self_attn.q_a_layernorm",),
    "attn_q_b": ("self_attn.q_b_proj",),
    "attn_kv_a_mqa": ("self_attn.kv_a_proj_with_mqa",),
    "attn_kv_a_norm": ("self_attn.kv_a_layernorm",),
    "attn_kv_b": ("self_attn.kv_b_proj",),
    "attn_k_b": ("self_attn.{}.k_b_proj",),
    "attn_v_b": ("self_attn.{}.v_b_proj",),
}
Rank = Annotated[int, Field(gt=0, le=4096)]


class DeepseekV3(SigmoidExperts, Drafting):
    gguf: ClassVar[GgufNames | None] = GgufNames(
        "deepseek2", GGUF_SETTINGS, GGUF_TENSORS, rope=YARN_SETTINGS
    )
    draft_settings: ClassVar = sigmoid_experts.ALL_SPARSE

    n_group: Count = 8
    topk_group: Count = 4
    routed_scaling_factor: Positive = 2.5
    first_k_dense_replace: Index = 3
    moe_layer_freq: Literal[1] = 1
    num_nextn_predict_layers: Index = 1
    head_dim: Any = None
    q_lora_rank: Rank | None = 1536
    kv_lora_rank: Rank = 512
    qk_nope_head_dim: Rank = 128
    qk_rope_head_dim: Annotated[int, Field(ge=0, le=512)] = 64
    v_head_dim: Rank = 128
    rope_interleave: bool = True
    has_head_matrices: bool = False  # newer GGUF files cut kv_b_proj up

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        rope = config["rope_parameters"] | {"partial_rotary_factor": 1}
        if strength := rope.get("mscale_all_dim"):  # stored as a tenth
            rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * strength)
        key_size = config.get("key_length_mla", config["head_dim"])
        return super().from_gguf(config, tensors) | {
            "rope_parameters": rope,
            "q_lora_rank": config.get("q_lora_rank"),
            "qk_nope_head_dim": key_size - config["qk_rope_head_dim"],
            "v_head_dim": config.get("value_length_mla") or config["v_head_dim"],
            "has_head_matrices": "key_length_mla" in config,
        }

    def mix(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        return self.mix_latent(scope / "self_attn", index, rows, residual)

    def mix_latent(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        heads, rank, turning = self.num_attention_heads, self.kv_lora_rank, self.qk_rope_head_dim
        plain, biased = self.qk_nope_head_dim, self.attention_bias
        narrowing = scope.matrix("kv_a_proj_with_mqa", rank + turning, rows.width, biased)
        if self.q_lora_rank:
            both = linear(
                rows, narrowing, scope.matrix("q_a_proj", self.q_lora_rank, rows.width, biased)
            )
            entries, name = columns(both, 0, rank + turning), "q_b_proj"
            source = columns(both, rank + turning, both.width)
            source = self.norm_latent(scope / "q_a_layernorm", source, source.width)
        else:
            entries, source, name = linear(rows, narrowing), rows, "q_proj"
        entries = self.norm_latent(scope / "kv_a_layernorm", entries, rank)

        widening = scope.matrix(name, heads * (size := plain + turning), source.width)
        to_latent, from_latent = self._head_weights(scope)
        queries = linear(source, widening.take(parts_of_heads(heads, size, 0, plain)))
        queries, turned = layers.grouped_linear(self.scale_queries(queries), to_latent), None
        if turning:
            turned = linear(source, widening.take(parts_of_heads(heads, size, plain, size)))
            turned = self.scale_queries(self.turn(index, turned, heads, turning))
            op = ops.Rotary(self.rope(index), 1, entries.width, rank, self.rope_interleave)
            entries = layers.rotary(entries, op)

        selected, run = self.select(scope, index, rows, source)
        cache = ops.LatentLayer(str(index), rank, turning)
        attention = ops.LatentAttention(cache, self._scale(index), selects=bool(selected), run=run)
        mixed = Node(attention, heads * rank, layers.given(entries, queries, turned, selected))
        mixed = layers.grouped_linear(mixed, from_latent)
        return linear(
            mixed, scope.matrix("o_proj", rows.width, mixed.width, biased), residual=residual
        )

    def norm_latent(self, scope: Scope, rows: Node, size: int) -> Node:
        """transformers gives these norms their default epsilon, and llama.cpp the model's."""
        epsilon = self.rms_norm_eps if self.is_gguf else 1e-6
        return rms_norm(rows, scope.vector("weight", size), epsilon=epsilon)

    def scale_queries(self, queries: Node) -> Node:
        return queries

    def turn(self, index: int, rows: Node, heads: int, size: int) -> Node:
        return layers.rotary(
            rows, ops.Rotary(self.rope(index), heads, size, 0, self.rope_interleave)
        )

    def select(self, scope: Scope, index: int, rows: Node, source: Node) -> tuple[Node | None, int]:
        """The runs that sparse attention sees, and their length."""
        return None, 1

    def _scale(self, index: int) -> float:
        gain = yarn_gain(self.rope(index).factor, self.rope_settings().mscale_all_dim)
        return float(gain**2 * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5)

    def _head_weights(self, scope: Scope) -> tuple[Weight, Weight]:
        """For each head: from its queries to the latent, and from the latent to its values."""
        heads, rank = self.num_attention_heads, self.kv_lora_rank
        keys, values = self.qk_nope_head_dim, self.v_head_dim
        if self.has_head_matrices:
            return scope.each("k_b_proj", heads, rank, keys), scope.each(
                "v_b_proj", heads, values, rank
            )
        both = scope.matrix("kv_b_proj", heads * (size := keys + values), rank)
        return (
            both.take(parts_of_heads(heads, size, 0, keys)).cut(heads, is_transposed=True),
            both.take(parts_of_heads(heads, size, keys, size)).cut(heads),
        )
