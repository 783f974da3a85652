"""How Gemma 3 and Gemma 4 see. An image's tokens see each other both ways."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from paddock.contract.errors import PaddockError
from paddock.models.families.base.decoder import Decoder, Heads, Layers, Width
from paddock.models.families.base.gguf_names import GgufConfig, GgufShapes, ProjectorNames
from paddock.models.families.base.rope_settings import Theta
from paddock.models.families.base.vision import (
    SIGLIP_GGUF_TENSORS,
    Preprocessor,
    Side,
    Siglip,
    attend_fully,
    patch_kernel,
    tower_sizes,
)
from paddock.models.files.held import AnyPath
from paddock.models.files.schema import Count, Positive, Schema, Unsupported
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Encoder, Node, Stage
from paddock.models.graph.layers import Scope, apply, linear, pointwise, rms_norm, side_by_side
from paddock.models.graph.weights import Rearranged, Vector

if TYPE_CHECKING:
    from paddock.models.images.tiling import Tiler

# Gemma 4 looks this up for an image's tokens, and Gemma 3's GGUF files lack its own.
_PLACEHOLDER = "<pad>"
_LOW_DETAIL_TOKENS = 70
_LAYER = "vision_tower.encoder.layers.{}."
_GEMMA3_TENSORS = {
    theirs: f"vision_tower.{ours}" for theirs, ours in SIGLIP_GGUF_TENSORS.items()
} | {
    "mm.input_projection": "multi_modal_projector.mm_input_projection",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}
_GEMMA4_TENSORS = {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd": "vision_tower.patch_embedder.position_embedding_table",
    **{
        f"v.blk.{{}}.attn_{one}": f"{_LAYER}self_attn.{one[0]}_proj"
        for one in ("q", "k", "v", "out")
    },
    **{f"v.blk.{{}}.attn_{one}_norm": f"{_LAYER}self_attn.{one}_norm" for one in "qk"},
    **{f"v.blk.{{}}.ffn_{one}": f"{_LAYER}mlp.{one}_proj" for one in ("gate", "up", "down")},
    "v.blk.{}.ln1": f"{_LAYER}input_layernorm",
    "v.blk.{}.attn_post_norm": f"{_LAYER}post_attention_layernorm",
    "v.blk.{}.ln2": f"{_LAYER}pre_feedforward_layernorm",
    "v.blk.{}.ffn_post_norm": f"{_LAYER}post_feedforward_layernorm",
    "v": "vision_tower",
    "mm.input_projection": "embed_vision.embedding_projection",
}


class _Gemma3Tower(Siglip):
    hidden_size: Width = 768
    num_attention_heads: Heads = 12
    patch_size: Side = 16


class _Gemma3Preprocessor(Preprocessor):
    resample: Annotated[int, Field(ge=0, le=5)] = 2  # bilinear
    do_pan_and_scan: Unsupported = None


class Gemma3Vision(Decoder):
    projector = ProjectorNames("gemma3", _GEMMA3_TENSORS)
    outer_keys = "vision_config", "mm_tokens_per_image"
    outer_tensors = "vision_tower.", "multi_modal_projector."
    renamed: ClassVar = {
        "vision_tower.vision_model.": "vision_tower.",
        "mm_input_projection_weight": "mm_input_projection.weight",
    }

    vision_config: _Gemma3Tower = _Gemma3Tower()
    mm_tokens_per_image: Count = 256

    @classmethod
    def from_projector(cls, settings: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        tower = tower_sizes(settings) | {"image_size": settings["image_size"]}
        tower["layer_norm_eps"] = settings["attention.layer_norm_epsilon"]
        a_side = (
            tower["image_size"] // tower["patch_size"] // settings.get("projector.scale_factor", 4)
        )
        return {"vision_config": tower, "mm_tokens_per_image": a_side**2}

    def encoder(self, model: Scope) -> Encoder:
        tower, scope = self.vision_config, model / "multi_modal_projector"

        def connect(merged: Node) -> Node:
            mean = layers.mean_of_streams(merged, self._merge**2)
            gains = self.gains(scope / "mm_soft_emb_norm", mean.width)
            weight = replace(
                scope.matrix("mm_input_projection", mean.width, self.hidden_size),
                is_transposed=True,
            )
            return linear(rms_norm(mean, gains, epsilon=tower.layer_norm_eps), weight, role="exact")

        return tower.encoder(model / "vision_tower", self._merge, connect)

    def read_tiler(self, folder: AnyPath) -> "Tiler":
        from paddock.models.images.tiling import WholeTiler

        steps, tower = _Gemma3Preprocessor.find(folder)[0], self.vision_config
        return WholeTiler(
            edges=range(tower.image_size, tower.image_size + 1),
            resample=steps.resample,
            levels=steps.levels(),
            mark="<start_of_image>",
            placeholder=_PLACEHOLDER,
            token_side=tower.patch_size * self._merge,
            most_tokens=self.mm_tokens_per_image,
            around=("\n\n<start_of_image>", "<end_of_image>\n\n"),
            is_square=True,
        )

    @property
    def _merge(self) -> int:
        return self.vision_config.patches_a_side // math.isqrt(self.mm_tokens_per_image)


class _TowerRope(Schema):
    rope_theta: Theta = 100


class _Gemma4Tower(Schema):
    hidden_size: Width = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Layers = 16
    num_attention_heads: Heads = 12
    head_dim: Count = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_parameters: _TowerRope = _TowerRope()
    pooling_kernel_size: Annotated[int, Field(gt=0, le=4)] = 3
    patch_size: Side = 16
    position_embedding_size: Count = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    def layer(self, scope: Scope, rows: Node, turns: Node) -> Node:
        heads, size, own = self.num_attention_heads, self.head_dim, scope / "self_attn"
        normed = self._norm(scope / "input_layernorm", rows)
        qkv = self._project(own, normed, heads * size, "q_proj", "k_proj", "v_proj")
        gains = (replace(own.vector(f"{one}_norm.weight", size), repeats=heads) for one in "qk")
        qkv = rms_norm(qkv, *gains, layers.ones(size, heads), epsilon=self.rms_norm_eps)
        # Each half of a head turns within itself, the first by the column.
        quarters = [
            head * size + n * (size // 4) for head in range(2 * heads) for n in (2, 0, 3, 1)
        ]
        ranges = *((0, at, at + size // 4) for at in quarters), (0, 2 * heads * size, qkv.width)
        mixed = attend_fully(apply(ops.Columns(ranges), qkv), heads, turns, scale=1)
        mixed = self._project(own, mixed, rows.width, "o_proj")
        rows = pointwise("add", rows, self._norm(scope / "post_attention_layernorm", mixed))

        normed, own, inner = (
            self._norm(scope / "pre_feedforward_layernorm", rows),
            scope / "mlp",
            self.intermediate_size,
        )
        if self.use_clipped_linears:
            gate, up = (self._project(own, normed, inner, f"{one}_proj") for one in ("gate", "up"))
            gated = pointwise("gelu_gate", up, gate)
        else:
            weights = [own.matrix(f"{one}_proj", inner, rows.width) for one in ("gate", "up")]
            gated = layers.gated_linear(normed, weights[0], weights[1], ops.GELU)
        fed = self._project(own, gated, rows.width, "down_proj")
        return pointwise("add", rows, self._norm(scope / "post_feedforward_layernorm", fed))

    def _norm(self, scope: Scope, rows: Node) -> Node:
        return rms_norm(rows, scope.vector("weight", rows.width), epsilon=self.rms_norm_eps)

    def _project(self, scope: Scope, rows: Node, outputs: int, *names: str) -> Node:
        """The small sizes hold each product's inputs and outputs within limits."""
        weights = {name: scope.matrix(name, outputs, rows.width) for name in names}
        if not self.use_clipped_linears:
            return linear(rows, *weights.values())

        def clip(name: str, values: Node) -> Node:
            least, most = (Vector(scope.tensor(f"{name}_{end}"), 1) for end in ("min", "max"))
            return pointwise(
                "at_most", pointwise("at_least", values, constant=least), constant=most
            )

        results = [
            clip(f"{name}.output", linear(clip(f"{name}.input", rows), weight))
            for name, weight in weights.items()
        ]
        return side_by_side(*results) if results[1:] else results[0]


