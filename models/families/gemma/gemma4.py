"""Gemma 4: Gemma 3, with experts beside the dense network in some sizes.

The small sizes embed each token again for each layer, and their last layers keep no keys or values.
"""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import ConfigDict

from paddock.models.families.base.decoder import FULL, SLIDING, Experts, Heads
from paddock.models.families.base.gguf_names import GgufConfig, GgufNames, GgufShapes, expert_names
from paddock.models.families.gemma.gemma3 import SETTINGS, TENSORS, Gemma
from paddock.models.families.gemma.vision import Gemma4Vision
from paddock.models.files.schema import Count, Index, Schema, Unsupported
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, linear, pointwise, rms_norm
from paddock.models.graph.weights import Vector, Weight


class _LayerSettings(Schema):
    model_config = ConfigDict(extra="forbid")

    head_dim: Count = 0
    num_key_value_heads: Heads = 0


_SETTINGS = SETTINGS | {
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "attention.key_length_swa": "sliding_head_dim",
    "attention.value_length_swa": "sliding_head_dim",
    "rope.dimension_count_swa": "sliding_rope_width",
}
_TENSORS = (
    TENSORS
    | expert_names("router.proj", *(f"experts.{{}}.{one}_proj" for one in ("gate", "up", "down")))
    | {
        "layer_output_scale.weight": ("layer_scalar",),
        "inp_gate": ("per_layer_input_gate",),
        "proj": ("per_layer_projection",),
        "post_norm": ("post_per_layer_input_norm",),
        "ffn_gate_inp.scale": ("router.scale",),
        "ffn_down_exps.scale": ("router.per_expert_scale",),
        "pre_ffw_norm_2": ("pre_feedforward_layernorm_2",),
        **{f"post_ffw_norm_{n}": (f"post_feedforward_layernorm_{n}",) for n in (1, 2)},
    }
)
_OUTSIDE = {
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
}


