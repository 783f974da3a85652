"""BLOOM: layer norms, biases everywhere, a plain GELU network, and ALiBi in place of a rope."""

from typing import Any

from pydantic import AliasChoices, Field

from paddock.models.families.base.decoder import Decoder, Heads, Layers, Width, parts_of_heads
from paddock.models.files.schema import Count, Positive, Unsupported
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, layer_norm, linear


def _or_older(older: str, usual: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(older, usual))


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for a power of two of heads. Further heads take the steps between."""
    regular = 1 << heads.bit_length() - 1
    steps = [*range(1, regular + 1), *(extra + 0.5 for extra in range(heads - regular))]
    return tuple(2 ** (-8 * step / regular) for step in steps)


class Bloom(Decoder):
    embedding_name, layers_name, norm_name = "word_embeddings", "h", "ln_f"

    hidden_size: Width = _or_older("n_embed", "hidden_size")
    num_attention_heads: Heads = _or_older("n_head", "num_attention_heads")
    num_hidden_layers: Layers = _or_older("n_layer", "num_hidden_layers")
    max_position_embeddings: Count = _or_older("seq_length", "max_position_embeddings", 2048)
    rms_norm_eps: Positive = _or_older("layer_norm_epsilon", "rms_norm_eps", 1e-5)
    intermediate_size: Any = None
    tie_word_embeddings: bool | None = True
    apply_residual_connection_post_layernorm: Unsupported = None

    def stack(self, model: Scope, hidden: Node) -> Node:
        return super().stack(model, self.norm(model / "word_embeddings_layernorm", hidden))

    def norm(self, scope: Scope, rows: Node) -> Node:
        return layer_norm(scope, rows, self.rms_norm_eps)

    def mix(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        scope, cache, heads = scope / "self_attention", self.cache(index), self.num_attention_heads
        size = cache.head_size
        stored = scope.matrix("query_key_value", 3 * heads * size, rows.width, biased=True)
        parts = (parts_of_heads(heads, 3 * size, n * size, (n + 1) * size) for n in range(3))
        qkv = linear(rows, *map(stored.take, parts))
        mixed = Node(ops.Attention(cache, size**-0.5, alibi_slopes(heads)), heads * size, (qkv,))
        out = scope.matrix("dense", rows.width, mixed.width, biased=True)
        return linear(mixed, out, residual=residual)

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        up = scope.matrix("mlp.dense_h_to_4h", 4 * rows.width, rows.width, biased=True)
        down = scope.matrix("mlp.dense_4h_to_h", rows.width, 4 * rows.width, biased=True)
        return linear(linear(rows, up, activation=ops.GELU), down, residual=residual)
