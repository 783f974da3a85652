"""GLM-5: DeepSeek-V3.2, where a layer may take over an earlier one's choice of positions."""

from typing import ClassVar, Literal

from paddock.models.families.base.gguf_names import YARN_SETTINGS, GgufConfig, GgufNames, GgufShapes
from paddock.models.families.base.sigmoid_experts import ALL_SPARSE
from paddock.models.families.deepseek import v3, v32
from paddock.models.files.schema import Count, Index, Positive
from paddock.models.graph import ops
from paddock.models.graph.graph import Node, Stage
from paddock.models.graph.layers import Scope


class GlmMoeDsa(v32.DeepseekV32):
    gguf: ClassVar[GgufNames | None] = GgufNames(
        "glm-dsa",
        v32.GGUF_SETTINGS | {"attention.indexer.types": "full_indexers"},
        v32.GGUF_TENSORS,
        rope=YARN_SETTINGS,
    )
    draft_settings = ALL_SPARSE | {
        "indexer_types": None,
        "index_topk_pattern": None,
        "index_topk_freq": 1,
    }

    rms_norm_eps: Positive = 1e-5
    n_group: Count = 1
    topk_group: Count = 1
    q_lora_rank: v3.Rank | None = 2048
    qk_nope_head_dim: v3.Rank = 192
    v_head_dim: v3.Rank = 256
    index_n_heads: v32.IndexHeads = 32
    indexer_rope_interleave: Literal[True] = True
    indexer_types: list[str] | None = None
    # Older configs have one of these in its place.
    index_topk_pattern: list[str] | str | None = None
    index_topk_freq: Index = 1
    index_skip_topk_offset: Index = 2

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        """Without a list, llama.cpp tells GLM-5.2 by its context."""
        changes, count = super().from_gguf(config, tensors), config["num_hidden_layers"]
        if listed := config.get("full_indexers"):
            return changes | {
                "indexer_types": ["full" if one else "shared" for one in listed[:count]]
            }
        is_newer = config["max_position_embeddings"] >= 2**20
        return changes | {"index_topk_freq": 4 if is_newer else 1, "index_skip_topk_offset": 3}

    def select(self, scope: Scope, index: int, rows: Node, source: Node) -> tuple[Node | None, int]:
        if self._has_indexer(index):
            return super().select(scope, index, rows, source)
        earlier = (
            node
            for node in reversed(Stage((rows,)).nodes)
            if isinstance(node.op, ops.LatentAttention)
        )
        if (last := next(earlier, None)) is None:
            raise ValueError(f"layer {index} has no earlier indexer to share")
        assert isinstance(last.op, ops.LatentAttention)
        return last.op.name(last.inputs).selected, last.op.run

    def _has_indexer(self, index: int) -> bool:
        if self.indexer_types is not None:
            return self.listed("indexer_types", index, ("full", "shared")) == "full"
        if self.index_topk_pattern is not None:
            return self.listed("index_topk_pattern", index, ("F", "S", "full", "shared")) in (
                "F",
                "full",
            )
        return max(index - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0
