"""Phi-3 and Phi-4: Llama with joined matrices, and LongRoPE in the versions with long contexts."""

from collections.abc import Sequence

from paddock.models.families.base.decoder import (
    Decoder,
)
from paddock.models.families.base.gguf_names import GgufConfig, GgufNames, GgufShapes
from paddock.models.files.schema import Count, Positive
from paddock.models.graph import layers, ops
from paddock.models.graph.layers import (
    Scope,
)
from paddock.models.graph.ops import Rope
from paddock.models.graph.weights import Weight


class Phi3(Decoder):
    gguf = GgufNames(
        "phi3",
        {"attention.sliding_window": "sliding_window"},
        {"attn_qkv": ("self_attn.qkv_proj",), "ffn_up": ("mlp.gate_up_proj",)},
    )
    turns_part_of_heads = True

    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Positive = 1e-5

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        return {"original_max_position_embeddings": None}

    def slides(self, index: int) -> bool:
        return 0 < (self.sliding_window or 0) < self.max_position_embeddings

    def arrange_heads(self, parts: list[Weight], cache: ops.KvLayer) -> list[Weight]:
        name = parts[0].name.replace("q_proj", "qkv_proj")
        return [Weight(name, (sum(part.outputs for part in parts), self.hidden_size))]

    def network_weights(self, scope: Scope, hidden: int, size: int) -> Sequence[Weight]:
        both = scope.matrix("gate_up_proj", 2 * size, hidden)
        return *layers.halves(both), scope.matrix("down_proj", hidden, size)

    def rope(self, index: int) -> Rope:
        """The first configs have other names for LongRoPE."""
        stored = self.rope_scaling or self.rope_parameters
        if stored.get("rope_type", stored.get("type")) in ("su", "yarn"):
            stored = stored | {"rope_type": "longrope"}
        return self.read_rope(stored, self.rope_theta)
