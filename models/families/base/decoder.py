"""An embedding, pre-norm layers of attention and a gated network, a norm and an output layer.

A family is a subclass. Its fields are config.json's, with the defaults that transformers leaves out
of some, and its methods are what it does differently. What we cannot run exactly raises ValueError.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AliasChoices, Field, model_validator

from paddock.models.families.base.gguf_names import (
    GgufConfig,
    GgufNames,
    GgufShapes,
    ProjectorNames,
)
from paddock.models.families.base.rope_settings import RopeSettings, Share, Theta
from paddock.models.files.held import AnyPath
from paddock.models.files.schema import Count, Index, Positive, Schema, Unsupported
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Encoder, Graph, Node
from paddock.models.graph.layers import Scope, linear
from paddock.models.graph.ops import Rope
from paddock.models.graph.weights import Rearranged, Vector, Weight

if TYPE_CHECKING:
    from paddock.models.images.tiling import Tiler

_Kind = TypeVar("_Kind")

MAX_HEAD_SIZE = 512
FULL, SLIDING = "full_attention", "sliding_attention"
# Far above any model's. They keep a graph small, whatever a config says.
Layers = Annotated[int, Field(gt=0, le=1024)]
Heads = Annotated[int, Field(gt=0, le=1024)]
Width = Annotated[int, Field(gt=0, le=2**19)]
Experts = Annotated[
    int,
    Field(
        gt=0,
        le=4096,
        validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts"),
    ),
]


class Decoder(Schema):
    gguf: ClassVar[GgufNames | None] = None
    projector: ClassVar[ProjectorNames | None] = None
    embedding_name: ClassVar[str] = "embed_tokens"
    layers_name: ClassVar[str] = "layers"
    norm_name: ClassVar[str] = "norm"
    # Where checkpoints differ: parts of tensors' names, and what the layers call them.
    renamed: ClassVar[Mapping[str, str]] = {}
    # Likewise for names that transformers has only in memory, and so in adapters. In order.
    renamed_in_memory: ClassVar[Mapping[str, str]] = {}
    # Where config.json has a text_config: the keys beside it, and the tensors that let it see.
    outer_keys: ClassVar[tuple[str, ...]] = ()
    outer_tensors: ClassVar[tuple[str, ...]] = ()
    activation: ClassVar[ops.Activation] = ops.SILU
    activation_names: ClassVar[tuple[str, ...]] = ("silu", "swish")
    norms_heads: ClassVar[bool] = False  # of queries and keys
    interleaves_rope: ClassVar[bool] = False
    # Elsewhere transformers ignores partial_rotary_factor, so its meaning is not certain.
    turns_part_of_heads: ClassVar[bool] = False

    # Paddock's own.
    architecture: str = ""
    labels: int = 0  # a classifier has these outputs in place of a vocabulary
    sees: bool = False  # its tower is there, and is wanted
    is_gguf: bool = False  # llama.cpp's converter changes some weights

    vocab_size: Count
    hidden_size: Width
    intermediate_size: Count
    num_hidden_layers: Layers
    num_nextn_predict_layers: Index = 0  # a draft head may follow the layers
    num_attention_heads: Heads
    num_key_value_heads: Heads | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool | None = False
    attention_bias: bool = False
    hidden_act: str = Field("", validation_alias=AliasChoices("hidden_activation", "hidden_act"))
    layer_types: list[str] | None = None
    sliding_window: Index | None = None
    rope_theta: Theta = 1e4
    # transformers 5 writes the second; earlier versions wrote the first, and rope_theta.
    rope_scaling: dict[str, Any] = Field(default_factory=dict)
    rope_parameters: dict[str, Any] = Field(default_factory=dict)
    partial_rotary_factor: Share | None = None
    original_max_position_embeddings: Count | None = None
    is_causal: bool = True
    use_bidirectional_attention: Any = None
    rope_interleaved: Unsupported = None
    attn_logit_softcapping: Unsupported = None
    mlp_bias: Unsupported = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_act not in ("", *self.activation_names):
            raise ValueError(f"the activation {self.hidden_act!r} is not supported")
        if self.use_bidirectional_attention and self.use_bidirectional_attention != "vision":
            raise ValueError("use_bidirectional_attention is not supported")
        if not self.is_causal:
            raise ValueError("attention that is not causal (is_causal) is not supported")
        return self

    @property
    def positions(self) -> int:
        return self.max_position_embeddings

    @classmethod
    def from_gguf(cls, config: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        """What to change in a file's settings, beyond their names."""
        return {}

    @classmethod
    def from_projector(cls, settings: GgufConfig, tensors: GgufShapes) -> GgufConfig:
        """What an mmproj file adds to a config. Its settings have lost their prefix."""
        return {}

    def stored_as(self, name: str) -> list[Rearranged]:
        """Where llama.cpp's converter has cut or reordered a matrix, an adapter must follow."""
        return [Rearranged(name)]

    def build(self, root: Scope) -> Graph:
        model, _, features, logits = self.forward(root)
        return Graph.of(features, logits, self.encoder(model) if self.sees else None)

    def build_drafting(self, root: Scope) -> Graph | None:
        """The same with the model's draft head, if it has one."""
        return None

    def forward(self, root: Scope) -> tuple[Scope, Node, Node, Node | None]:
        """The model's scope, its last hidden state before and after the norm, and its logits."""
        embedded = self.embed(self.table(model := root / "model"))
        hidden = self.stack(model, Node(ops.Overlay(), embedded.width, (embedded,)))
        features = self.last_norm(model, hidden)
        return model, hidden, features, self.score(root, features)

    def table(self, model: Scope) -> Weight:
        return model.matrix(self.embedding_name, self.vocab_size, self.hidden_size)

    def score(self, root: Scope, features: Node) -> Node | None:
        if self.labels:
            scores = root.matrix("score", self.labels, self.hidden_size)
            return linear(features, scores, role="exact")
        if self.tie_word_embeddings:
            return self.logits(features, self.table(root / "model"))
        if "lm_head.weight" in root or not root.tensors:
            return self.logits(features, root.matrix("lm_head", self.vocab_size, self.hidden_size))
        return None  # an embedding model may have none

    def embed(self, table: Weight) -> Node:
        """As transformers' `inputs_embeds` would have them."""
        return layers.embed(table)

    def stack(self, model: Scope, hidden: Node) -> Node:
        for index in range(self.num_hidden_layers):
            hidden = self.layer(model / self.layers_name / index, index, hidden)
        return hidden

    def layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        hidden = self.mix(scope, index, self.norm(scope / "input_layernorm", hidden), hidden)
        normed = self.norm(scope / "post_attention_layernorm", hidden)
        return self.feed_forward(scope, index, normed, hidden)

    def last_norm(self, model: Scope, hidden: Node) -> Node:
        return self.norm(model / self.norm_name, hidden)

    def logits(self, features: Node, table: Weight) -> Node:
        return linear(features, table, role="vocabulary")

    def encoder(self, model: Scope) -> Encoder | None:
        """Without one, a model that could see is served for text alone."""
        return None

    def tiler(self, folder: AnyPath) -> "Tiler | None":
        return self.read_tiler(folder) if self.sees else None

    def read_tiler(self, folder: AnyPath) -> "Tiler | None":
        return None

    def gains(self, scope: Scope, size: int) -> Vector:
        return scope.vector("weight", size)

    def norm(self, scope: Scope, rows: Node) -> Node:
        return layers.rms_norm(rows, self.gains(scope, rows.width), epsilon=self.rms_norm_eps)

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        return self.gated_network(scope / "mlp", rows, self.intermediate_size, residual)

    def gated_network(self, scope: Scope, rows: Node, size: int, residual: Node | None) -> Node:
        gate, up, down = self.network_weights(scope, rows.width, size)
        inner = layers.gated_linear(rows, gate, up, self.gate_activation())
        return linear(inner, down, residual=residual)

    def network_weights(self, scope: Scope, hidden: int, size: int) -> Sequence[Weight]:
        biased = bool(self.mlp_bias)
        gate, up = (scope.matrix(f"{one}_proj", size, hidden, biased) for one in ("gate", "up"))
        return gate, up, scope.matrix("down_proj", hidden, size, biased)

    def gate_activation(self) -> ops.Activation:
        return self.activation

    def mix(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        """All of a layer that looks at other tokens."""
        mixed = self.attend(scope := scope / "self_attn", index, rows)
        return linear(
            mixed, self.projection(scope, "o", rows.width, mixed.width), residual=residual
        )

    def projection(self, scope: Scope, letter: str, outputs: int, inputs: int) -> Weight:
        return scope.matrix(f"{letter}_proj", outputs, inputs, self.attention_bias)

    def attend(self, scope: Scope, index: int, rows: Node) -> Node:
        cache = self.cache(index)
        qkv = self.project_heads(scope, index, rows, cache)
        return Node(
            self.attention(scope, cache), self.num_attention_heads * cache.head_size, (qkv,)
        )

    def project_heads(self, scope: Scope, index: int, rows: Node, cache: ops.KvLayer) -> Node:
        """Queries, keys and values, as attention takes them."""
        heads, size = self.num_attention_heads, cache.head_size
        kv_heads = cache.heads * (cache.name == str(index))
        counts = {"q": heads, "k": kv_heads, "v": kv_heads} if kv_heads else {"q": heads}
        parts = [self.projection(scope, one, n * size, rows.width) for one, n in counts.items()]
        qkv = self.norm_heads(
            scope, index, linear(rows, *self.arrange_heads(parts, cache)), kv_heads
        )
        return self.turn(index, qkv, heads + kv_heads, size)

    def norm_heads(self, scope: Scope, index: int, qkv: Node, kv_heads: int) -> Node:
        if not self.norms_heads:
            return qkv
        gains = self.head_gains(scope, self.head_shape(index)[1], kv_heads)
        return layers.rms_norm(qkv, *gains, epsilon=self.rms_norm_eps)

    def turn(self, index: int, rows: Node, heads: int, size: int) -> Node:
        rope = self.rope(index)
        if rope.share != 1 and rope.kind != "proportional" and not self.turns_part_of_heads:
            raise ValueError("partial_rotary_factor is not supported")
        return layers.rotary(rows, ops.Rotary(rope, heads, size, 0, self.interleaves_rope))

    def arrange_heads(self, parts: list[Weight], cache: ops.KvLayer) -> list[Weight]:
        """The matrices of queries, keys and values, given those with the usual names."""
        return parts

    def head_gains(self, scope: Scope, size: int, kv_heads: int) -> list[Vector]:
        counts = {"q_norm": self.num_attention_heads, "k_norm": kv_heads}
        return [replace(self.gains(scope / one, size), repeats=n) for one, n in counts.items() if n]

    def attention(self, scope: Scope, cache: ops.KvLayer) -> ops.Attention:
        return ops.Attention(cache, cache.head_size**-0.5)

    def cache(self, index: int) -> ops.KvLayer:
        """The keys and values that a layer reads. They are named after the layer that has them."""
        kv_heads, size = self.head_shape(index)
        if (heads := self.num_attention_heads) % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
        if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
            raise ValueError(f"the head size must be even and at most {MAX_HEAD_SIZE}: {size}")
        if (slides := self.slides(index)) and not self.sliding_window:
            raise ValueError("sliding_window is missing")
        return ops.KvLayer(str(index), kv_heads, size, slides * (self.sliding_window or 0))

    def head_shape(self, index: int) -> tuple[int, int]:
        """The key-value heads, and the size of each."""
        heads = self.num_attention_heads
        return self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads

    def slides(self, index: int) -> bool:
        return False

    def is_of_type(self, index: int, special: str, otherwise: bool) -> bool:
        """By layer_types, which may list that type and full attention, if the config has it."""
        if self.layer_types is None:
            return otherwise
        return self.listed("layer_types", index, (FULL, special)) == special

    def listed(self, key: str, index: int, allowed: Collection[_Kind]) -> _Kind:
        """A layer's entry in one of the config's lists."""
        if len(kinds := getattr(self, key)) != self.num_hidden_layers:
            raise ValueError(f"{key} must list {self.num_hidden_layers} types")
        kind: _Kind = kinds[index]
        if kind not in allowed:
            raise ValueError(f"the layer type {kind!r} is not supported")
        return kind

    def rope_settings(self) -> RopeSettings:
        return RopeSettings.model_validate(self.rope_scaling or self.rope_parameters)

    def grow_queries(self, queries: Node, width: int) -> Node:
        """As Mistral's newer models do, past their original context."""
        settings = self.rope_settings()
        if not settings.llama_4_scaling_beta:
            return queries
        period = settings.original_max_position_embeddings or self.max_position_embeddings
        return layers.apply(
            ops.PositionScale(width, settings.llama_4_scaling_beta, period), queries
        )

    def rope(self, index: int) -> Rope:
        if SLIDING in (stored := self.rope_scaling or self.rope_parameters):
            raise ValueError("rope_parameters for each type of layer are not supported here")
        return self.read_rope(stored, self.rope_theta)

    def read_rope(self, stored: Any, theta: float) -> Rope:
        return RopeSettings.model_validate(stored).to_rope(
            theta,
            self.partial_rotary_factor or 1,
            self.max_position_embeddings,
            self.original_max_position_embeddings,
        )


@functools.lru_cache(8)
def parts_of_heads(heads: int, size: int, first: int, end: int) -> tuple[int, ...]:
    """For a matrix that is stored head by head: some rows of each."""
    return tuple(head * size + row for head in range(heads) for row in range(first, end))
