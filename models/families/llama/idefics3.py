"""Idefics3 and SmolVLM: Llama, and SigLIP over the tiles of an image."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from paddock.models.families.base.decoder import Heads, Layers, Width
from paddock.models.families.llama.llama import Llama
from paddock.models.files.held import AnyPath
from paddock.models.files.schema import Count, NonNegative, Positive, Schema, blaming
from paddock.models.files.small_files import read_json
from paddock.models.graph import ops
from paddock.models.graph.graph import Encoder, Node, Stage
from paddock.models.graph.layers import Scope, layer_norm, linear

if TYPE_CHECKING:
    from paddock.models.images.tiling import Tiler


class _Siglip(Schema):
    hidden_size: Width = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Heads = 16
    image_size: Count = 224
    patch_size: Count = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    def tower(self, scope: Scope, patches: int) -> Stage:
        hidden, side = self.hidden_size, self.patch_size
        # A convolution whose stride is its size is a product with each patch's pixels.
        kernel = scope.matrix("embeddings.patch_embedding", hidden, 0, biased=True)
        kernel = replace(kernel, shape=(hidden, 3, side, side))
        table = scope.matrix("embeddings.position_embedding", patches, hidden)
        pixels, places = Node(ops.Input(), kernel.inputs), Node(ops.Constant(table), hidden)
        rows = linear(pixels, kernel, role="exact", residual=places)
        for index in range(self.num_hidden_layers):
            rows = self._layer(scope / "encoder.layers" / index, rows)
        return Stage((layer_norm(scope / "post_layernorm", rows, self.layer_norm_eps),), patches)

    def _layer(self, scope: Scope, rows: Node) -> Node:
        hidden, inner, heads = rows.width, self.intermediate_size, self.num_attention_heads
        *qkv, out = (
            scope.matrix(f"self_attn.{name}_proj", hidden, hidden, biased=True)
            for name in ("q", "k", "v", "out")
        )
        attention = ops.FullAttention(heads, hidden // heads, (hidden // heads) ** -0.5)
        projected = linear(layer_norm(scope / "layer_norm1", rows, self.layer_norm_eps), *qkv)
        rows = linear(Node(attention, hidden, (projected,)), out, residual=rows)
        normed = layer_norm(scope / "layer_norm2", rows, self.layer_norm_eps)
        up = linear(normed, scope.matrix("mlp.fc1", inner, hidden, True), activation=ops.GELU)
        return linear(up, scope.matrix("mlp.fc2", hidden, inner, True), residual=rows)


class _Size(Schema):
    longest_edge: Count = 0


class _Preprocessor(Schema):
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    do_image_splitting: bool = True
    size: _Size = _Size()
    max_image_size: _Size = _Size()
    resample: Annotated[int, Field(ge=0, le=5)] = 1  # Pillow's filters; this is Lanczos
    rescale_factor: Positive = 1 / 255
    image_mean: tuple[NonNegative, NonNegative, NonNegative] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)


class Idefics3(Llama):
    gguf = None
    outer_keys = "vision_config", "scale_factor"
    outer_tensors = "model.vision_model.", "model.connector."

    model_type: Literal["llama"] = "llama"
    num_attention_heads: Heads = 32
    vision_config: _Siglip = _Siglip()
    scale_factor: Count = 2

    def encoder(self, model: Scope) -> Encoder:
        vision, merge = self.vision_config, self.scale_factor
        a_side = vision.image_size // vision.patch_size
        if not a_side or a_side % merge or vision.hidden_size % vision.num_attention_heads:
            raise ValueError("the sizes in vision_config and scale_factor do not fit each other")
        merged = Node(ops.Input(), vision.hidden_size * merge**2)
        matrix = model.matrix("connector.modality_projection.proj", self.hidden_size, merged.width)
        connector = Stage((linear(merged, matrix),), (a_side // merge) ** 2)
        tower = vision.tower(model / "vision_model", a_side**2)
        return Encoder(tower, connector, vision.patch_size, merge)

    def tiler(self, folder: AnyPath) -> "Tiler":
        from paddock.models.images.tiling import MOST_TILES_A_SIDE, Tiler, levels

        # Newer versions of transformers keep it inside the processor's file.
        stored = read_json(path := folder / "processor_config.json", True).get("image_processor")
        if stored is None:
            stored = read_json(path := folder / "preprocessor_config.json")
        side = self.vision_config.image_size
        with blaming(path):
            steps = _Preprocessor.model_validate(stored)
            if steps.max_image_size.longest_edge not in (0, side):
                raise ValueError(f"max_image_size differs from the encoder's image_size, {side}")
            if (
                not side
                <= (edge := steps.size.longest_edge or 4 * side)
                <= MOST_TILES_A_SIDE * side
            ):
                raise ValueError(
                    f"size must be from 1 to {MOST_TILES_A_SIDE} tiles of {side} pixels"
                )
        return Tiler(
            tokens=(side // self.vision_config.patch_size // self.scale_factor) ** 2,
            edges=range(side, edge + 1),
            splits=steps.do_image_splitting,
            resample=steps.resample,
            levels=levels(steps.rescale_factor, steps.image_mean, steps.image_std),
            placeholder="<image>",
            before_tile="<fake_token_around_image><row_{row}_col_{column}>",
            around_whole=("<fake_token_around_image><global-img>", "<fake_token_around_image>"),
        )


class SmolVLM(Idefics3):
    pass
