"""DeepSeek-V3.2: V3, where an indexer chooses the positions that each token sees."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from paddock.models.families.base.decoder import Width
from paddock.models.families.base.gguf_names import YARN_SETTINGS, GgufNames
from paddock.models.families.deepseek import v3
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, linear

GGUF_SETTINGS = v3.GGUF_SETTINGS | {
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}
GGUF_TENSORS = v3.GGUF_TENSORS | {
    "indexer.k_norm": ("self_attn.indexer.k_norm",),
    "indexer.proj": ("self_attn.indexer.weights_proj",),
    "indexer.attn_k": ("self_attn.indexer.wk",),
    "indexer.attn_q_b": ("self_attn.indexer.wq_b",),
}
IndexHeads = Annotated[int, Field(gt=0, le=64)]


class DeepseekV32(v3.DeepseekV3):
    gguf: ClassVar[GgufNames | None] = GgufNames(
        "deepseek32", GGUF_SETTINGS, GGUF_TENSORS, rope=YARN_SETTINGS
    )

    rope_interleave: Literal[True] = True
    indexer_rope_interleave: bool = False
    index_topk: Width = 2048
    index_head_dim: v3.Rank = 128
    index_n_heads: IndexHeads = 64

    def select(self, scope: Scope, index: int, rows: Node, source: Node) -> tuple[Node | None, int]:
        scope, heads, size = scope / "indexer", self.index_n_heads, self.index_head_dim
        queries = linear(source, scope.matrix("wq_b", heads * size, source.width))
        keys = layers.layer_norm(
            scope / "k_norm", linear(rows, scope.matrix("wk", size, rows.width)), 1e-6
        )
        keys, run = self.index_keys(scope, index, rows, keys)
        weights = linear(rows, scope.matrix("weights_proj", heads, rows.width), role="exact")
        op = ops.Select(ops.LatentLayer(f"{index} indexer", 0, size, rate=run))
        return Node(
            op, self.index_topk // run, (keys, self._turn_index(index, queries), weights)
        ), run

    def index_keys(self, scope: Scope, index: int, rows: Node, keys: Node) -> tuple[Node, int]:
        """And how many positions each stands for."""
        return self._turn_index(index, keys), 1

    def _turn_index(self, index: int, rows: Node) -> Node:
        if not self.qk_rope_head_dim:
            return rows
        size = self.index_head_dim
        rope = self.rope(index).with_width(self.qk_rope_head_dim, size)
        return layers.rotary(
            rows, ops.Rotary(rope, rows.width // size, size, 0, self.indexer_rope_interleave)
        )
