"""What all encoders share. A text is read in one step, so its layers take turns at one cache."""

from dataclasses import replace
from typing import ClassVar

from paddock.models.families.base.decoder import Decoder
from paddock.models.files.schema import Unsupported
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope

EXACT_GELU = ops.Activation("exact_gelu")
_ACTIVATIONS = {
    "gelu": EXACT_GELU,
    "gelu_new": ops.GELU,
    "gelu_pytorch_tanh": ops.GELU,
    "silu": ops.SILU,
}


class TextEncoder(Decoder):
    activation_names: ClassVar[tuple[str, ...]] = tuple(_ACTIVATIONS)

    is_decoder: Unsupported = None

    def gate_activation(self) -> ops.Activation:
        return _ACTIVATIONS[self.hidden_act or "gelu"]

    def cache(self, index: int) -> ops.KvLayer:
        return replace(super().cache(index), name="all")

    def attention(self, scope: Scope, cache: ops.KvLayer) -> ops.Attention:
        return replace(super().attention(scope, cache), mask="all")

    def score(self, root: Scope, features: Node) -> Node | None:
        return self.classify(root, features) if self.labels else None

    def classify(self, root: Scope, features: Node) -> Node:
        """Only the first token's logits are used."""
        raise NotImplementedError