class _Gemma4Preprocessor(Preprocessor):
    do_normalize: bool = False
    max_soft_tokens: Count = 280


class Gemma4Vision(Decoder):
    projector: ClassVar[ProjectorNames | None] = ProjectorNames("gemma4v", _GEMMA4_TENSORS)
    outer_keys: ClassVar[tuple[str, ...]] = "vision_config", "vision_soft_tokens_per_image"
    outer_tensors: ClassVar[tuple[str, ...]] = "vision_tower.", "embed_vision."
    renamed: ClassVar = {"_proj.linear.": "_proj.", "embedding_table": "embedding_table.weight"}

    vision_config: _Gemma4Tower = _Gemma4Tower()
    vision_soft_tokens_per_image: Annotated[int, Field(gt=0, le=2048)] = 280

    @classmethod
    def from_projector(cls, settings: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        tower = tower_sizes(settings) | {
            "head_dim": tensors["v.blk.0.attn_q_norm.weight"][0],
            "position_embedding_size": tensors["v.position_embd.weight"][1],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
            "standardize": "v.std_bias" in tensors,
        }
        return {"vision_config": tower}

    def stored_as(self, name: str) -> list[Rearranged]:
        if not (self.is_gguf and "patch_embedder" in name):
            return super().stored_as(name)
        pixels = range(self.vision_config.patch_size**2)
        return [
            Rearranged(name, (), [3 * pixel + colour for colour in range(3) for pixel in pixels])
        ]

    def encoder(self, model: Scope) -> Encoder:
        scope, tower, tokens = (
            model / "vision_tower",
            self.vision_config,
            self.vision_soft_tokens_per_image,
        )
        hidden, side, merge = tower.hidden_size, tower.patch_size, tower.pooling_kernel_size
        if tower.position_embedding_size < tokens * merge:
            raise ValueError("position_embedding_size is too small for an image's tokens")
        shape = (3, side, side) if self.is_gguf else (3 * side**2,)
        kernel = patch_kernel(scope, "patch_embedder.input_proj", hidden, *shape, biased=False)
        pixels, places = Node(ops.Input(0), kernel.inputs), Node(ops.Input(1), hidden)
        rows, turns = (
            linear(pixels, kernel, role="exact", residual=places),
            Node(ops.Input(2), tower.head_dim),
        )
        for index in range(tower.num_hidden_layers):
            rows = tower.layer(scope / "encoder.layers" / index, rows, turns)

        mean = layers.mean_of_streams(Node(ops.Input(), hidden * merge**2), merge**2)
        mean = pointwise("scale", mean, constant=hidden**0.5)
        if tower.standardize:
            shift = Node(ops.Constant(replace(scope.vector("std_bias", hidden), scale=-1)), hidden)
            scale = Node(ops.Constant(scope.vector("std_scale", hidden)), hidden)
            mean = pointwise("multiply", pointwise("add", mean, shift), scale)
        normed = rms_norm(mean, layers.ones(hidden), epsilon=tower.rms_norm_eps)
        token = linear(
            normed, model.matrix("embed_vision.embedding_projection", self.hidden_size, hidden)
        )
        name, size = "patch_embedder.position_embedding_table.weight", tower.position_embedding_size
        return Encoder(
            Stage((rows,), tokens * merge**2),
            Stage((token,), tokens),
            side,
            merge,
            scope.tensor(name, 2, size, hidden),
            tower.rope_parameters.rope_theta,
            has_colours_last=not self.is_gguf,
        )

    def read_tiler(self, folder: AnyPath) -> "Tiler":
        from paddock.models.images.tiling import WholeTiler

        (steps, path), tower = _Gemma4Preprocessor.find(folder), self.vision_config
        side, most = tower.patch_size * tower.pooling_kernel_size, steps.max_soft_tokens
        if most > self.vision_soft_tokens_per_image:
            raise PaddockError(
                f"{path}: max_soft_tokens is more than config.json's vision_soft_tokens_per_image"
            )
        low, high = (
            math.isqrt(tokens * side**2) + 1 for tokens in (min(most, _LOW_DETAIL_TOKENS), most)
        )
        return WholeTiler(
            edges=range(low, high + 1),
            resample=steps.resample,
            levels=2 * steps.levels() - 1,
            mark="<|image|>",
            placeholder=_PLACEHOLDER,
            token_side=side,
            most_tokens=most,
            around=("<|image>", "<image|>"),
        )
