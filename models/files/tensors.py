"""Where each tensor lies in a checkpoint's files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from paddock.contract.errors import PaddockError
from paddock.models.files.held import HeldPath
from paddock.models.files.quantized.scheme import Quantization
from paddock.models.files.stored import FLOAT_FORMATS, StoredTensor
from paddock.models.graph.weights import Weight

# Where transformers may put a language model. Whichever it is, we call it "model.".
_PREFIXES = (
    "model.language_model.",
    "model.text_model.",
    "language_model.model.",
    "model.",
    "transformer.",
    "backbone.",
    *("bert.", "roberta.", "mpnet."),
    "",
)
_HEADS = "lm_head.", "score.", "classifier."
_NOWHERE = HeldPath(Path(), {})


class Claims(NamedTuple):
    """What a config says of tensors that are not at hand."""

    floats: str
    scheme: Quantization | None


class TensorIndex:
    def __init__(
        self,
        tensors: dict[str, StoredTensor],
        folder: HeldPath = _NOWHERE,
        claims: Claims | None = None,
    ) -> None:
        self._tensors, self.claims = tensors, claims
        self.is_gguf = folder.is_derived
        # As errors name them.
        self._place = folder.origin
        self._settings = "the header" if folder.is_derived else "config.json"

    def __bool__(self) -> bool:
        return self._place != _NOWHERE.origin

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise PaddockError(f"the checkpoint in {self._place} has no tensor {name}")
        return self._tensors[name]

    def find(
        self, name: str, *shape: int, formats: tuple[str, ...] = FLOAT_FORMATS
    ) -> StoredTensor:
        tensor = self[name]
        if tensor.shape != shape:
            raise PaddockError(
                f"{tensor.file}: {name} has the shape {list(tensor.shape)}, "
                f"but {self._settings} calls for {list(shape)}"
            )
        if tensor.format not in formats and not (tensor.is_quantized and len(shape) > 1):
            raise PaddockError(f"{tensor.file}: {name} is {tensor.format}, which is not supported")
        return tensor

    def matrix(self, weight: Weight, expert: int = 0) -> StoredTensor:
        """What a graph means by it. One that is cut is not transposed yet."""
        tensor = self[weight.name.format(expert)]
        if weight.bias:
            tensor = replace(tensor, bias=self[weight.bias.name.format(expert)])
        if weight.is_cut:
            return tensor.take(weight.run(expert))
        if weight.is_transposed:
            tensor = tensor.transposed()
        if weight.is_stack:
            tensor = tensor.item(expert)
        if weight.rows:
            tensor = tensor.take(weight.rows)
        return replace(tensor, shape=(tensor.shape[0], weight.inputs))

    def tie(self, embedding_name: str) -> bool:
        """Whether the embedding is the output layer too. As in transformers, the tensors decide.

        Either may stand for both, and two that differ stay apart whatever the config says.
        """
        if (head := self._tensors.get("lm_head.weight")) is None:
            return True
        embedding = self._tensors.setdefault(embedding_name, head)
        return embedding is head or embedding.has_values_of(head)

    def count_layers(self, prefix: str, wanted: int, spare: int) -> None:
        """The `spare` ones of a draft head may follow."""
        names = (name.removeprefix(prefix) for name in self._tensors if name.startswith(prefix))
        if (
            not wanted
            <= (held := len({name.partition(".")[0] for name in names}))
            <= wanted + spare
        ):
            raise PaddockError(
                f"the checkpoint in {self._place} has {held:,} layers, "
                f"but {self._settings} calls for {wanted:,}"
            )


def language_model(
    tensors: Mapping[str, StoredTensor], marks: tuple[str, ...], others: tuple[str, ...]
) -> dict[str, StoredTensor]:
    """The part that has one of the `marks`, its heads, and what starts like the `others`."""
    found = (one for mark in marks for one in _PREFIXES if one + mark in tensors)
    prefix = next(found, "model.")
    named = ((_our_name(name, prefix, others), tensor) for name, tensor in tensors.items())
    return {name: tensor for name, tensor in named if name}


def possible_names(name: str, others: tuple[str, ...]) -> list[str]:
    """Ours for a tensor that comes without the rest of its model."""
    return list(filter(None, (_our_name(name, prefix, others) for prefix in _PREFIXES)))


def _our_name(name: str, prefix: str, others: tuple[str, ...]) -> str | None:
    if (head := name.removeprefix("language_model.")).startswith(_HEADS):
        return head
    if name.startswith("head."):
        return f"lm_{name}"
    if (inner := name.removeprefix("model.")).startswith(("mtp.", *others)):
        return f"model.{inner}"
    return "model." + name.removeprefix(prefix) if name.startswith(prefix) else None
