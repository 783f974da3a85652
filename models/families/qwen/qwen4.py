"""Qwen4's text model: Qwen3.5 with gated streams for a residual, and sparse attention over runs."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from paddock.models.families.base.decoder import FULL, Heads, Width
from paddock.models.families.base.draft_head import DraftNames
from paddock.models.families.base.rope_settings import Share
from paddock.models.families.deepseek.v32 import IndexHeads
from paddock.models.families.qwen.qwen3_5 import Qwen3_5, SharedExpert
from paddock.models.files.schema import Count, Unsupported
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import (
    Scope,
    apply,
    columns,
    linear,
    pointwise,
    rms_norm,
    side_by_side,
)


class Qwen4(Qwen3_5):
    gguf = None
    outer_keys = outer_tensors = ()
    norm_name = "hyper_connection_mixer.hc_norm"
    draft_names = Qwen3_5.draft_names._replace(
        joining=("mtp.fc_embedding", "mtp.fc_hidden"), last_norm="mtp"
    )

    num_key_value_heads: Heads | None = 2
    partial_rotary_factor: Share | None = None
    hc_count: Annotated[int, Field(gt=1, le=16)] = 4
    hc_lowrank: Width = 320
    indexer_n_heads: IndexHeads = 16
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Count = 256
    indexer_budget: Width = 2048
    indexer_compress_ratio: Width = 4
    output_gate_type: Literal["silu", "sigmoid"] = "silu"

    def stack(self, model: Scope, hidden: Node) -> Node:
        return super().stack(model, side_by_side(*[hidden] * self.hc_count))

    def layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        for name, block in ("attn", self.mix), ("mlp", self.feed_forward):
            own = scope / f"{name}_hyper_connection"
            normed, rows = self._read_streams(own, hidden)
            weight = own.matrix("block_inject_weight", self.hc_count, normed.width)
            shares = pointwise(
                "sigmoid", self._per_stream(linear(normed, weight, role="exact")), constant=2
            )
            op = ops.Blend(self.hidden_size, self.hc_count)
            hidden = pointwise(
                "add", hidden, Node(op, hidden.width, (shares, block(scope, index, rows, None)))
            )
        return hidden

    def last_norm(self, model: Scope, hidden: Node) -> Node:
        return self._read_streams(model / "hyper_connection_mixer", hidden)[1]

    def draft_norm(self, model: Scope, names: DraftNames, hidden: Node) -> Node:
        return self.last_norm(model / names.last_norm, hidden)

    def norm_streams(self, scope: Scope, streams: Node) -> Node:
        """Each has gains of its own."""
        gains = self.gains(scope, streams.width)
        return apply(ops.Norm((gains,), self.rms_norm_eps, self.hidden_size), streams)

    def is_recurrent(self, index: int) -> bool:
        if self.layer_types is None:
            return super().is_recurrent(index)
        kinds = "linear_attention", "indexed_attention", FULL
        return self.listed("layer_types", index, kinds) == kinds[0]

    def delta_gate(self) -> ops.PointwiseKind:
        return "silu_gate" if self.output_gate_type == "silu" else "sigmoid_gate"

    def attend(self, scope: Scope, index: int, rows: Node) -> Node:
        usual, run = self.cache(index), self.indexer_compress_ratio
        cache = ops.LatentLayer(usual.name, usual.head_size, usual.head_size, usual.heads)
        op = ops.LatentAttention(
            cache, usual.head_size**-0.5, scores_values=False, selects=True, run=run
        )
        qkv = self.project_heads(scope, index, rows, usual)
        mixed = layers.attend_by_entries(op, qkv, self._select(scope / "indexer", index, rows))
        return self.gate_heads(scope, rows, mixed)

    def _select(self, scope: Scope, index: int, rows: Node) -> Node:
        heads, size, run = self.indexer_n_heads, self.indexer_head_dim, self.indexer_compress_ratio
        if self.indexer_budget % run:
            raise ValueError("indexer_budget must be a multiple of indexer_compress_ratio")
        both = linear(rows, scope.matrix("index_qk_proj", (heads + 1) * size, rows.width))
        gains = replace(self.gains(scope / "q_layernorm", size), repeats=heads)
        queries = rms_norm(columns(both, 0, heads * size), gains, epsilon=self.rms_norm_eps)
        mean = ops.Summarize(ops.LatentLayer(f"{index} indexer's run", size, 0, window=run), run)
        keys = self.norm(
            scope / "k_layernorm", apply(mean, columns(both, heads * size, both.width))
        )
        rope = self.rope(index).with_width(self.rope(index).width(self.head_shape(index)[1]), size)
        keys = layers.rotary(keys, ops.Rotary(rope, 1, size, lag=run - 1))
        queries = layers.rotary(queries, ops.Rotary(rope, heads, size))
        op = ops.Select(ops.LatentLayer(f"{index} indexer", 0, size, rate=run))
        return Node(op, self.indexer_budget // run, (keys, queries))

    def _read_streams(self, scope: Scope, streams: Node) -> tuple[Node, Node]:
        """Each of them normed, and their gated mean."""
        normed, rank = self.norm_streams(scope / "hc_norm", streams), self.hc_lowrank
        narrow = self._per_stream(
            linear(normed, scope.matrix("input_mix_weight_down", rank, normed.width))
        )
        silu = pointwise("sigmoid_gate", narrow, narrow)
        gates = linear(silu, scope.matrix("input_mix_weight_up", normed.width, rank))
        return normed, layers.mean_of_streams(
            pointwise("sigmoid_gate", normed, gates), self.hc_count
        )

    def _per_stream(self, rows: Node) -> Node:
        return pointwise("scale", rows, constant=1 / self.hc_count)


class Qwen4Moe(Qwen4, SharedExpert):
    intermediate_size: Any = None
    indexer_n_heads: IndexHeads = 4
    norm_topk_prob: bool = True
    ple_layer_ids: Unsupported = None  # embeddings of n-grams

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        return self.mix_experts(scope / "mlp", rows, residual, self.norm_topk_prob)
