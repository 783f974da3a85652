"""What models that see have in common: SigLIP, and the settings of their preprocessors."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from paddock.models.families.base.decoder import MAX_HEAD_SIZE, Heads, Layers, Width
from paddock.models.families.base.gguf_names import GgufConfig
from paddock.models.files.held import AnyPath
from paddock.models.files.schema import Count, NonNegative, Positive, Schema
from paddock.models.files.small_files import read_json
from paddock.models.graph import ops
from paddock.models.graph.graph import Encoder, Node, Stage
from paddock.models.graph.layers import Scope, apply, layer_norm, linear
from paddock.models.graph.weights import Weight

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

PREPROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"
SIGLIP_GGUF_TENSORS = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
    **{
        f"v.blk.{{}}.attn_{one}": f"encoder.layers.{{}}.self_attn.{one}_proj"
        for one in ("q", "k", "v", "out")
    },
    **{f"v.blk.{{}}.ln{n}": f"encoder.layers.{{}}.layer_norm{n}" for n in (1, 2)},
    "v.blk.{}.ffn_up": "encoder.layers.{}.mlp.fc1",
    "v.blk.{}.ffn_down": "encoder.layers.{}.mlp.fc2",
}
Side = Annotated[int, Field(gt=0, le=64)]


class Preprocessor(Schema):
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: bool = True
    resample: Annotated[int, Field(ge=0, le=5)] = 3  # Pillow's filters; this is bicubic
    rescale_factor: Positive = 1 / 255
    image_mean: tuple[NonNegative, NonNegative, NonNegative] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    @classmethod
    def find(cls, folder: AnyPath) -> tuple[Self, AnyPath]:
        """Newer versions of transformers keep it inside the processor's file."""
        newer, older = (folder / name for name in PREPROCESSOR_FILES)
        if (stored := read_json(newer, True).get("image_processor")) is None:
            return cls.read(older), older
        return cls.parse(stored, newer), newer

    def levels(self) -> "NDArray[np.float32]":
        from paddock.models.images.tiling import levels

        if self.do_normalize:
            return levels(self.rescale_factor, self.image_mean, self.image_std)
        return levels(self.rescale_factor, (0, 0, 0), (1, 1, 1))


def tower_sizes(settings: GgufConfig) -> GgufConfig:
    """From an mmproj file."""
    names = {
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "block_count": "num_hidden_layers",
        "attention.head_count": "num_attention_heads",
        "patch_size": "patch_size",
    }
    return {ours: settings[theirs] for theirs, ours in names.items()}


def patch_kernel(scope: Scope, name: str, hidden: int, *shape: int, biased: bool = True) -> Weight:
    """A convolution whose stride is its size is a product with each patch's pixels."""
    return replace(scope.matrix(name, hidden, 0, biased), shape=(hidden, *shape))


def attend_fully(qkv: Node, heads: int, turns: Node | None = None, scale: float = 0) -> Node:
    if (hidden := qkv.width // 3) % heads or (size := hidden // heads) > MAX_HEAD_SIZE:
        raise ValueError(f"a tower of {hidden} does not make {heads} heads")
    if turns:
        if size % 4:
            raise ValueError(f"the rope does not fit a head of {size}")
        qkv = apply(ops.Rotary(None, 2 * heads, size), qkv, turns)
    return Node(ops.FullAttention(heads, size, scale or size**-0.5), hidden, (qkv,))


class Siglip(Schema):
    hidden_size: Width = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Layers = 12
    num_attention_heads: Heads = 16
    image_size: Annotated[int, Field(gt=0, le=4096)] = 224
    patch_size: Side = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @property
    def patches_a_side(self) -> int:
        return self.image_size // self.patch_size

    def encoder(self, scope: Scope, merge: int, connect: Callable[[Node], Node]) -> Encoder:
        """`connect` turns a square's rows, side by side, into a token's."""
        hidden, side, patches = self.hidden_size, self.patch_size, self.patches_a_side**2
        if not patches or not merge or self.patches_a_side % merge:
            raise ValueError(
                "the sizes in vision_config and the tokens of an image do not fit each other"
            )
        kernel = patch_kernel(scope, "embeddings.patch_embedding", hidden, 3, side, side)
        pixels, places = Node(ops.Input(0), kernel.inputs), Node(ops.Input(1), hidden)
        rows = linear(pixels, kernel, role="exact", residual=places)
        for index in range(self.num_hidden_layers):
            rows = self._layer(scope / "encoder.layers" / index, rows)
        tower = Stage((layer_norm(scope / "post_layernorm", rows, self.layer_norm_eps),), patches)
        connector = Stage((connect(Node(ops.Input(), hidden * merge**2)),), patches // merge**2)
        table = scope.matrix("embeddings.position_embedding", patches, hidden)
        return Encoder(tower, connector, side, merge, table)

    def _layer(self, scope: Scope, rows: Node) -> Node:
        hidden, inner, heads = rows.width, self.intermediate_size, self.num_attention_heads
        *qkv, out = (
            scope.matrix(f"self_attn.{name}_proj", hidden, hidden, biased=True)
            for name in ("q", "k", "v", "out")
        )
        projected = linear(layer_norm(scope / "layer_norm1", rows, self.layer_norm_eps), *qkv)
        rows = linear(attend_fully(projected, heads), out, residual=rows)
        normed = layer_norm(scope / "layer_norm2", rows, self.layer_norm_eps)
        up = linear(normed, scope.matrix("mlp.fc1", inner, hidden, True), activation=ops.GELU)
        return linear(up, scope.matrix("mlp.fc2", hidden, inner, True), residual=rows)
