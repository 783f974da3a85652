"""Multi-token prediction: one more layer, which takes a last hidden state and the next token."""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from paddock.models.families.base.decoder import Decoder
from paddock.models.files.schema import Index
from paddock.models.graph import ops
from paddock.models.graph.graph import DraftHead, Graph, Node
from paddock.models.graph.layers import Scope, apply, columns, linear, side_by_side


class DraftNames(NamedTuple):
    """Within the model. {} is the number of its other layers."""

    layer: str
    token_norm: str
    hidden_norm: str
    # One matrix for both side by side; or one for the token, and one for each residual stream.
    joining: tuple[str, ...]
    last_norm: str

    @classmethod
    def within(cls, layer: str, last_norm: str, *joining: str) -> "DraftNames":
        matrices = tuple(f"{layer}.{name}" for name in joining or ["eh_proj"])
        return cls(layer, f"{layer}.enorm", f"{layer}.hnorm", matrices, f"{layer}.{last_norm}")


# As DeepSeek-V3 has it. GGUF files of any family are read into these.
AFTER_THE_LAYERS = DraftNames.within("layers.{}", "shared_head.norm")
GGUF_TENSORS = {
    **{f"nextn.{name}": (name,) for name in ("enorm", "hnorm", "eh_proj")},
    "nextn.shared_head_norm": ("shared_head.norm",),
}


class Drafting(Decoder):
    """Of several such layers, the first makes all guesses."""

    draft_names: ClassVar[DraftNames] = AFTER_THE_LAYERS
    # What makes the config's last layer one of the head's kind.
    draft_settings: ClassVar[dict[str, Any]] = {}

    mtp_num_hidden_layers: Index = 0

    def build_drafting(self, root: Scope) -> Graph | None:
        names, index = self._names(), self.num_hidden_layers
        is_there = bool(self.num_nextn_predict_layers or self.mtp_num_hidden_layers)
        if root.tensors:  # many checkpoints have been stripped of it
            is_there = f"model.{names.token_norm}.weight" in root
        if self.labels or not is_there:
            return None
        model, hidden, features, logits = self.forward(root)
        if logits is None:
            return None
        takes_streams = len(names.joining) > 1
        handed = hidden if takes_streams else features
        own = self.model_copy(update=self.draft_settings)
        hidden = own.draft_layer(model / names.layer, index, self._join(model, names, handed.width))
        last = own.draft_norm(model, names, hidden)
        guesses = self.score(root, last)
        assert guesses is not None
        graph = Graph.of(features, logits, self.encoder(model) if self.sees else None, handed)
        return replace(graph, head=DraftHead.of(guesses, hidden if takes_streams else last))

    def draft_layer(self, scope: Scope, index: int, hidden: Node) -> Node:
        return self.layer(scope, index, hidden)

    def draft_norm(self, model: Scope, names: DraftNames, hidden: Node) -> Node:
        return self.norm(model / names.last_norm, hidden)

    def norm_streams(self, scope: Scope, streams: Node) -> Node:
        """Each by itself, with the same gains."""
        size = self.hidden_size
        gains = replace(self.gains(scope, size), repeats=streams.width // size)
        return apply(ops.Norm((gains,), self.rms_norm_eps, size), streams)

    def _names(self) -> DraftNames:
        names, count = (
            AFTER_THE_LAYERS if self.is_gguf else self.draft_names,
            self.num_hidden_layers,
        )
        layer, token, hidden, last = (one.format(count) for one in (*names[:3], names.last_norm))
        joining = tuple(one.format(count) for one in names.joining)
        return DraftNames(layer, token, hidden, joining, last)

    def _join(self, model: Scope, names: DraftNames, width: int) -> Node:
        size, embedded = self.hidden_size, self.embed(self.table(model))
        room = Node(ops.Columns(((None, 0, width),)), width, (embedded,))
        token = self.norm(model / names.token_norm, embedded)
        hidden = self.norm_streams(model / names.hidden_norm, apply(ops.Overlay(), room))
        if len(names.joining) == 1:
            return linear(
                side_by_side(token, hidden), model.matrix(names.joining[0], size, 2 * size)
            )
        for_token, for_stream = (model.matrix(name, size, size) for name in names.joining)
        token = linear(token, for_token)
        streams = (columns(hidden, first, first + size) for first in range(0, width, size))
        return side_by_side(*(linear(one, for_stream, residual=token) for one in streams))
