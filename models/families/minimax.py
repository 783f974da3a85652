"""MiniMax M2: Mixtral with sigmoid scores, and one norm over all of a layer's queries or keys."""

from dataclasses import replace
from typing import Literal

from paddock.models.families.base.decoder import (
    Experts,
)
from paddock.models.families.base.gguf_names import GgufNames
from paddock.models.families.base.rope_settings import Theta
from paddock.models.families.mistral.mixtral import TENSORS, Mixtral
from paddock.models.files.schema import Count, Positive, Unsupported
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, columns, rms_norm, side_by_side
from paddock.models.graph.ops import Rope

_BIASES = "e_score_correction_bias"


class MiniMaxM2(Mixtral):
    gguf = GgufNames(
        "minimax-m2",
        {"expert_gating_func": "expert_gating_func"},
        TENSORS | {"exp_probs_b.bias": (f"block_sparse_moe.{_BIASES}",)},
    )
    turns_part_of_heads = True

    head_dim: Count | None = 128
    max_position_embeddings: Count = 196608
    rms_norm_eps: Positive = 1e-6
    rope_theta: Theta = 5e6
    rotary_dim: Count = 0
    num_experts: Experts = 256
    num_experts_per_tok: Count = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Unsupported = None

    def slides(self, index: int) -> bool:
        return False

    def routing(self, scope: Scope) -> ops.Routing:
        biases = scope.vector(_BIASES, self.num_experts)
        return ops.Routing(self.num_experts_per_tok, scoring="sigmoid", biases=biases)

    def norm_heads(self, scope: Scope, index: int, qkv: Node, kv_heads: int) -> Node:
        size = self.head_shape(index)[1]
        queries = columns(qkv, 0, self.num_attention_heads * size)
        gains = scope.vector("k_norm.weight", kv_heads * size)
        rest = rms_norm(columns(qkv, queries.width, qkv.width), gains, epsilon=self.rms_norm_eps)
        return side_by_side(self.norm(scope / "q_norm", queries), rest)

    def rope(self, index: int) -> Rope:
        rope = super().rope(index)
        is_given = self.partial_rotary_factor or self.rope_settings().partial_rotary_factor
        if is_given or not self.rotary_dim:
            return rope
        return replace(rope, share=self.rotary_dim / self.head_shape(index)[1])
