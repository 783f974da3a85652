"""Qwen3-Next: Qwen3.5's layers, whose recurrent matrices are stored key head by key head."""

from itertools import accumulate, pairwise

from paddock.models.families.base.decoder import Heads, parts_of_heads
from paddock.models.families.base.gguf_names import GgufConfig, GgufNames, GgufShapes
from paddock.models.families.qwen.qwen3_5 import (
    MIXTURE_TENSORS,
    SETTINGS,
    TENSORS,
    Qwen3_5,
    SharedExpert,
)
from paddock.models.files.schema import Count, Index
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope
from paddock.models.graph.weights import Weight

_TENSORS = (
    TENSORS
    | MIXTURE_TENSORS
    | {"ssm_ba": ("linear_attn.in_proj_ba",), "ssm_in": ("linear_attn.in_proj_qkvz",)}
)


class Qwen3Next(Qwen3_5, SharedExpert):
    gguf = GgufNames("qwen3next", SETTINGS, _TENSORS)
    projector = None
    outer_keys = outer_tensors = ()

    num_key_value_heads: Heads | None = 2
    norm_topk_prob: bool = True
    mlp_only_layers: frozenset[Index] = frozenset()
    decoder_sparse_step: Count = 1
    has_gates_apart: bool = False  # in newer GGUF files

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        return {"has_gates_apart": not any(".ssm_in." in name for name in tensors)}

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().feed_forward(scope, index, rows, residual)
        return self.mix_experts(scope / "mlp", rows, residual, self.norm_topk_prob)

    def takes_keys_in_turn(self) -> bool:
        return False

    def delta_weights(self, scope: Scope, heads: ops.DeltaHeads) -> list[Weight]:
        count, sharing = heads.key_heads, heads.value_heads // heads.key_heads
        keys, values = heads.key_size, sharing * heads.value_size

        def by_kind(name: str, *sizes: int) -> tuple[Weight, list[tuple[int, ...]]]:
            whole = scope.matrix(name, count * sum(sizes), self.hidden_size)
            edges = pairwise(accumulate(sizes, initial=0))
            return whole, [parts_of_heads(count, sum(sizes), *edge) for edge in edges]

        whole, (q, k, v, z) = by_kind("in_proj_qkvz", keys, keys, values, values)
        inputs = [whole.take(q + k + v), whole.take(z)]
        if self.has_gates_apart:
            inputs = super().delta_weights(scope, heads)[:2]
        whole, (writes, decays) = by_kind("in_proj_ba", sharing, sharing)
        return [*inputs, whole.take(writes), whole.take(decays)]
