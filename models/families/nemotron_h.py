"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, a network and a mixture."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from paddock.models.families.base import mamba, sigmoid_experts
from paddock.models.families.base.decoder import FULL, Experts, Heads, Width
from paddock.models.families.base.draft_head import Drafting, DraftNames
from paddock.models.families.base.gguf_names import (
    GgufConfig,
    GgufNames,
    GgufShapes,
    expert_names,
    shared_expert_names,
)
from paddock.models.families.base.mamba import MambaLayers
from paddock.models.families.base.sigmoid_experts import SigmoidExperts
from paddock.models.files.schema import Count, Positive, Unsupported
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, linear
from paddock.models.graph.weights import Matrix, Rearranged

_SETTINGS = (
    mamba.GGUF_SETTINGS
    | sigmoid_experts.GGUF_SETTINGS
    | {
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "moe_latent_size": "moe_latent_size",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    }
)
_TENSORS = {
    "attn_norm": ("norm",),
    **{f"attn_{letter}": (f"mixer.{letter}_proj",) for letter in "qkv"},
    "attn_qkv": tuple(f"mixer.{letter}_proj" for letter in "qkv"),
    "attn_output": ("mixer.o_proj",),
    **mamba.gguf_tensors("mixer"),
    **{f"ffn_{part}": (f"mixer.{part}_proj",) for part in ("up", "down")},
    **expert_names(
        "mixer.gate", *(f"mixer.experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
    ),
    **shared_expert_names("mixer.shared_experts"),
    "exp_probs_b.bias": ("mixer.gate.e_score_correction_bias",),
    "ffn_latent_down": ("mixer.fc1_latent_proj",),
    "ffn_latent_up": ("mixer.fc2_latent_proj",),
}
_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    FULL: "*",
    "mlp": "-",
    "moe": "E",
}
_SQUARED_RELU = ops.Activation("squared_relu")


class NemotronH(MambaLayers, SigmoidExperts, Drafting):
    gguf = GgufNames(("nemotron_h", "nemotron_h_moe"), _SETTINGS, _TENSORS)
    embedding_name, norm_name = "embeddings", "norm_f"
    draft_names = DraftNames.within("mtp.layers.0", "")._replace(
        last_norm="mtp.layers.1.final_layernorm"
    )

    hybrid_override_pattern: Annotated[str, Field(pattern=r"^[ME*-]+$")]
    num_key_value_heads: Heads | None = 8
    head_dim: Count | None = Field(
        128, validation_alias=AliasChoices("head_dim", "attention_head_dim")
    )
    max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = Field(1e-5, validation_alias="layer_norm_epsilon")
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu"] = "silu"
    mamba_head_dim: Count = 64
    n_groups: Heads = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    use_bias: bool = False
    attention_bias: Unsupported = None
    sliding_window: Unsupported = None
    num_experts: Experts = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Width | None = None

    @model_validator(mode="before")
    @classmethod
    def _count_layers(cls, stored: Any) -> Any:
        """Newer configs have a list in place of the pattern and the number of layers."""
        if isinstance(listed := stored.get("layers_block_type"), list):
            if unknown := [kind for kind in listed if str(kind) not in _LETTERS]:
                raise ValueError(f"the layer type {unknown[0]!r} is not supported")
            stored = stored | {
                "hybrid_override_pattern": "".join(map(_LETTERS.__getitem__, listed))
            }
        pattern = stored.get("hybrid_override_pattern")
        return stored | {"num_hidden_layers": len(pattern)} if isinstance(pattern, str) else stored

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        def letter(index: int) -> str:
            marks = {"ssm_in": "M", "attn_output": "*", "ffn_gate_inp": "E"}
            return next(
                (one for name, one in marks.items() if f"blk.{index}.{name}.weight" in tensors), "-"
            )

        return super().from_gguf(config, tensors) | {
            "hybrid_override_pattern": "".join(map(letter, range(config["num_hidden_layers"]))),
            "num_key_value_heads": max(config["num_key_value_heads"]),
            "intermediate_size": max(
                (one[0] for name, one in tensors.items() if ".ffn_up." in name), default=1
            ),
            "layer_norm_epsilon": config.get("rms_norm_eps") or config["layer_norm_epsilon"],
            "scoring_func": "sigmoid",
            "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
        }

    def layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        letter = self.hybrid_override_pattern[index]
        return self._block(letter, scope / "norm", scope / "mixer", index, hidden)

    def draft_layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        """Attention and then experts. GGUF has them as one layer."""
        hidden = self._block("*", scope / "norm", scope / "mixer", index, hidden)
        norm = scope / "post_attention_layernorm"
        if not self.is_gguf:
            scope = Scope(scope.tensors, "model.mtp.layers.1.")
            norm = scope / "norm"
        return self._block("E", norm, scope / "mixer", index, hidden)

    def stored_as(self, name: str) -> list[Rearranged]:
        """The converter interleaves each head's halves, which without a rope changes nothing."""
        kv_heads, size = self.head_shape(0)
        heads = {"q_proj": self.num_attention_heads, "k_proj": kv_heads}.get(name.split(".")[-2], 0)
        rows = [n - n % size + n % size // 2 + n % 2 * size // 2 for n in range(heads * size)]
        return [Rearranged(name, rows if self.is_gguf else ())]

    def turn(self, index: int, rows: Node, heads: int, size: int) -> Node:
        return rows

    def _block(self, letter: str, norm: Scope, scope: Scope, index: int, hidden: Node) -> Node:
        rows = self.norm(norm, hidden)
        match letter:
            case "M":
                width = self.mamba_num_heads * self.mamba_head_dim
                return self.mamba(scope, rows, hidden, width, self.use_bias)
            case "*":
                mixed = self.attend(scope, index, rows)
                return linear(
                    mixed, scope.matrix("o_proj", rows.width, mixed.width), residual=hidden
                )
            case "E":
                return self._mix_experts(scope, rows, hidden)
        return self._network(scope, rows, self.intermediate_size, hidden)

    def _network(self, scope: Scope, rows: Node, size: int, residual: Node) -> Node:
        inner = linear(rows, scope.matrix("up_proj", size, rows.width), activation=_SQUARED_RELU)
        return linear(inner, scope.matrix("down_proj", rows.width, size), residual=residual)

    def _mix_experts(self, scope: Scope, rows: Node, residual: Node) -> Node:
        """The larger models' experts work in a narrower space."""
        size = self.moe_shared_expert_intermediate_size
        shared = self._network(scope / "shared_experts", rows, size, residual)
        count, inner = self.num_experts, self.moe_intermediate_size
        width = self.moe_latent_size or rows.width
        up = (scope / "experts").each("up_proj", count, inner, width)
        down = (scope / "experts").each("down_proj", count, width, inner)
        op = ops.Mixture(Matrix((up,)), Matrix((down,)), self.routing(scope), _SQUARED_RELU)
        if not self.moe_latent_size:
            return layers.mixture(rows, self.scores(scope, rows), op, shared)
        narrow = linear(rows, scope.matrix("fc1_latent_proj", width, rows.width))
        mixed = layers.mixture(narrow, self.scores(scope, rows), op)
        return linear(mixed, scope.matrix("fc2_latent_proj", rows.width, width), residual=shared)
