"""How Qwen3-VL and Qwen3.5 see: a tower over an image of any shape, and a rope with three axes."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field

from paddock.models.families.base.decoder import Decoder, Heads, Layers, Width
from paddock.models.families.base.gguf_names import GgufConfig, GgufShapes, ProjectorNames
from paddock.models.families.base.rope_settings import Theta
from paddock.models.families.base.vision import (
    Preprocessor,
    Side,
    attend_fully,
    patch_kernel,
    tower_sizes,
)
from paddock.models.files.held import AnyPath
from paddock.models.files.schema import Count, Index, NonNegative, Positive, Schema
from paddock.models.graph import ops
from paddock.models.graph.graph import Encoder, Node, Stage
from paddock.models.graph.layers import (
    Scope,
    apply,
    columns,
    layer_norm,
    linear,
    pointwise,
    side_by_side,
)
from paddock.models.graph.ops import Rope
from paddock.models.graph.weights import Rearranged

if TYPE_CHECKING:
    from paddock.models.images.tiling import Tiler

# The models take eight times as many, whose attention would keep a CPU busy for minutes.
MOST_TOKENS = 2048
_LOW_DETAIL_EDGE = 512
_EPSILON = 1e-6
_GGUF_TENSORS = {
    "v.patch_embd": "patch_embed.proj",
    "v.patch_embd.weight": "patch_embed.proj.weight",
    "v.position_embd": "pos_embed",
    "v.blk.{}.attn_qkv": "blocks.{}.attn.qkv",
    "v.blk.{}.attn_out": "blocks.{}.attn.proj",
    **{f"v.blk.{{}}.ln{n}": f"blocks.{{}}.norm{n}" for n in (1, 2)},
    "v.blk.{}.ffn_up": "blocks.{}.mlp.linear_fc1",
    "v.blk.{}.ffn_down": "blocks.{}.mlp.linear_fc2",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
    "v.deepstack.{}.norm": "deepstack_merger_list.{}.norm",
    **{f"v.deepstack.{{}}.fc{n}": f"deepstack_merger_list.{{}}.linear_fc{n}" for n in (1, 2)},
}


class _TowerRope(Schema):
    rope_theta: Theta = 1e4


class _Tower(Schema):
    num_hidden_layers: Layers = Field(
        default=27, validation_alias=AliasChoices("depth", "num_hidden_layers")
    )
    num_attention_heads: Heads = Field(
        default=16, validation_alias=AliasChoices("num_heads", "num_attention_heads")
    )
    hidden_size: Width = 1152
    intermediate_size: Count = 4304
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    patch_size: Side = 16
    spatial_merge_size: Annotated[int, Field(gt=0, le=4)] = 2
    temporal_patch_size: Literal[2] = 2
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[Index, ...] = ()
    rope_parameters: _TowerRope = _TowerRope()

    def embed(self, scope: Scope, is_gguf: bool) -> Node:
        """A still image is the same frame twice."""
        hidden, side = self.hidden_size, self.patch_size
        pixels, places = Node(ops.Input(0), 3 * side**2), Node(ops.Input(1), hidden)
        if is_gguf:
            first = patch_kernel(scope, "patch_embed.proj", hidden, 3, side, side)
            second = scope.tensor("patch_embed.proj.weight.1", *first.shape)
            return linear(
                pixels,
                second,
                role="exact",
                residual=linear(pixels, first, role="exact", residual=places),
            )
        colours = [columns(pixels, n * side**2, (n + 1) * side**2) for n in range(3)]
        frames = side_by_side(*(colour for colour in colours for _ in range(2)))
        kernel = patch_kernel(scope, "patch_embed.proj", hidden, 3, 2, side, side)
        return linear(frames, kernel, role="exact", residual=places)

    def block(self, scope: Scope, rows: Node, turns: Node) -> Node:
        hidden, inner = rows.width, self.intermediate_size
        qkv = linear(
            layer_norm(scope / "norm1", rows, _EPSILON),
            scope.matrix("attn.qkv", 3 * hidden, hidden, True),
        )
        mixed = attend_fully(qkv, self.num_attention_heads, turns)
        rows = linear(mixed, scope.matrix("attn.proj", hidden, hidden, True), residual=rows)
        normed = layer_norm(scope / "norm2", rows, _EPSILON)
        up = linear(
            normed, scope.matrix("mlp.linear_fc1", inner, hidden, True), activation=ops.GELU
        )
        return linear(up, scope.matrix("mlp.linear_fc2", hidden, inner, True), residual=rows)


class _Size(Schema):
    shortest_edge: Count = 56**2
    longest_edge: Count = 28**2 * 1280


class _Preprocessor(Preprocessor):
    image_mean: tuple[NonNegative, NonNegative, NonNegative] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)
    # Despite their names, these are areas.
    size: _Size = _Size()
    min_pixels: Count = 0
    max_pixels: Count = 0


class QwenVision(Decoder):
    projector: ClassVar[ProjectorNames | None] = ProjectorNames(
        "qwen3vl_merger", {theirs: f"visual.{ours}" for theirs, ours in _GGUF_TENSORS.items()}
    )
    outer_keys: ClassVar[tuple[str, ...]] = ("vision_config",)
    outer_tensors: ClassVar[tuple[str, ...]] = ("visual.",)
    usual_sections: ClassVar[tuple[int, ...]] = (24, 20, 20)

    vision_config: _Tower = _Tower()

    @classmethod
    def from_projector(cls, settings: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        marks = settings.get("is_deepstack_layers", ())
        tower = tower_sizes(settings) | {
            "spatial_merge_size": settings.get("spatial_merge_size"),
            "num_position_embeddings": tensors["v.position_embd.weight"][0],
            "deepstack_visual_indexes": [index for index, is_deep in enumerate(marks) if is_deep],
        }
        # The file does not give the limits of an image's area, so they are the published ones.
        return {"vision_config": tower, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}

    def rope(self, index: int) -> Rope:
        rope, sections = (
            super().rope(index),
            self.rope_settings().mrope_section or self.usual_sections,
        )
        if not self.sees:
            return rope
        pairs = range(rope.width(self.head_shape(index)[1]) // 2)
        return replace(rope, axes=tuple(n % 3 if n < 3 * sections[n % 3] else 0 for n in pairs))

    def layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        """The first layers each get more of an image, from further down the tower."""
        hidden = super().layer(scope, index, hidden)
        if not self.sees or index >= len(self.vision_config.deepstack_visual_indexes):
            return hidden
        zeros = apply(ops.Columns(((None, 0, hidden.width),)), hidden)
        return pointwise("add", hidden, apply(ops.Overlay(index + 1), zeros))

    def stored_as(self, name: str) -> list[Rearranged]:
        """GGUF numbers the deep mergers by their layers."""
        for place, layer in enumerate(self.vision_config.deepstack_visual_indexes):
            if self.is_gguf and (old := f"merger_list.{place}.") in name:
                return [Rearranged(name.replace(old, f"merger_list.{layer}."))]
        return super().stored_as(name)

    def encoder(self, model: Scope) -> Encoder:
        scope, tower = model / "visual", self.vision_config
        hidden, merge, deep = (
            tower.hidden_size,
            tower.spatial_merge_size,
            tower.deepstack_visual_indexes,
        )
        if (
            list(deep) != sorted(set(deep))
            or max(deep, default=0) >= tower.num_hidden_layers
            or len(deep) >= self.num_hidden_layers
        ):
            raise ValueError("deepstack_visual_indexes do not fit the layers")
        if math.isqrt(count := tower.num_position_embeddings) ** 2 != count:
            raise ValueError("num_position_embeddings is not a square")
        rows, taken = tower.embed(scope, self.is_gguf), []
        turns = Node(ops.Input(2), hidden // tower.num_attention_heads)
        for index in range(tower.num_hidden_layers):
            rows = tower.block(scope / "blocks" / index, rows, turns)
            taken += [rows] * (index in deep)
        results = layer_norm(scope / "merger.norm", rows, _EPSILON), *taken

        def connect(part: int) -> Node:
            own, merged = scope / "merger", Node(ops.Input(part), hidden * merge**2)
            if part:
                own = (
                    scope / "deepstack_merger_list" / (deep[part - 1] if self.is_gguf else part - 1)
                )
                merged = layer_norm(own / "norm", merged, _EPSILON)
            first = own.matrix("linear_fc1", merged.width, merged.width, True)
            inner = linear(merged, first, activation=ops.Activation("exact_gelu"))
            return linear(inner, own.matrix("linear_fc2", self.hidden_size, merged.width, True))

        return Encoder(
            Stage(results, MOST_TOKENS * merge**2),
            Stage(tuple(map(connect, range(len(results)))), MOST_TOKENS),
            tower.patch_size,
            merge,
            scope.matrix("pos_embed", count, hidden),
            tower.rope_parameters.rope_theta,
        )

    def read_tiler(self, folder: AnyPath) -> "Tiler":
        from paddock.models.images.tiling import WholeTiler

        steps, tower = _Preprocessor.find(folder)[0], self.vision_config
        side = tower.patch_size * tower.spatial_merge_size
        most = max(1, min(MOST_TOKENS, (steps.max_pixels or steps.size.longest_edge) // side**2))
        edge = math.isqrt(most * side**2) + 1
        return WholeTiler(
            edges=range(min(edge, _LOW_DETAIL_EDGE), edge + 1),
            resample=steps.resample,
            levels=steps.levels(),
            mark="<|image_pad|>",
            placeholder="<|image_pad|>",
            token_side=side,
            most_tokens=most,
            around=("", ""),
            least_pixels=steps.min_pixels or steps.size.shortest_edge,
        )
