"""GLM-5-Next's text model: hyper-connections around Kimi's delta rule in most layers, and sparse
latent attention over runs of positions in the others.
"""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from paddock.models.families.base.decoder import FULL, Heads
from paddock.models.families.base.hyper_connections import HyperConnections
from paddock.models.families.base.mamba import decay_rates
from paddock.models.families.deepseek.v3 import Rank
from paddock.models.families.glm.glm_moe_dsa import GlmMoeDsa
from paddock.models.files.schema import Count, Schema
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, apply, linear, pointwise, rms_norm, side_by_side

_DENSE_LAYERS = 3


class _Linear(Schema):
    head_dim: Count = 0
    num_heads: Heads = 0
    short_conv_kernel_size: Annotated[int, Field(ge=2, le=64)] = 0
    gate_lower_bound: Annotated[float, Field(lt=0, gt=-1e30)] = 0
    safe_gate: Literal[True] = True


class Glm5Next(GlmMoeDsa, HyperConnections):
    renamed_in_memory: ClassVar = {".forget_gate.": "."}
    gguf = None

    q_lora_rank: Rank | None = 1536
    qk_nope_head_dim: Rank = 256
    qk_rope_head_dim: Literal[0] = 0
    index_kpool: Count = 16
    index_kpool_always_select_tail: Literal[True] = True
    linear_head_dim: Annotated[int, Field(gt=0, le=512)] = 128
    linear_num_heads: Heads = 64
    linear_conv_kernel_dim: Annotated[int, Field(ge=2, le=64)] = 4
    linear_lower_bound: Annotated[float, Field(lt=0, gt=-1e30)] | None = -5
    linear_attn_config: _Linear | None = None

    def layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        def mix(rows: Node) -> Node:
            return self.mix(scope, index, self.norm(scope / "input_layernorm", rows), None)

        def feed_forward(rows: Node) -> Node:
            normed = self.norm(scope / "post_attention_layernorm", rows)
            return self.feed_forward(scope, index, normed, None)

        hidden = self.connect(scope, "hc_attn_", hidden, mix)
        return self.connect(scope, "hc_ffn_", hidden, feed_forward)

    def draft_layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        """It has one residual stream, sparse attention and experts."""
        hidden = super().mix(scope, index, self.norm(scope / "input_layernorm", hidden), hidden)
        normed = self.norm(scope / "post_attention_layernorm", hidden)
        return self.feed_forward(scope, max(index, _DENSE_LAYERS), normed, hidden)

    def last_norm(self, model: Scope, hidden: Node) -> Node:
        return super().last_norm(model, layers.mean_of_streams(hidden, self.hc_mult))

    def mix(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        is_recurrent = index % 4 != 3
        if self.layer_types is not None:
            kinds = "linear_attention", "indexed_attention", FULL
            is_recurrent = self.listed("layer_types", index, kinds) == kinds[0]
        if not is_recurrent:
            return super().mix(scope, index, rows, residual)
        mixed = self._delta_net(scope := scope / "self_attn", rows)
        return linear(mixed, scope.matrix("o_proj", rows.width, mixed.width), residual=residual)

    def is_sparse(self, index: int) -> bool:
        return index >= _DENSE_LAYERS if self.mlp_layer_types is None else super().is_sparse(index)

    def norm_latent(self, scope: Scope, rows: Node, size: int) -> Node:
        return rms_norm(rows, scope.vector("weight", size), epsilon=self.rms_norm_eps)

    def index_keys(self, scope: Scope, index: int, rows: Node, keys: Node) -> tuple[Node, int]:
        run, size = self.index_kpool, keys.width
        if self.index_topk % run:
            raise ValueError("index_topk must be a multiple of index_kpool")
        gates = linear(rows, scope.tensor("index_kpool_compress_gate", size, rows.width))
        cache = ops.LatentLayer(f"{index} indexer's run", size, size, window=run)
        op = ops.Summarize(cache, run, scope.tensor("index_kpool_compress_ape", run, size))
        return Node(op, size, (side_by_side(keys, gates),)), run

    def _delta_net(self, scope: Scope, rows: Node) -> Node:
        own = self.linear_attn_config or _Linear()
        heads, size = own.num_heads or self.linear_num_heads, own.head_dim or self.linear_head_dim
        length = own.short_conv_kernel_size or self.linear_conv_kernel_dim
        floor = (
            own.gate_lower_bound or self.linear_lower_bound or -5 * bool(self.linear_attn_config)
        )
        if not floor:
            raise ValueError("a delta rule without linear_lower_bound is not supported")
        width, hidden = heads * size, rows.width

        def low_rank(name: str) -> Node:
            narrow = linear(rows, scope.matrix(f"{name}_a_proj", size, hidden))
            return linear(narrow, scope.matrix(f"{name}_b_proj", width, size))

        qkv = linear(rows, *(scope.matrix(f"{letter}_proj", width, hidden) for letter in "qkv"))
        taps = tuple(scope.tensor(f"{letter}_conv1d.weight", width, 1, length) for letter in "qkv")
        writes = linear(rows, scope.matrix("b_proj", heads, hidden), role="exact")
        shape = ops.DeltaHeads(heads, size, heads, size, decay_floor=floor)
        rule = ops.DeltaRule(
            shape, decay_rates(scope, heads, False), scope.vector("dt_bias", width)
        )
        inputs = apply(ops.Convolution(taps), qkv), side_by_side(writes, low_rank("f"))
        gains = replace(scope.vector("o_norm.weight", size), repeats=heads)
        normed = rms_norm(Node(rule, width, inputs), gains, epsilon=self.rms_norm_eps)
        return pointwise("sigmoid_gate", normed, low_rank("g"))
