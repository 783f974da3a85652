"""Mistral 4: DeepSeek-V3 with softmax scores, and queries that grow with their position."""

from dataclasses import replace
from typing import Any

from paddock.models.families.deepseek.v3 import DeepseekV3, Rank
from paddock.models.files.schema import Count, Index, Positive
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope
from paddock.models.graph.ops import Rope


class Mistral4(DeepseekV3):
    gguf = None

    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1
    first_k_dense_replace: Index = 0
    scoring_func: Any = None
    q_lora_rank: Rank | None = 1024
    kv_lora_rank: Rank = 256
    qk_nope_head_dim: Rank = 64
    rope_parameters: dict[str, Any]

    def routing(self, scope: Scope) -> ops.Routing:
        return super().routing(scope)._replace(scoring="softmax", biases=None)

    def rope(self, index: int) -> Rope:
        """Its partial_rotary_factor is of a whole head."""
        return replace(super().rope(index), share=1)

    def scale_queries(self, queries: Node) -> Node:
        return self.grow_queries(queries, queries.width)