class Gemma4(Gemma, Gemma4Vision):
    gguf: ClassVar[GgufNames | None] = GgufNames("gemma4", _SETTINGS, _TENSORS, outside=_OUTSIDE)

    sliding_window: Index | None = 512
    rope_parameters: dict[str, Any]
    rope_scaling: Unsupported = None
    hidden_size_per_layer_input: Index | None = 256
    num_kv_shared_layers: Index = 0
    use_double_wide_mlp: bool = False
    attention_k_eq_v: bool = False
    global_head_dim: Count = 512
    num_global_key_value_heads: Heads = 0
    # Newer versions of transformers write this in place of the last two.
    per_layer_config: dict[int, _LayerSettings] | None = None
    enable_moe_block: bool = False
    num_experts: Experts = 0
    top_k_experts: Count = 0
    moe_intermediate_size: Count = 0

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        slides = config["sliding_window_pattern"]
        heads, sizes = (
            one if isinstance(one, list) else [one] * len(slides)
            for one in (config["num_key_value_heads"], config["intermediate_size"])
        )
        first_full, size = slides.index(False), config["sliding_head_dim"]
        return {
            "sliding_window_pattern": None,
            "layer_types": [SLIDING if one else FULL for one in slides],
            "rope_parameters": {FULL: config["rope_parameters"]},
            "head_dim": size,
            "num_key_value_heads": heads[0],
            "per_layer_config": {
                index: {
                    "head_dim": size if one else config["head_dim"],
                    "num_key_value_heads": heads[index],
                }
                for index, one in enumerate(slides)
            },
            "attention_k_eq_v": f"blk.{first_full}.attn_k.weight" in tensors
            and f"blk.{first_full}.attn_v.weight" not in tensors,
            "intermediate_size": sizes[0],
            # The file does not say, but only the sizes without these inputs were trained so.
            "use_bidirectional_attention": None
            if config.get("hidden_size_per_layer_input")
            else "vision",
            "use_double_wide_mlp": sizes[-1] != sizes[0],
            "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
            "top_k_experts": config.get("num_experts_per_tok"),
        }

    def stack(self, model: Scope, hidden: Node) -> Node:
        count, size = self.num_hidden_layers, self.hidden_size_per_layer_input
        if self.slides(count - 1):
            raise ValueError("a last layer with a sliding window is not supported")
        inputs = self._layer_inputs(model, hidden, size) if size else None
        for index in range(count):
            hidden = self.layer(scope := model / "layers" / index, index, hidden)
            scalar = scope.vector("layer_scalar", 1)
            if not (inputs and size):
                hidden = pointwise("scale", hidden, constant=scalar)
                continue
            gate = scope.matrix("per_layer_input_gate", size, hidden.width)
            own = layers.columns(inputs, index * size, (index + 1) * size)
            own = pointwise("multiply", linear(hidden, gate, activation=ops.GELU), own)
            own = linear(own, scope.matrix("per_layer_projection", hidden.width, size))
            own = self.norm(scope / "post_per_layer_input_norm", own)
            hidden = pointwise("add", hidden, own, scalar)
        return hidden

    def _layer_inputs(self, model: Scope, embedded: Node, size: int) -> Node:
        """Each token's input for every layer, side by side."""
        count, hidden = self.num_hidden_layers, embedded.width
        own = layers.embed(model.matrix("embed_tokens_per_layer", self.vocab_size, count * size))
        shared = linear(embedded, model.matrix("per_layer_model_projection", count * size, hidden))
        gains = replace(model.vector("per_layer_projection_norm.weight", size), repeats=count)
        # The projection is scaled by one over the root of the hidden size, which only epsilon sees.
        shared = rms_norm(shared, gains, epsilon=self.rms_norm_eps * hidden)
        return pointwise("add", shared, pointwise("scale", own, constant=size**0.5), 0.5**0.5)

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        is_wide = self.use_double_wide_mlp and index >= self._own_layers
        size = self.intermediate_size * (1 + is_wide)
        return self.gated_network(scope / "mlp", rows, size, residual)

    def network(self, scope: Scope, index: int, hidden: Node) -> Node:
        dense = super().network(scope, index, hidden)
        if not self.enable_moe_block:
            return dense
        count, width, inner = self.num_experts, hidden.width, self.moe_intermediate_size
        if not (count and inner and self.top_k_experts):
            raise ValueError("num_experts, top_k_experts or moe_intermediate_size is missing")
        gains = replace(scope.vector("router.scale", width), scale=width**-0.5)
        normed = rms_norm(hidden, gains, epsilon=self.rms_norm_eps)
        scores = linear(normed, scope.matrix("router.proj", count, width), role="exact")
        op = ops.Mixture(
            *layers.experts(scope / "experts", count, width, inner),
            ops.Routing(self.top_k_experts, scales=scope.vector("router.per_expert_scale", count)),
            ops.GELU,
        )
        mixed = layers.mixture(self.norm(scope / "pre_feedforward_layernorm_2", hidden), scores, op)
        return pointwise(
            "add",
            self.norm(scope / "post_feedforward_layernorm_1", dense),
            self.norm(scope / "post_feedforward_layernorm_2", mixed),
        )

    def arrange_heads(self, parts: list[Weight], cache: ops.KvLayer) -> list[Weight]:
        keys_are_values = self.attention_k_eq_v and not cache.window
        return [*parts[:2], *parts[1:2]] if keys_are_values else parts

    def head_gains(self, scope: Scope, size: int, kv_heads: int) -> list[Vector]:
        """Values are normed too, with gains of one."""
        ones = [layers.ones(size, kv_heads)] if kv_heads else []
        return super().head_gains(scope, size, kv_heads) + ones

    def attention(self, scope: Scope, cache: ops.KvLayer) -> ops.Attention:
        is_both_ways = self.sees and cache.window and self.use_bidirectional_attention
        return ops.Attention(cache, 1.0, mask="pictures" if is_both_ways else "causal")

    def cache(self, index: int) -> ops.KvLayer:
        if index < self._own_layers:
            return super().cache(index)
        for source in reversed(range(self._own_layers)):
            if self.slides(source) == self.slides(index):
                return super().cache(source)
        raise ValueError(f"layer {index} has no earlier layer to share keys and values with")

    def head_shape(self, index: int) -> tuple[int, int]:
        heads, size = super().head_shape(index)
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(index) or _LayerSettings()
            return own.num_key_value_heads or heads, own.head_dim or size
        if self.slides(index):
            return heads, size
        own_heads = self.num_global_key_value_heads if self.attention_k_eq_v else 0
        return own_heads or heads, self.global_head_dim

    @property
    def _own_layers(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers


class Gemma4Unified(Gemma4):
    gguf = None
    outer_keys = outer_tensors = ()

    sliding_window: Index | None = 1024
    max_position_embeddings: Count = 262144
    hidden_size_per_layer_input: Index | None = 0
