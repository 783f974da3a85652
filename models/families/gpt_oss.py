"""gpt-oss: attention with sinks, a window in every other layer, and experts with clamped gates."""

from dataclasses import replace

from paddock.models.families.base.decoder import SLIDING, Decoder, Experts, Heads
from paddock.models.families.base.gguf_names import GgufConfig, GgufNames, GgufShapes, expert_names
from paddock.models.families.base.rope_settings import Theta
from paddock.models.files.schema import Count, Positive
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, linear, mixture
from paddock.models.graph.ops import Rope
from paddock.models.graph.weights import Matrix, Weight

_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


_TENSORS = expert_names(
    "mlp.router", *(f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
) | {"attn_sinks.weight": ("self_attn.sinks",)}


class GptOss(Decoder):
    gguf = GgufNames("gpt-oss", {"attention.sliding_window": "sliding_window"}, _TENSORS)

    num_key_value_heads: Heads | None = 8
    head_dim: Count | None = 64
    attention_bias: bool = True
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 150000
    num_experts: Experts
    num_experts_per_tok: Count
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        return {"rope_parameters": config["rope_parameters"] | {"truncate": False}}

    def slides(self, index: int) -> bool:
        return self.is_of_type(index, SLIDING, index % 2 == 0)

    def rope(self, index: int) -> Rope:
        if self.rope_scaling or self.rope_parameters:
            return super().rope(index)
        return self.read_rope(_ROPE, self.rope_theta)

    def attention(self, scope: Scope, cache: ops.KvLayer) -> ops.Attention:
        sinks = scope.vector("sinks", self.num_attention_heads)
        return replace(super().attention(scope, cache), sinks=sinks)

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        gate, up, down = self._experts(scope / "mlp.experts")
        op = ops.Mixture(
            Matrix((gate, up), is_gated=True),
            Matrix((down,)),
            ops.Routing(self.num_experts_per_tok),
            ops.Activation("clamped", self.swiglu_alpha, self.swiglu_limit),
        )
        router = scope.matrix("mlp.router", self.num_experts, rows.width, biased=True)
        return mixture(rows, linear(rows, router, role="exact"), op, residual)

    def _experts(self, scope: Scope) -> tuple[Weight, Weight, Weight]:
        count, hidden, inner = self.num_experts, self.hidden_size, self.intermediate_size
        if self.is_gguf:
            gate, up = (
                scope.each(f"{one}_proj", count, inner, hidden, True) for one in ("gate", "up")
            )
            return gate, up, scope.each("down_proj", count, hidden, inner, True)
        both = self._stack(scope, "gate_up_proj", 2 * inner, hidden)
        gate, up = (both.take(range(first, 2 * inner, 2)) for first in (0, 1))
        return gate, up, self._stack(scope, "down_proj", hidden, inner)

    def _stack(self, scope: Scope, name: str, outputs: int, inputs: int) -> Weight:
        """In MXFP4 the experts' matrices lie like any other. In floats they are transposed."""
        count, is_transposed = self.num_experts, not scope.is_quantized(name)
        stack = scope.stack(name, count, *(outputs, inputs)[:: -1 if is_transposed else 1])
        bias = scope.stack(f"{name}_bias", count, outputs)
        return replace(stack, bias=bias, is_transposed=is_transposed)
