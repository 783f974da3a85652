"""Gives a GGUF file's tensors the names and shapes that a graph asks for."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from paddock.contract.errors import PaddockError
from paddock.models.families.base import draft_head
from paddock.models.files.gguf.header import Header
from paddock.models.files.gguf.settings import ROPE_TENSORS
from paddock.models.files.stored import FLOAT_FORMATS, GGUF, StoredTensor
from paddock.models.graph.weights import Weight
from paddock.models.model import Model

_IN_LAYERS = {
    "attn_norm": ("input_layernorm",),
    "ffn_norm": ("post_attention_layernorm",),
    "post_attention_norm": ("post_attention_layernorm",),
    **{f"attn_{part}": (f"self_attn.{part}_proj",) for part in "qkv"},
    "attn_qkv": tuple(f"self_attn.{part}_proj" for part in "qkv"),
    **{f"attn_{part}_norm": (f"self_attn.{part}_norm",) for part in "qk"},
    "attn_output": ("self_attn.o_proj",),
    **{f"ffn_{part}": (f"mlp.{part}_proj",) for part in ("gate", "up", "down")},
}
_LAYER_TENSOR = re.compile(r"blk\.(\d{1,4})\.(([\w.]+?)(\.weight|\.bias|))")
# A bias follows the rows of its matrix.
_TURNED = "q_proj.weight", "k_proj.weight"
# What the kernels can decode.
QUANTIZED_TYPES = (
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs"),
    *("tq1_0", "tq2_0", "mxfp4", "nvfp4"),
)


def arrange(header: Header, model: Model) -> dict[str, StoredTensor]:
    """A tensor that the graph does not name is refused: the model would be wrong without it."""
    config, entries = model.config, {}
    assert config.gguf is not None
    names = _IN_LAYERS | draft_head.GGUF_TENSORS | dict(config.gguf.tensors)
    outside = {
        "token_embd.weight": f"model.{config.embedding_name}.weight",
        "output_norm.weight": f"model.{config.norm_name}.weight",
        "output.weight": "lm_head.weight",
        "cls.output.weight": "score.weight",
        **config.gguf.outside,
    }
    is_interleaved = config.gguf.interleaves_heads
    blocks = header.values[f"{header.values['general.architecture']}.block_count"]
    weights = {weight.name: weight for weight in (model.drafting_graph or model.graph).find(Weight)}

    def place(name: str, tensor: StoredTensor, match: re.Match[str]) -> None:
        index = int(match[1])
        inner = names.get(match[2]) or [one + match[4] for one in names.get(match[3], ())]
        found = (weights.get(f"model.layers.{index}.{one}") for one in inner)
        if not (wanted := list(filter(None, found))):
            raise header.error(f"the tensor {name!r} is not supported")
        for ours, part in _split(header, name, tensor, wanted):
            if is_interleaved and ours.endswith(_TURNED):
                part = _unweave(header, name, part, config.head_shape(index)[1])
            entries[ours] = part

    for name, tensor in _with_factors(header).items():
        if (kind := tensor.format.removeprefix(GGUF)) not in FLOAT_FORMATS + QUANTIZED_TYPES:
            raise header.error(f"{name!r} is of the type {kind.upper()}, which is not supported")
        if name in outside:
            entries[outside[name]] = tensor
        elif not (match := _LAYER_TENSOR.fullmatch(name)):
            if name not in ROPE_TENSORS:
                raise header.error(f"the tensor {name!r} is not supported")
        elif int(match[1]) < config.num_hidden_layers:
            place(name, tensor, match)
        elif int(match[1]) < blocks:  # a draft layer, which also has copies of the vocabulary's
            with contextlib.suppress(PaddockError):
                place(name, tensor, match)
        else:
            raise header.error(f"it has {name!r}, but only {config.num_hidden_layers} layers")
    return entries


def _with_factors(header: Header) -> dict[str, StoredTensor]:
    """An NVFP4 matrix may have a factor for each expert. The kernels scale inputs themselves."""
    tensors = dict(header.tensors)
    for name, matrix in header.tensors.items():
        if matrix.format == f"{GGUF}nvfp4":
            stem = name.removesuffix(".weight")
            tensors.pop(f"{stem}.input_scale", None)
            if factor := tensors.pop(f"{stem}.scale", None):
                if (factor.format, factor.shape) != ("f32", matrix.shape[:-2] or (1,)):
                    raise header.error(f"{stem + '.scale'!r} is not one f32 for each matrix")
                tensors[name] = replace(matrix, factor=factor)
    return tensors


def _unweave(header: Header, name: str, tensor: StoredTensor, head: int) -> StoredTensor:
    if tensor.shape[0] % head:
        raise header.error(f"{name!r} does not hold whole heads of {head}")
    order = [*range(0, head, 2), *range(1, head, 2)]
    return tensor.take([top + row for top in range(0, tensor.shape[0], head) for row in order])


def _split(
    header: Header, name: str, tensor: StoredTensor, wanted: list[Weight]
) -> Iterator[tuple[str, StoredTensor]]:
    """The converter stacks experts, may join matrices that take the same input, and drops 1s."""
    experts, dimensions = wanted[0].experts, len(wanted[0].shape) + 1
    if experts and (len(tensor.shape) != dimensions or tensor.shape[0] != experts):
        raise header.error(f"{name!r} does not hold {experts} experts")
    for expert in range(experts or 1):
        whole, first = tensor.item(expert) if experts else tensor, 0
        if len(wanted) == 1:
            shape = wanted[0].shape
            fits = [n for n in shape if n > 1] == [n for n in whole.shape if n > 1]
            fits |= shape == (whole.size,) and not whole.is_quantized
            yield wanted[0].name.format(expert), replace(whole, shape=shape) if fits else whole
            continue
        rows = sum(weight.shape[0] for weight in wanted)
        if whole.shape[0] != rows or (whole.is_quantized and len(whole.shape) < 2):
            raise header.error(f"{name!r} has the shape {list(whole.shape)}, and not {rows} rows")
        for weight in wanted:
            count, row_bytes = weight.shape[0], whole.length // rows
            offset, shape = whole.offset + first * row_bytes, (count, *whole.shape[1:])
            part = replace(whole, offset=offset, length=count * row_bytes, shape=shape)
            yield weight.name.format(expert), part
            first += count
