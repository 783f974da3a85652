"""DeepSeek-V4: hyper-connections, and attention over a short window and summaries of the rest.

Tensors have the names of DeepSeek's own code, as in its checkpoints.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from paddock.models.families.base.decoder import (
    SLIDING,
    Experts,
    Heads,
    Width,
)
from paddock.models.families.base.draft_head import Drafting, DraftNames
from paddock.models.families.base.hyper_connections import HyperConnections
from paddock.models.families.base.rope_settings import Theta
from paddock.models.families.deepseek.v3 import Rank
from paddock.models.families.deepseek.v32 import IndexHeads
from paddock.models.files.schema import Count, Index, Positive, Schema
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, columns, linear, rms_norm, side_by_side
from paddock.models.graph.weights import Weight

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_BY_RATIO = {0: SLIDING, 4: _SPARSE, 128: _HEAVY}


class _Rates(Schema):
    compressed_sparse_attention: Width = 4
    heavily_compressed_attention: Width = 128


class DeepseekV4(HyperConnections, Drafting):
    embedding_name = "embed"
    # As transformers saves it.
    renamed: ClassVar = {
        "embed_tokens.": "embed.",
        "hc_head.hc_": "hc_head_",
        ".attn.norm.": ".attn.kv_norm.",
    }
    renamed_in_memory: ClassVar = {
        ".self_attn.": ".attn.",
        ".mlp.": ".ffn.",
        ".compressor.indexer.kv_proj.": ".indexer.compressor.wkv.",
        ".compressor.indexer.gate_proj.": ".indexer.compressor.wgate.",
        ".compressor.indexer.": ".indexer.",
        ".scorer.": ".",
        ".compressor.gate_proj.": ".compressor.wgate.",
        ".kv_proj.": ".wkv.",
        **{f".{x}_{y}_proj.": f".w{x}_{y}." for x in "qo" for y in "ab"},
        **{f".{x}_proj.": f".w{n}." for x, n in (("gate", 1), ("down", 2), ("up", 3))},
    }
    draft_names = DraftNames.within("mtp.0", "norm", "e_proj", "h_proj")
    draft_settings: ClassVar = {"mlp_layer_types": None, "num_hash_layers": 0}

    intermediate_size: Any = None
    num_nextn_predict_layers: Index = 1
    num_key_value_heads: Literal[1] = 1
    head_dim: Rank = 512
    q_lora_rank: Rank = 1024
    qk_rope_head_dim: Count = 0
    o_groups: Heads = 8
    o_lora_rank: Rank = 1024
    sliding_window: Count = 128
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    compress_rates: _Rates = _Rates()
    compress_rope_theta: Theta = 160000
    index_n_heads: IndexHeads = 64
    index_head_dim: Rank = 128
    index_topk: Width = 512
    num_experts: Experts
    num_experts_per_tok: Count = 6
    moe_intermediate_size: Count
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    routed_scaling_factor: Positive = 1.5
    num_hash_layers: Index = 3
    mlp_layer_types: list[str] | None = None

    def layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        def mix(rows: Node) -> Node:
            return self._attend(scope / "attn", index, self.norm(scope / "attn_norm", rows))

        def feed_forward(rows: Node) -> Node:
            return self._mix_experts(scope / "ffn", index, self.norm(scope / "ffn_norm", rows))

        hidden = self.connect(scope, "hc_attn_", hidden, mix)
        return self.connect(scope, "hc_ffn_", hidden, feed_forward)

    def last_norm(self, model: Scope, hidden: Node) -> Node:
        shares = self.stream_shares(model, "hc_head_", hidden, self.hc_mult)
        return super().last_norm(model, self.gather_streams(shares, hidden))

    def draft_norm(self, model: Scope, names: DraftNames, hidden: Node) -> Node:
        return self.last_norm(model / names.layer, hidden)

    def network_weights(self, scope: Scope, hidden: int, size: int) -> Sequence[Weight]:
        gate, up = (scope.matrix(name, size, hidden) for name in ("w1", "w3"))
        return gate, up, scope.matrix("w2", hidden, size)

    def _mix_experts(self, scope: Scope, index: int, rows: Node) -> Node:
        count, inner, active = (
            self.num_experts,
            self.moe_intermediate_size,
            self.num_experts_per_tok,
        )
        is_hashed = index < self.num_hash_layers
        if self.mlp_layer_types is not None:
            is_hashed = self.listed("mlp_layer_types", index, ("hash_moe", "moe")) == "hash_moe"
        scores = linear(rows, scope.matrix("gate", count, rows.width), role="exact")
        if is_hashed:
            table = scope.tensor("gate.tid2eid", self.vocab_size, active)
            scores = side_by_side(scores, Node(ops.Lookup(table), active))
        routing = ops.Routing(
            active,
            scoring="sqrt_softplus",
            scales=layers.ones(count, value=self.routed_scaling_factor),
            biases=None if is_hashed else scope.vector("gate.bias", count),
            is_given=is_hashed,
        )
        matrices = layers.experts(scope / "experts", count, rows.width, inner, ("w1", "w3", "w2"))
        shared = self.gated_network(scope / "shared_experts", rows, inner, None)
        return layers.mixture(
            rows, scores, ops.Mixture(*matrices, routing, self.gate_activation()), shared
        )

    def _attend(self, scope: Scope, index: int, rows: Node) -> Node:
        heads, size, kind = self.num_attention_heads, self.head_dim, self._kind(index)
        both = linear(
            rows,
            scope.matrix("wkv", size, rows.width),
            scope.matrix("wq_a", self.q_lora_rank, rows.width),
        )
        entries = self._turn(kind, self.norm(scope / "kv_norm", columns(both, 0, size)), size)
        source = self.norm(scope / "q_norm", columns(both, size, both.width))
        queries = linear(source, scope.matrix("wq_b", heads * size, source.width))
        queries = rms_norm(queries, layers.ones(size, heads), epsilon=self.rms_norm_eps)
        cache = ops.LatentLayer(str(index), size, 0, window=self.sliding_window)
        op = ops.LatentAttention(cache, size**-0.5, sinks=scope.vector("attn_sink", heads))
        summaries = selected = None
        if kind != SLIDING:
            summaries = self._summarize(scope / "compressor", kind, rows, size)
            op = replace(
                op, summaries=ops.LatentLayer(f"{index} summaries", size, 0, rate=self._rate(kind))
            )
        if kind == _SPARSE:
            selected, op = self._select(scope / "indexer", rows, source), replace(op, selects=True)
        inputs = layers.given(entries, self._turn(kind, queries, size), summaries, selected)
        # The values were turned with the keys, since they are the same.
        mixed = self._turn(kind, Node(op, heads * size, inputs), size, is_inverse=True)
        if mixed.width % self.o_groups:
            raise ValueError(f"{heads} heads do not make {self.o_groups} o_groups")
        narrowing = scope.matrix(
            "wo_a", self.o_groups * self.o_lora_rank, mixed.width // self.o_groups
        )
        mixed = layers.grouped_linear(mixed, narrowing.cut(self.o_groups))
        return linear(mixed, scope.matrix("wo_b", rows.width, mixed.width))

    def _summarize(self, scope: Scope, kind: str, rows: Node, size: int) -> Node:
        """In sparse layers, a summary takes in the run before its own too."""
        rate, runs = self._rate(kind), 1 + (kind == _SPARSE)
        inputs = linear(
            rows, *(scope.matrix(name, runs * size, rows.width) for name in ("wkv", "wgate"))
        )
        cache = ops.LatentLayer(scope.prefix, runs * size, runs * size, window=runs * rate)
        op = ops.Summarize(cache, rate, scope.tensor("ape", rate, runs * size))
        return self._turn(
            kind, self.norm(scope / "norm", Node(op, size, (inputs,))), size, lag=rate - 1
        )

    def _select(self, scope: Scope, rows: Node, source: Node) -> Node:
        heads, size = self.index_n_heads, self.index_head_dim
        inputs = (
            self._summarize(scope / "compressor", _SPARSE, rows, size),
            self._turn(
                _SPARSE, linear(source, scope.matrix("wq_b", heads * size, source.width)), size
            ),
            linear(rows, scope.matrix("weights_proj", heads, rows.width), role="exact"),
        )
        op = ops.Select(ops.LatentLayer(scope.prefix, 0, size, rate=self._rate(_SPARSE)))
        return Node(op, self.index_topk, inputs)

    def _turn(
        self, kind: str, rows: Node, size: int, is_inverse: bool = False, lag: int = 0
    ) -> Node:
        """The end of each head."""
        turning = self.qk_rope_head_dim or int(
            self.head_dim * (self.partial_rotary_factor or 1 / 8)
        )
        if turning > size:
            raise ValueError(f"the rope does not fit a head of {size}")
        stored = self.rope_scaling or self.rope_parameters
        if "main" in stored:
            stored = stored.get("main" if kind == SLIDING else "compress") or {}
        elif kind == SLIDING:
            stored = {}
        else:
            stored = {"attention_factor": 1} | stored | {"rope_theta": self.compress_rope_theta}
        rope = replace(self.read_rope(stored, self.rope_theta), share=1)
        op = ops.Rotary(rope, rows.width // size, size, size - turning, True, is_inverse, lag)
        return layers.rotary(rows, op)

    def _kind(self, index: int) -> str:
        if index == self.num_hidden_layers:  # the draft head
            return SLIDING
        if self.layer_types is not None:
            return self.listed("layer_types", index, _BY_RATIO.values())
        if self.compress_ratios is None:
            return _SPARSE if index > 2 and index % 2 else _HEAVY
        if index >= len(self.compress_ratios):
            raise ValueError(f"compress_ratios must list {self.num_hidden_layers} layers")
        return _BY_RATIO[self.compress_ratios[index]]

    def _rate(self, kind: str) -> int:
        return int(getattr(self.compress_rates, kind))
