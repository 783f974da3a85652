"""ModernBERT: a rope, gated networks, and attention that is local in most layers."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from paddock.models.families.base.decoder import FULL, SLIDING
from paddock.models.families.base.rope_settings import Theta
from paddock.models.families.encoders.encoder import EXACT_GELU, TextEncoder
from paddock.models.files.schema import Count, Positive
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, apply, linear
from paddock.models.graph.ops import Rope
from paddock.models.graph.weights import Vector


class ModernBert(TextEncoder):
    embedding_name, norm_name = "embeddings.tok_embeddings", "final_norm"

    max_position_embeddings: Count = 8192
    rms_norm_eps: Positive = Field(1e-5, validation_alias="norm_eps")
    norm_bias: bool = False
    mlp_bias: bool = False
    local_attention: Count = 128
    global_attn_every_n_layers: Count = 3
    global_rope_theta: Theta = 1.6e5
    local_rope_theta: Theta = 1e4
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: Literal["gelu"] = "gelu"

    def norm(self, scope: Scope, rows: Node) -> Node:
        gains = scope.vector("weight", size := rows.width)
        shifts = scope.vector("bias", size) if self.norm_bias else Vector(None, size)
        return apply(ops.Norm((gains,), self.rms_norm_eps, size, shifts), rows)

    def stack(self, model: Scope, hidden: Node) -> Node:
        return super().stack(model, self.norm(model / "embeddings.norm", hidden))

    def layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        size, inner, cache = self.hidden_size, self.intermediate_size, self.cache(index)
        rows = self.norm(scope / "attn_norm", hidden) if index else hidden
        qkv = linear(rows, scope.matrix("attn.Wqkv", 3 * size, size, self.attention_bias))
        reach = self.local_attention // 2 + 1 if self._is_local(index) else 0
        op = replace(self.attention(scope, cache), reach=reach)
        mixed = Node(op, size, (self.turn(index, qkv, 2 * cache.heads, cache.head_size),))
        out = scope.matrix("attn.Wo", size, size, self.attention_bias)
        hidden = linear(mixed, out, residual=hidden)
        gate, up = layers.halves(scope.matrix("mlp.Wi", 2 * inner, size, self.mlp_bias))
        rows = self.norm(scope / "mlp_norm", hidden)
        rows = layers.gated_linear(rows, gate, up, self.gate_activation())
        return linear(rows, scope.matrix("mlp.Wo", size, inner, self.mlp_bias), residual=hidden)

    def rope(self, index: int) -> Rope:
        is_local = self._is_local(index)
        stored = self.rope_parameters.get(SLIDING if is_local else FULL) or self.rope_scaling
        return self.read_rope(stored, self.local_rope_theta if is_local else self.global_rope_theta)

    def classify(self, root: Scope, features: Node) -> Node:
        size = self.hidden_size
        if self.classifier_pooling == "mean":  # which is attention without queries and keys
            blanks = ops.Columns(((None, 0, 2 * size), (0, 0, size)))
            qkv = Node(blanks, 3 * size, (features,))
            features = Node(self.attention(root, self.cache(0)), size, (qkv,))
        dense = root.matrix("lm_head.dense", size, size, self.classifier_bias)
        rows = self.norm(
            root / "lm_head.norm", linear(features, dense, role="exact", activation=EXACT_GELU)
        )
        return linear(rows, root.matrix("classifier", self.labels, size, biased=True), role="exact")

    def _is_local(self, index: int) -> bool:
        return self.is_of_type(index, SLIDING, index % self.global_attn_every_n_layers > 0)
