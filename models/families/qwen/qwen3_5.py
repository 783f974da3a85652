"""Qwen3.5: mostly Gated DeltaNet layers, which keep a state and no keys or values."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from paddock.models.families.base.decoder import Heads, parts_of_heads
from paddock.models.families.base.draft_head import Drafting, DraftNames
from paddock.models.families.base.gguf_names import EXPERT_NAMES, GgufNames, shared_expert_names
from paddock.models.families.base.mamba import decay_rates
from paddock.models.families.base.rope_settings import Share
from paddock.models.families.qwen.qwen import RoutedExperts
from paddock.models.families.qwen.vision import QwenVision
from paddock.models.files.schema import Count
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, apply, linear, pointwise, rms_norm
from paddock.models.graph.weights import Rearranged, Vector, Weight

SETTINGS = {
    "full_attention_interval": "full_attention_interval",
    "attention.recurrent_layers": "recurrent_layers",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "linear_value_width",
}
_QKV, _Z, _B, _A = (f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a"))
TENSORS = {
    "attn_qkv": (_QKV, *(f"self_attn.{letter}_proj" for letter in "qkv")),
    "attn_gate": (_Z,),
    "attn_qkv_gate": (_QKV, _Z),
    "ssm_beta": (_B,),
    "ssm_alpha": (_A,),
    "ssm_beta_alpha": (_B, _A),
    "ssm_conv1d": ("linear_attn.conv1d",),
    "ssm_norm": ("linear_attn.norm",),
    "ssm_out": ("linear_attn.out_proj",),
    "ssm_a": ("linear_attn.A",),
    "ssm_dt.bias": ("linear_attn.dt_bias",),
}
MIXTURE_TENSORS = (
    EXPERT_NAMES
    | shared_expert_names("mlp.shared_expert")
    | {"ffn_gate_inp_shexp": ("mlp.shared_expert_gate",)}
)


class Qwen3_5(QwenVision, Drafting):
    usual_sections = 11, 11, 10
    gguf: ClassVar[GgufNames | None] = GgufNames("qwen35", SETTINGS, TENSORS)
    norms_heads = turns_part_of_heads = True
    draft_names = DraftNames(
        "mtp.layers.0",
        "mtp.pre_fc_norm_embedding",
        "mtp.pre_fc_norm_hidden",
        ("mtp.fc",),
        "mtp.norm",
    )
    draft_settings: ClassVar = {
        "layer_types": None,
        "recurrent_layers": (),
        "full_attention_interval": 1,
    }

    num_key_value_heads: Heads | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    partial_rotary_factor: Share | None = 0.25
    attn_output_gate: Literal[True] = True
    full_attention_interval: Count = 4
    linear_num_key_heads: Heads
    linear_key_head_dim: Count
    linear_num_value_heads: Heads
    linear_value_head_dim: Count = 0
    linear_conv_kernel_dim: Annotated[int, Field(ge=2, le=64)]
    # What GGUF has in place of linear_value_head_dim and layer_types.
    linear_value_width: Count = 0
    recurrent_layers: tuple[bool, ...] = ()

    def gains(self, scope: Scope, size: int) -> Vector:
        """transformers stores them less one."""
        return replace(scope.vector("weight", size), offset=0 if self.is_gguf else 1)

    def is_recurrent(self, index: int) -> bool:
        usually = (index + 1) % self.full_attention_interval > 0
        if index < len(self.recurrent_layers):
            usually = self.recurrent_layers[index]
        return self.is_of_type(index, "linear_attention", usually)

    def mix(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        if not self.is_recurrent(index):
            return super().mix(scope, index, rows, residual)
        mixed = self._delta_net(scope := scope / "linear_attn", rows)
        return linear(mixed, scope.matrix("out_proj", rows.width, mixed.width), residual=residual)

    def attend(self, scope: Scope, index: int, rows: Node) -> Node:
        return self.gate_heads(scope, rows, super().attend(scope, index, rows))

    def gate_heads(self, scope: Scope, rows: Node, mixed: Node) -> Node:
        queries = self.projection(scope, "q", mixed.width, rows.width)
        return pointwise("sigmoid_gate", mixed, linear(rows, self._half(queries, 1)))

    def arrange_heads(self, parts: list[Weight], cache: ops.KvLayer) -> list[Weight]:
        return [self._half(parts[0], 0), *parts[1:]]

    def _half(self, queries: Weight, half: int) -> Weight:
        """The matrix is twice as tall as usual: each head has its query, and then its gate."""
        heads, (outputs, inputs) = self.num_attention_heads, queries.shape
        bias = queries.bias and replace(queries.bias, shape=(2 * outputs,))
        size = outputs // heads
        rows = parts_of_heads(heads, 2 * size, half * size, (half + 1) * size)
        return Weight(queries.name, (2 * outputs, inputs), bias, rows)

    def delta_heads(self) -> ops.DeltaHeads:
        key_heads, key_size = self.linear_num_key_heads, self.linear_key_head_dim
        heads = self.linear_num_value_heads
        if not (size := self.linear_value_head_dim or self.linear_value_width // heads):
            raise ValueError("linear_value_head_dim is missing")
        if heads % key_heads:
            raise ValueError(f"{heads} linear value heads cannot share {key_heads} key heads")
        return ops.DeltaHeads(key_heads, key_size, heads, size, self.takes_keys_in_turn())

    def stored_as(self, name: str) -> list[Rearranged]:
        if not (self.takes_keys_in_turn() and ".linear_attn." in name):
            return super().stored_as(name)
        key_heads, key_size, heads, size, *_ = self.delta_heads()
        sharing, keys = heads // key_heads, 2 * key_heads * key_size
        order = [key * sharing + turn for turn in range(sharing) for key in range(key_heads)]
        values = [head * size + row for head in order for row in range(size)]
        rows = {
            "in_proj_qkv": [*range(keys), *(keys + row for row in values)],
            "in_proj_z": values,
            **dict.fromkeys(("in_proj_a", "in_proj_b"), order),
        }
        kind = name.split(".")[-2]
        return [Rearranged(name, rows.get(kind, ()), values if kind == "out_proj" else ())]

    def _delta_net(self, scope: Scope, rows: Node) -> Node:
        shape = self.delta_heads()
        heads, size = shape.value_heads, shape.value_size
        inputs, gates, writes, decays = self.delta_weights(scope, shape)

        taps = scope.tensor("conv1d.weight", inputs.outputs, 1, self.linear_conv_kernel_dim)
        qkv = apply(ops.Convolution((taps,)), linear(rows, inputs))
        rule = ops.DeltaRule(
            shape, decay_rates(scope, heads, self.is_gguf), scope.vector("dt_bias", heads)
        )
        recalled = Node(rule, heads * size, (qkv, linear(rows, writes, decays, role="exact")))

        # Unlike the family's other norms, this one stores its gains as they are.
        gains = replace(scope.vector("norm.weight", size), repeats=heads)
        normed = rms_norm(recalled, gains, epsilon=self.rms_norm_eps)
        return pointwise(self.delta_gate(), normed, linear(rows, gates))

    def takes_keys_in_turn(self) -> bool:
        return self.is_gguf

    def delta_gate(self) -> ops.PointwiseKind:
        return "silu_gate"

    def delta_weights(self, scope: Scope, heads: ops.DeltaHeads) -> list[Weight]:
        """For queries, keys and values; the output's gates; and the gates for writing and decay."""
        count, width = heads.value_heads, heads.value_heads * heads.value_size
        sizes = {
            "qkv": 2 * heads.key_heads * heads.key_size + width,
            "z": width,
            "b": count,
            "a": count,
        }
        return [
            scope.matrix(f"in_proj_{name}", size, self.hidden_size) for name, size in sizes.items()
        ]


class SharedExpert(RoutedExperts):
    shared_expert_intermediate_size: Count

    def mix_experts(
        self, scope: Scope, rows: Node, residual: Node | None, renormalize: bool
    ) -> Node:
        size = self.shared_expert_intermediate_size
        shared = self.gated_network(scope / "shared_expert", rows, size, None)
        gate = linear(rows, scope.matrix("shared_expert_gate", 1, rows.width), role="exact")
        routed = self.route(scope, rows, residual, renormalize)
        return pointwise("add", routed, pointwise("sigmoid_gate", shared, gate))


class Qwen3_5Moe(Qwen3_5, SharedExpert):
    gguf = GgufNames("qwen35moe", SETTINGS, TENSORS | MIXTURE_TENSORS)

    num_key_value_heads: Heads | None = 2
    intermediate_size: Any = None

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        return self.mix_experts(scope / "mlp", rows, residual, renormalize=True)
