"""DeepSeek-V3's mixture: sigmoid scores with biases and groups, beside shared experts."""

from typing import Any, Literal

from paddock.models.families.base.decoder import (
    Decoder,
    Experts,
)
from paddock.models.families.base.gguf_names import (
    EXPERT_NAMES,
    GgufConfig,
    GgufShapes,
    shared_expert_names,
)
from paddock.models.files.schema import Count, Index, Positive
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, linear

GGUF_SETTINGS = {
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "expert_weights_norm",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_gating_func": "expert_gating_func",
}
GGUF_TENSORS = (
    EXPERT_NAMES
    | shared_expert_names("mlp.shared_experts")
    | {"exp_probs_b.bias": ("mlp.gate.e_score_correction_bias",)}
)
ALL_SPARSE: dict[str, Any] = {"mlp_layer_types": None, "first_k_dense_replace": 0}
_GGUF_SCORINGS = {1: "softmax", 2: "sigmoid"}


class SigmoidExperts(Decoder):
    num_experts: Experts
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count
    n_shared_experts: Index | None = 1
    routed_scaling_factor: Positive = 1
    norm_topk_prob: bool = True
    n_group: Count = 1
    topk_group: Count = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    first_k_dense_replace: Index = 1
    mlp_layer_types: list[str] | None = None

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        """The first files do not say how they score, but only sigmoid scores have biases."""
        has_biases = any(".exp_probs_b." in name for name in tensors)
        scoring = config.get("expert_gating_func") or 1 + has_biases
        absent = {
            "first_k_dense_replace": 0,
            "routed_scaling_factor": 1,
            "n_group": 1,
            "topk_group": 1,
        }
        return {key: config.get(key) or value for key, value in absent.items()} | {
            "scoring_func": _GGUF_SCORINGS.get(scoring, scoring),
            "norm_topk_prob": config.get("expert_weights_norm", False),
        }

    def is_sparse(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return index >= self.first_k_dense_replace
        return self.listed("mlp_layer_types", index, ("dense", "sparse")) == "sparse"

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        if not self.is_sparse(index):
            return super().feed_forward(scope, index, rows, residual)
        scope, count, inner = scope / "mlp", self.num_experts, self.moe_intermediate_size
        if self.n_shared_experts:
            size = inner * self.n_shared_experts
            residual = self.gated_network(scope / "shared_experts", rows, size, residual)
        matrices = layers.experts(scope / "experts", count, rows.width, inner)
        op = ops.Mixture(*matrices, self.routing(scope), self.gate_activation())
        return layers.mixture(rows, self.scores(scope, rows), op, residual)

    def scores(self, scope: Scope, rows: Node) -> Node:
        return linear(rows, scope.matrix("gate", self.num_experts, rows.width), role="exact")

    def routing(self, scope: Scope) -> ops.Routing:
        return ops.Routing(
            self.num_experts_per_tok,
            self.norm_topk_prob,
            "sigmoid",
            layers.ones(self.num_experts, value=self.routed_scaling_factor),
            scope.vector("gate.e_score_correction_bias", self.num_experts),
            self.n_group,
            self.topk_group,
        )
