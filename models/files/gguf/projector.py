"""An mmproj file: the tower and the connector that let a GGUF model see."""

import re
from dataclasses import replace
from typing import Any

from paddock.models.families.base.decoder import Decoder
from paddock.models.files.gguf.header import Header
from paddock.models.files.stored import StoredTensor
from paddock.models.graph.weights import Weight
from paddock.models.model import Model

_PREFIX = "clip.vision."
_NUMBER = re.compile(r"(?<=^v\.blk\.)\d+|(?<=^v\.deepstack\.)\d+")
_AUDIO = "a.", "mm.a."


def fits(projector: Header, header: Header, config: Decoder) -> bool:
    """A folder may hold several models."""
    values = projector.values
    kind = values.get(f"{_PREFIX}projector_type") or values.get("clip.projector_type")
    names = [
        re.sub(r"\W|_", "", str(one.values.get("general.basename", ""))).lower()
        for one in (projector, header)
    ]
    return (
        config.projector is not None
        and (kind, values.get(f"{_PREFIX}projection_dim"))
        == (config.projector.kind, config.hidden_size)
        and (names[0] == names[1] or not all(names))
    )


def make_settings(projector: Header, family: type[Decoder]) -> dict[str, Any]:
    """For config.json, and for the preprocessor's file."""
    own = {key.removeprefix(_PREFIX): one for key, one in projector.values.items()}
    shapes = {name: tensor.shape for name, tensor in projector.tensors.items()}
    try:
        added = family.from_projector(own, shapes)
    except (LookupError, TypeError, ArithmeticError) as error:
        raise projector.error(f"a setting is missing, or of the wrong type ({error})") from None
    return added | {key: own.get(key) for key in ("image_mean", "image_std")}


def arrange(projector: Header, model: Model) -> dict[str, StoredTensor]:
    names, entries = model.config.projector, {}
    assert names is not None
    weights = {weight.name: weight for weight in model.graph.find(Weight)}
    for name, tensor in _in_order(projector.tensors).items():
        if name.startswith(_AUDIO):
            continue
        stem, _, ending = _NUMBER.sub("{}", name).rpartition(".")
        ours = f"model.{names.tensors.get(stem, '')}.{ending}".format(*_NUMBER.findall(name))
        if (weight := weights.get(ours)) is None:
            raise projector.error(f"the tensor {name!r} is not supported")
        entries[ours] = (
            replace(tensor, shape=()) if tensor.size == 1 and not weight.shape else tensor
        )
    return entries


def _in_order(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The first files have the two matrices of each network under each other's names."""
    if (up := tensors.get("v.blk.0.ffn_up.weight")) is None or up.shape[0] >= up.shape[-1]:
        return tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {
        re.sub("ffn_up|ffn_down", lambda found: other[found[0]], name): one
        for name, one in tensors.items()
    }
