"""GLM-4.5 to 4.7 have DeepSeek-V3's mixture. GLM-4.7-Flash has its latent attention too."""

from paddock.models.families.base import sigmoid_experts
from paddock.models.families.base.decoder import (
    Heads,
)
from paddock.models.families.base.draft_head import Drafting
from paddock.models.families.base.gguf_names import GgufConfig, GgufNames, GgufShapes
from paddock.models.families.base.rope_settings import Share
from paddock.models.families.base.sigmoid_experts import SigmoidExperts
from paddock.models.families.deepseek.v3 import DeepseekV3, Rank
from paddock.models.files.schema import Count, Index, Positive
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope
from paddock.models.graph.weights import Weight


class Glm4Moe(SigmoidExperts, Drafting):
    gguf = GgufNames("glm4moe", sigmoid_experts.GGUF_SETTINGS, sigmoid_experts.GGUF_TENSORS)
    norms_heads = turns_part_of_heads = True
    draft_settings = sigmoid_experts.ALL_SPARSE

    num_key_value_heads: Heads | None = 8
    num_nextn_predict_layers: Index = 1
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Share | None = 0.5
    use_qk_norm: bool = False

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        return super().from_gguf(config, tensors) | {
            "attention_bias": "blk.0.attn_q.bias" in tensors,
            "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        }

    def projection(self, scope: Scope, letter: str, outputs: int, inputs: int) -> Weight:
        return scope.matrix(
            f"{letter}_proj", outputs, inputs, self.attention_bias and letter != "o"
        )

    def norm_heads(self, scope: Scope, index: int, qkv: Node, kv_heads: int) -> Node:
        return super().norm_heads(scope, index, qkv, kv_heads) if self.use_qk_norm else qkv


class Glm4MoeLite(DeepseekV3):
    gguf = None  # it is filed as DeepSeek

    rms_norm_eps: Positive = 1e-5
    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.8
    q_lora_rank: Rank | None = 768
    qk_nope_head_dim: Rank = 192
    v_head_dim: Rank = 256

    def is_sparse(self, index: int) -> bool:
        return index > 0 if self.mlp_layer_types is None else super().is_sparse(index)
