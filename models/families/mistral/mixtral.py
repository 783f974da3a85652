"""Mixtral: Mistral, with a mixture of experts in place of each gated network."""

from paddock.models.families.base.decoder import Experts
from paddock.models.families.base.gguf_names import GgufNames, expert_names
from paddock.models.families.base.rope_settings import Theta
from paddock.models.families.mistral.mistral import Mistral
from paddock.models.files.schema import Count, Index, Positive
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope

_MOE = "block_sparse_moe"
_GATE_UP_DOWN = "w1", "w3", "w2"
TENSORS = expert_names(f"{_MOE}.gate", *(f"{_MOE}.experts.{{}}.{w}" for w in _GATE_UP_DOWN))


class Mixtral(Mistral):
    gguf = GgufNames("llama", tensors=TENSORS, marked_by="expert_count", interleaves_heads=True)

    sliding_window: Index | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 1e6
    num_experts: Experts = 8
    num_experts_per_tok: Count = 2

    def feed_forward(self, scope: Scope, index: int, rows: Node, residual: Node | None) -> Node:
        # transformers 5 can save it under the names that it has in memory.
        scope /= "mlp" if "mlp.gate.weight" in scope else _MOE
        count, hidden, inner = self.num_experts, rows.width, self.intermediate_size
        matrices = layers.experts(scope / "experts", count, hidden, inner, _GATE_UP_DOWN)
        scores = layers.linear(rows, scope.matrix("gate", count, hidden), role="exact")
        op = ops.Mixture(*matrices, self.routing(scope))
        return layers.mixture(rows, scores, op, residual)

    def routing(self, scope: Scope) -> ops.Routing:
        return ops.Routing(self.num_experts_per_tok)
