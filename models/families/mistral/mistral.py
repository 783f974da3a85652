"""Mistral: Llama, with sliding windows in some versions, and growing queries in Ministral 3."""

from typing import Any

from paddock.models.families.base.decoder import (
    SLIDING,
    Decoder,
    Heads,
)
from paddock.models.families.base.gguf_names import YARN_SETTINGS, GgufConfig, GgufNames, GgufShapes
from paddock.models.files.schema import Count, Index, Positive
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope


class Mistral(Decoder):
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Index | None = 4096

    def slides(self, index: int) -> bool:
        return self.is_of_type(index, SLIDING, self.sliding_window is not None)


class Ministral(Mistral):
    pass


class Ministral3(Mistral):
    gguf = GgufNames(
        "mistral3",
        interleaves_heads=True,
        rope=YARN_SETTINGS | {"attention.temperature_scale": "llama_4_scaling_beta"},
    )

    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Index | None = None
    rope_parameters: dict[str, Any]

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        return {"rope_parameters": config["rope_parameters"] | {"mscale": 1}}

    def norm_heads(self, scope: Scope, index: int, qkv: Node, kv_heads: int) -> Node:
        return self.grow_queries(qkv, self.num_attention_heads * self.head_shape(index)[1])
