"""Idefics3 and SmolVLM: Llama, and SigLIP over the tiles of an image."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from paddock.models.families.base.decoder import Heads
from paddock.models.families.base.vision import Preprocessor, Siglip
from paddock.models.families.llama.llama import Llama
from paddock.models.files.held import AnyPath
from paddock.models.files.schema import Count, Schema, blaming
from paddock.models.graph.graph import Encoder, Node
from paddock.models.graph.layers import Scope, linear

if TYPE_CHECKING:
    from paddock.models.images.tiling import Tiler


class _Size(Schema):
    longest_edge: Count = 0


class _Preprocessor(Preprocessor):
    do_image_splitting: bool = True
    size: _Size = _Size()
    max_image_size: _Size = _Size()
    resample: Annotated[int, Field(ge=0, le=5)] = 1  # Lanczos


class Idefics3(Llama):
    gguf = None
    outer_keys = "vision_config", "scale_factor"
    outer_tensors = "vision_model.", "connector."

    model_type: Literal["llama"] = "llama"
    num_attention_heads: Heads = 32
    vision_config: Siglip = Siglip()
    scale_factor: Count = 2

    def encoder(self, model: Scope) -> Encoder:
        def connect(merged: Node) -> Node:
            name = "connector.modality_projection.proj"
            return linear(merged, model.matrix(name, self.hidden_size, merged.width))

        return self.vision_config.encoder(model / "vision_model", self.scale_factor, connect)

    def read_tiler(self, folder: AnyPath) -> "Tiler":
        from paddock.models.images.tiling import MOST_TILES_A_SIDE, GridTiler

        (steps, path), side = _Preprocessor.find(folder), self.vision_config.image_size
        edge = steps.size.longest_edge or 4 * side
        with blaming(path):
            if steps.max_image_size.longest_edge not in (0, side):
                raise ValueError(f"max_image_size differs from the encoder's image_size, {side}")
            if not side <= edge <= MOST_TILES_A_SIDE * side:
                raise ValueError(
                    f"size must be from 1 to {MOST_TILES_A_SIDE} tiles of {side} pixels"
                )
        return GridTiler(
            edges=range(side, edge + 1),
            resample=steps.resample,
            levels=steps.levels(),
            mark="<image>",
            placeholder="<image>",
            tokens_a_side=self.vision_config.patches_a_side // self.scale_factor,
            splits=steps.do_image_splitting,
            before_tile="<fake_token_around_image><row_{row}_col_{column}>",
            around_whole=("<fake_token_around_image><global-img>", "<fake_token_around_image>"),
        )


class SmolVLM(Idefics3):
    pass
