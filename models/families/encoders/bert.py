"""BERT, RoBERTa, XLM-R and MPNet: learned positions, and a layer norm after each block."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field

from paddock.models.families.encoders.encoder import TextEncoder
from paddock.models.files.schema import Count, Index, Positive
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, layer_norm, linear, pointwise


class Bert(TextEncoder):
    embedding_name, layers_name = "embeddings.word_embeddings", "encoder.layer"
    renamed: ClassVar = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
    # Within a layer's attention: of queries, keys and values; of their output; and of its norm.
    attention_names: ClassVar[tuple[str, ...]] = (
        *("self.query", "self.key", "self.value"),
        *("output.dense", "output.LayerNorm"),
    )
    classifier_names: ClassVar[tuple[str, str]] = "model.pooler.dense", "classifier"

    max_position_embeddings: Count = 512
    rms_norm_eps: Positive = Field(1e-12, validation_alias="layer_norm_eps")
    type_vocab_size: Index = 2
    position_embedding_type: Literal["absolute"] = "absolute"

    def norm(self, scope: Scope, rows: Node) -> Node:
        return layer_norm(scope, rows, self.rms_norm_eps)

    def stack(self, model: Scope, hidden: Node) -> Node:
        scope, size = model / "embeddings", self.hidden_size
        if self.type_vocab_size:
            types = scope.matrix("token_type_embeddings", self.type_vocab_size, size)
            hidden = pointwise("add", hidden, Node(ops.EmbedPlaces(types, by_text=True), size))
        places = scope.matrix("position_embeddings", self.max_position_embeddings, size)
        first = self.max_position_embeddings - self.positions
        hidden = pointwise("add", hidden, Node(ops.EmbedPlaces(places, first), size))
        return super().stack(model, self.norm(scope / "LayerNorm", hidden))

    def layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        own, size, inner = scope / "attention", self.hidden_size, self.intermediate_size
        *qkv, out = (own.matrix(name, size, size, biased=True) for name in self.attention_names[:4])
        mixed = Node(self.attention(own, self.cache(index)), size, (linear(hidden, *qkv),))
        hidden = self.norm(own / self.attention_names[4], linear(mixed, out, residual=hidden))
        up = scope.matrix("intermediate.dense", inner, size, biased=True)
        down = scope.matrix("output.dense", size, inner, biased=True)
        hidden = linear(
            linear(hidden, up, activation=self.gate_activation()), down, residual=hidden
        )
        return self.norm(scope / "output.LayerNorm", hidden)

    def last_norm(self, model: Scope, hidden: Node) -> Node:
        return hidden

    def classify(self, root: Scope, features: Node) -> Node:
        (first, second), size = self.classifier_names, self.hidden_size
        pooled = linear(features, root.matrix(first, size, size, biased=True), role="exact")
        scores = root.matrix(second, self.labels, size, biased=True)
        return linear(pointwise("soft_cap", pooled), scores, role="exact")


class Roberta(Bert):
    classifier_names = "classifier.dense", "classifier.out_proj"

    pad_token_id: Index = 1

    @property
    def positions(self) -> int:
        """They are counted from after the padding token's id."""
        if (count := self.max_position_embeddings - self.pad_token_id - 1) < 1:
            raise ValueError("pad_token_id leaves no positions")
        return count


class XLMRoberta(Roberta):
    pass


class MPNet(Roberta):
    attention_names = "attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"

    type_vocab_size: Literal[0] = 0
    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32

    def attention(self, scope: Scope, cache: ops.KvLayer) -> ops.Attention:
        shared = Scope(scope.tensors, "model.encoder.")
        biases = shared.matrix("relative_attention_bias", 32, self.num_attention_heads)
        return replace(super().attention(scope, cache), distance_biases=biases)
