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
from paddock.models.graph.weights import Rearranged, Weight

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
        qkv, z = _rows_of_inputs(heads)
        whole = scope.matrix("in_proj_qkvz", len(qkv + z), self.hidden_size)
        inputs = [whole.take(qkv), whole.take(z)]
        if self.has_gates_apart:
            inputs = super().delta_weights(scope, heads)[:2]
        sharing = heads.value_heads // heads.key_heads
        whole = scope.matrix("in_proj_ba", 2 * heads.value_heads, self.hidden_size)
        return [*inputs, *map(whole.take, _by_kind(heads.key_heads, sharing, sharing))]

    def stored_as(self, name: str) -> list[Rearranged]:
        if not (self.has_gates_apart and "in_proj_qkvz" in name):
            return super().stored_as(name)
        qkv, z = _rows_of_inputs(self.delta_heads())
        return [
            Rearranged(name.replace("qkvz", kind), rows, (), len(qkv + z))
            for kind, rows in (("qkv", qkv), ("z", z))
        ]


def _by_kind(heads: int, *sizes: int) -> list[tuple[int, ...]]:
    """Each key head has so many rows of each kind."""
    edges = pairwise(accumulate(sizes, initial=0))
    return [parts_of_heads(heads, sum(sizes), *edge) for edge in edges]


def _rows_of_inputs(heads: ops.DeltaHeads) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of queries, keys and values, and those of the output's gates."""
    values = heads.value_heads // heads.key_heads * heads.value_size
    q, k, v, z = _by_kind(heads.key_heads, heads.key_size, heads.key_size, values, values)
    return q + k + v, z
