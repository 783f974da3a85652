"""Manifold-constrained hyper-connections: the residual is several streams, which layers mix."""

from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from paddock.models.families.base.decoder import Decoder
from paddock.models.files.schema import Positive
from paddock.models.graph import layers, ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, apply, linear, rms_norm, side_by_side


class HyperConnections(Decoder):
    hc_mult: Annotated[int, Field(gt=0, le=16)] = 4
    hc_sinkhorn_iters: Annotated[int, Field(gt=0, le=1024)] = 20
    hc_eps: Positive = 1e-6
    swiglu_limit: Positive = 10

    def stack(self, model: Scope, hidden: Node) -> Node:
        return super().stack(model, side_by_side(*[hidden] * self.hc_mult))

    def gate_activation(self) -> ops.Activation:
        return ops.Activation("limited_silu", limit=self.swiglu_limit)

    def connect(
        self, scope: Scope, name: str, streams: Node, block: Callable[[Node], Node]
    ) -> Node:
        count, size = self.hc_mult, self.hidden_size
        shares = self.stream_shares(scope, name, streams, count * (2 + count))
        output = block(self.gather_streams(shares, streams))
        return Node(ops.Blend(size, count, first=count), streams.width, (shares, streams, output))

    def gather_streams(self, shares: Node, streams: Node) -> Node:
        return Node(ops.Blend(self.hidden_size, 1), self.hidden_size, (shares, streams))

    def stream_shares(self, scope: Scope, name: str, streams: Node, count: int) -> Node:
        normed = rms_norm(streams, layers.ones(streams.width), epsilon=self.rms_norm_eps)
        scores = linear(normed, scope.tensor(f"{name}fn", count, streams.width), role="exact")
        scales = scope.vector(f"{name}scale", 1 if count == self.hc_mult else 3)
        biases = scope.vector(f"{name}base", count)
        op = ops.StreamShares(self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps, scales, biases)
        return apply(op, scores)
