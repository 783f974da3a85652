"""MiMo is Qwen2. MiMo-V2-Flash has values shorter than its keys, and sinks in its windows."""

from typing import Literal

from pydantic import AliasChoices, Field

from paddock.models.families.base.decoder import FULL, SLIDING, Heads
from paddock.models.families.base.rope_settings import Share, Theta
from paddock.models.families.base.sigmoid_experts import SigmoidExperts
from paddock.models.families.qwen.qwen import Qwen2
from paddock.models.files.schema import Count, Index, Positive, Unsupported
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, linear, pointwise
from paddock.models.graph.ops import Rope
from paddock.models.graph.weights import Weight


class MiMo(Qwen2):
    gguf = None  # it is filed as Qwen2

    use_mrope: Unsupported = None


class MiMoV2Flash(SigmoidExperts):
    turns_part_of_heads = True

    num_key_value_heads: Heads | None = 4
    head_dim: Count | None = 192
    v_head_dim: Count = 128
    rms_norm_eps: Positive = Field(
        1e-5, validation_alias=AliasChoices("rms_norm_eps", "layernorm_epsilon")
    )
    n_shared_experts: Unsupported = None
    attention_value_scale: Positive | None = 0.707
    sliding_window: Index | None = 129
    sliding_window_size: Index | None = None  # this leaves out a token's own position
    rope_theta: Theta = 5e6
    swa_rope_theta: Theta = 1e4
    partial_rotary_factor: Share | None = 0.334
    hybrid_layer_pattern: list[int] | None = None
    add_swa_attention_sink_bias: Literal[True] = True
    add_full_attention_sink_bias: Unsupported = None

    def slides(self, index: int) -> bool:
        if self.layer_types is None and self.hybrid_layer_pattern is not None:
            return bool(self.listed("hybrid_layer_pattern", index, (0, 1)))
        return self.is_of_type(index, SLIDING, index > 0 and (index + 1) % 6 > 0)

    def head_shape(self, index: int) -> tuple[int, int]:
        heads, size = super().head_shape(index)
        return heads * (1 + self.slides(index)), size

    def rope(self, index: int) -> Rope:
        kind, theta = (
            (SLIDING, self.swa_rope_theta) if self.slides(index) else (FULL, self.rope_theta)
        )
        return self.read_rope(self.rope_parameters.get(kind) or {}, theta)

    def projection(self, scope: Scope, letter: str, outputs: int, inputs: int) -> Weight:
        return scope.matrix(
            f"{letter}_proj", outputs, inputs, self.attention_bias and letter != "o"
        )

    def attend(self, scope: Scope, index: int, rows: Node) -> Node:
        heads, usual, value_size = self.num_attention_heads, self.cache(index), self.v_head_dim
        size, window = usual.head_size, usual.window
        if window and self.sliding_window_size is not None:
            window = self.sliding_window_size + 1
        sizes = {"q": heads * size, "k": usual.heads * size, "v": usual.heads * value_size}
        qkv = linear(
            rows, *(self.projection(scope, one, n, rows.width) for one, n in sizes.items())
        )
        sinks = scope.vector("attention_sink_bias", heads) if window else None
        cache = ops.LatentLayer(usual.name, value_size, size, usual.heads, window=window)
        op = ops.LatentAttention(cache, size**-0.5, scores_values=False, sinks=sinks)
        mixed = layers.attend_by_entries(op, self.turn(index, qkv, heads + usual.heads, size))
        return pointwise("scale", mixed, constant=self.attention_value_scale or 1)
