"""Qwen2 has biases on queries, keys and values. Qwen3 has norms there, and may have experts."""

from typing import ClassVar

from paddock.models.families.base.decoder import SLIDING, Decoder, Experts, Heads
from paddock.models.families.base.gguf_names import EXPERT_NAMES, GgufNames
from paddock.models.files.schema import Count, Index
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope
from paddock.models.graph.weights import Weight


class Qwen(Decoder):
    num_key_value_heads: Heads | None = 32
    max_position_embeddings: Count = 32768
    sliding_window: Index | None = 4096
    use_sliding_window: bool = False
    max_window_layers: Index = 28

    def slides(self, index: int) -> bool:
        has_window = self.use_sliding_window and self.sliding_window is not None
        return self.is_of_type(index, SLIDING, has_window and self.may_slide(index))

    def may_slide(self, index: int) -> bool:
        return index >= self.max_window_layers


class Qwen2(Qwen):
    gguf: ClassVar[GgufNames | None] = GgufNames("qwen2")

    def projection(self, scope: Scope, letter: str, outputs: int, inputs: int) -> Weight:
        return scope.matrix(f"{letter}_proj", outputs, inputs, biased=letter != "o")


class Qwen3(Qwen):
    gguf = GgufNames("qwen3")
    norms_heads = True

    head_dim: Count | None = 128


class RoutedExperts(Decoder):
    num_experts: Experts
    num_experts_per_tok: Count
    moe_intermediate_size: Count

    def route(self, scope: Scope, rows: Node, residual: Node | None, renormalize: bool) -> Node:
        count, hidden = self.num_experts, self.hidden_size
        matrices = layers.experts(scope / "experts", count, hidden, self.moe_intermediate_size)
        scores = layers.linear(rows, scope.matrix("gate", count, hidden), role="exact")
        op = ops.Mixture(*matrices, ops.Routing(self.num_experts_per_tok, renormalize))
        return layers.mixture(rows, scores, op, residual)


class Qwen3Moe(Qwen, RoutedExperts):
    gguf = GgufNames("qwen3moe", tensors=EXPERT_NAMES)
    norms_heads = True

    num_key_value_heads: Heads | None = 4
    norm_topk_prob: bool = False
    mlp_only_layers: frozenset[Index] = frozenset()
    decoder_sparse_step: Count = 1

    def may_slide(self, index: int) -> bool:
        return True

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().feed_forward(scope, index, rows, residual)
        return self.route(scope / "mlp", rows, residual, self.norm_topk_prob)
