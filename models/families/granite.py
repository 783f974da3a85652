"""Granite: Llama with four multipliers. Later ones add experts, a shared network and Mamba-2.

The residual is kept divided by its multiplier, which then only the norms' epsilon sees.
"""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field

from paddock.models.families.base import mamba
from paddock.models.families.base.decoder import FULL, Decoder
from paddock.models.families.base.gguf_names import (
    EXPERT_NAMES,
    GgufConfig,
    GgufNames,
    GgufShapes,
    shared_expert_names,
)
from paddock.models.families.base.mamba import MambaLayers
from paddock.models.files.schema import Count, Index, Positive
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, linear, pointwise, rms_norm
from paddock.models.graph.weights import Matrix, Rearranged, Weight

_SETTINGS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "rope.scaling.finetuned": "has_rope",
    **mamba.GGUF_SETTINGS,
}
_TENSORS = EXPERT_NAMES | shared_expert_names("shared_mlp") | mamba.gguf_tensors("mamba")
_MOE = "block_sparse_moe"


class Granite(Decoder):
    gguf: ClassVar[GgufNames | None] = GgufNames("granite", _SETTINGS, interleaves_heads=True)

    max_position_embeddings: Count = 2048
    mlp_bias: bool = False
    embedding_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    attention_multiplier: Positive = 1
    logits_scaling: Positive = 1
    has_rope: bool = True

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        """Granite 4 lists its heads by layer, with none in recurrent ones."""
        if not isinstance(heads := config["num_key_value_heads"], list):
            return {}
        kinds = [FULL if count else "mamba" for count in heads]
        return {"num_key_value_heads": max(heads), "layer_types": kinds}

    def stack(self, model: Scope, hidden: Node) -> Node:
        scale = self.embedding_multiplier / self.residual_multiplier
        return super().stack(model, pointwise("scale", hidden, constant=scale))

    def norm(self, scope: Scope, rows: Node) -> Node:
        epsilon = self.rms_norm_eps / self.residual_multiplier**2
        return rms_norm(rows, self.gains(scope, rows.width), epsilon=epsilon)

    def logits(self, features: Node, table: Weight) -> Node:
        return pointwise("scale", super().logits(features, table), constant=1 / self.logits_scaling)

    def attention(self, scope: Scope, cache: ops.KvLayer) -> ops.Attention:
        return ops.Attention(cache, self.attention_multiplier)

    def turn(self, index: int, rows: Node, heads: int, size: int) -> Node:
        return super().turn(index, rows, heads, size) if self.has_rope else rows


class GraniteMoe(Granite):
    gguf: ClassVar[GgufNames | None] = GgufNames(
        "granitemoe", _SETTINGS, _TENSORS, interleaves_heads=True
    )

    num_experts: Annotated[int, Field(ge=0, le=4096)] = Field(
        8, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: Index = 2
    shared_intermediate_size: Index = 0

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        count, hidden, inner = self.num_experts, rows.width, self.intermediate_size
        if self.is_gguf and not count:
            return super().feed_forward(scope, index, rows, residual)
        if size := self.shared_intermediate_size:
            residual = self.gated_network(scope / "shared_mlp", rows, size, residual)
        if not (count and self.num_experts_per_tok):
            if not size or residual is None:
                raise ValueError("there are neither experts nor a shared network")
            return residual
        if self.is_gguf:
            router = scope.matrix("mlp.gate", count, hidden)
            gate_up, down = layers.experts(scope / "mlp.experts", count, hidden, inner)
        else:
            router = scope.matrix(f"{_MOE}.router.layer", count, hidden)
            both = scope.stack(f"{_MOE}.input_linear.weight", count, 2 * inner, hidden)
            gate_up = Matrix(layers.halves(both), is_gated=True)
            down = Matrix((scope.stack(f"{_MOE}.output_linear.weight", count, hidden, inner),))
        op = ops.Mixture(gate_up, down, ops.Routing(self.num_experts_per_tok))
        return layers.mixture(rows, linear(rows, router, role="exact"), op, residual)

    def network_weights(self, scope: Scope, hidden: int, size: int) -> Sequence[Weight]:
        if self.is_gguf:
            return super().network_weights(scope, hidden, size)
        both = scope.matrix("input_linear", 2 * size, hidden)
        return *layers.halves(both), scope.matrix("output_linear", hidden, size)

    def stored_as(self, name: str) -> list[Rearranged]:
        layer, _, kind = name.partition(".shared_mlp.")
        if not (self.is_gguf and kind):
            return super().stored_as(name)
        is_shared = bool(self.num_experts)
        scope = f"{layer}.{'shared_mlp' if is_shared else 'mlp'}"
        size = self.shared_intermediate_size if is_shared else self.intermediate_size
        if kind == "output_linear.weight":
            return [Rearranged(f"{scope}.down_proj.weight")]
        return [
            Rearranged(f"{scope}.{part}_proj.weight", range(first, first + size), (), 2 * size)
            for part, first in (("gate", 0), ("up", size))
        ]


class GraniteMoeShared(GraniteMoe):
    gguf = None  # it is filed as GraniteMoe


class GraniteMoeHybrid(GraniteMoe, MambaLayers):
    gguf = GgufNames("granitehybrid", _SETTINGS, _TENSORS, interleaves_heads=True)

    shared_intermediate_size: Index = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    layer_types: list[str] | None = Field(
        None, validation_alias=AliasChoices("layer_types", "layers_block_type")
    )
    ssm_state_size: Annotated[int, Field(gt=0, le=512)] = Field(
        256, validation_alias=AliasChoices("mamba_d_state", "ssm_state_size")
    )
    mamba_expand: Count = 2
    mamba_proj_bias: bool = False

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        return super().from_gguf(config, tensors) | {
            "num_experts": config.get("num_experts", 0),
            "shared_intermediate_size": config.get("shared_intermediate_size", 0),
            "position_embedding_type": "rope",
            "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
        }

    def mix(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        kinds = "attention", FULL, "mamba", "linear_attention"
        if self.layer_types is not None and self.listed("layer_types", index, kinds) in kinds[:2]:
            return super().mix(scope, index, rows, residual)
        width = self.mamba_expand * self.hidden_size
        return self.mamba(scope / "mamba", rows, residual, width, self.mamba_proj_bias)

    def turn(self, index: int, rows: Node, heads: int, size: int) -> Node:
        has_rope = self.position_embedding_type == "rope"
        return super().turn(index, rows, heads, size) if has_rope else rows
