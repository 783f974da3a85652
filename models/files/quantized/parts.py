"""How a quantized checkpoint's tensors belong together."""

import functools
import hashlib
import struct
from collections.abc import Callable
from dataclasses import replace

from paddock.contract.errors import PaddockError
from paddock.models.files.layouts import GROUP
from paddock.models.files.quantized.scheme import Quantization
from paddock.models.files.stored import EXPONENT_FORMATS, FLOAT_FORMATS, StoredTensor

_SCALES = ".weight_scale_inv", ".weight_scale", ".scale"


def join_parts(tensors: dict[str, StoredTensor], scheme: Quantization) -> dict[str, StoredTensor]:
    """Replaces each layer's integers, scales and zero points with one tensor of weights."""
    joined = dict(tensors)
    for name in tensors:
        for suffix, new_suffix, join in _JOINS[scheme.method]:
            if name.endswith(suffix):
                stem = name.removesuffix(suffix)
                if join is _floats and f"{stem}.weight" not in tensors:  # Gemma's router.scale
                    continue
                parts = _Parts(joined, stem)
                joined[stem + new_suffix] = _with_order(join(parts, scheme), parts)
    return joined


def _with_order(matrix: StoredTensor, parts: "_Parts") -> StoredTensor:
    """In activation order, each input names its group."""
    suffix = next(filter(parts.has, (".g_idx", ".weight_g_idx")), None)
    if suffix is None:
        return matrix
    groups = parts.take(suffix, ("i32",), matrix.shape[-1])
    if groups.is_outline:
        return matrix
    is_shuffled, key = _judge_groups(groups.read(), matrix.group_size)
    return replace(matrix, groups=groups, order_key=key) if is_shuffled else matrix


@functools.lru_cache(maxsize=8)
def _judge_groups(stored: bytes, size: int) -> tuple[bool, bytes]:
    groups = memoryview(stored).cast("i").tolist()
    in_order = [place // size for place in range(len(groups))]
    return groups != in_order, hashlib.sha256(stored).digest() * (sorted(groups) == in_order)


class _Parts:
    """Takes one layer's tensors out of the index, and checks each."""

    def __init__(self, tensors: dict[str, StoredTensor], stem: str) -> None:
        self._tensors, self.stem = tensors, stem

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self._tensors

    def format(self, suffix: str) -> str:
        return self._tensors[self.stem + suffix].format if self.has(suffix) else ""

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self._tensors[self.stem + suffix].shape if self.has(suffix) else ()

    def take(self, suffix: str, formats: tuple[str, ...], *shape: int | None) -> StoredTensor:
        tensor = self._tensors.pop(self.stem + suffix, None)
        if tensor is None:
            raise PaddockError(f"the checkpoint has no tensor {self.stem}{suffix}")
        fits = len(shape) == len(tensor.shape) and all(
            wanted in (None, actual) for wanted, actual in zip(shape, tensor.shape, strict=True)
        )
        if not fits or not tensor.size or tensor.format not in formats:
            raise self.error(tensor, f"{suffix} is {tensor.format} {list(tensor.shape)}")
        return tensor

    def take_scales(self, outputs: int) -> StoredTensor:
        """One for each group of each output, or one for the whole matrix."""
        scales = self._tensors.get(f"{self.stem}.weight_scale")
        shape = scales.shape if scales and scales.size == 1 else (outputs, None)
        return self.take(".weight_scale", FLOAT_FORMATS, *shape)

    def take_number(self, suffix: str) -> StoredTensor:
        return self.take(suffix, ("f32",), *[1] * len(self.shape(suffix)))

    def group_size(self, scales: StoredTensor, inputs: int, groups: int) -> int:
        if inputs % groups:
            raise self.error(scales, f" has {groups} groups in {inputs} inputs")
        return inputs // groups

    def error(self, tensor: StoredTensor, complaint: str) -> PaddockError:
        return PaddockError(
            f"{tensor.file}: {self.stem}{complaint}, which does not fit its quantization"
        )


def _awq(parts: _Parts, scheme: Quantization) -> StoredTensor:
    words = parts.take(".qweight", ("i32",), None, None)
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    scales = parts.take(".scales", FLOAT_FORMATS, None, outputs)
    return replace(
        words,
        format="awq",
        shape=(outputs, inputs),
        scales=scales,
        zeros=parts.take(".qzeros", ("i32",), scales.shape[0], outputs // 8),
        group_size=parts.group_size(scales, inputs, scales.shape[0]),
    )


def _gptq(parts: _Parts, scheme: Quantization) -> StoredTensor:
    words, per_word = parts.take(".qweight", ("i32",), None, None), 32 // scheme.bits
    inputs, outputs = per_word * words.shape[0], words.shape[1]
    size = min(scheme.group_size or inputs, inputs)
    scales = parts.take(".scales", FLOAT_FORMATS, -(-inputs // size), outputs)
    zeros = parts.take(".qzeros", ("i32",), scales.shape[0], -(-outputs // per_word))
    # Symmetric checkpoints store zero points too: all in the middle of the range.
    middle = 2 ** (scheme.bits - 1) - scheme.zero_shift
    is_symmetric = not zeros.read().strip(bytes([middle * (0x11 if scheme.bits == 4 else 1)]))
    return replace(
        words,
        format=f"gptq{scheme.bits}",
        shape=(outputs, inputs),
        scales=scales,
        zeros=None if is_symmetric else zeros,
        zero_shift=scheme.zero_shift,
        group_size=size,
    )


def _packed(parts: _Parts, scheme: Quantization) -> StoredTensor:
    shape = parts.take(".weight_shape", ("i64", "i32"), 2)
    outputs, inputs = struct.unpack("<2q" if shape.format == "i64" else "<2i", shape.read())
    if shape.is_outline:
        outputs, *_, count = parts.shape(".weight_packed")
        claimed = scheme.claim(parts.stem)
        inputs = count * (4 if claimed and claimed.format == "int8" else 8)
    words = parts.take(".weight_packed", ("i32",), outputs, None)
    bits = next((bits for bits in (4, 8) if -(-inputs * bits // 32) == words.shape[1]), None)
    if bits is None:
        raise parts.error(words, f".weight_packed has {words.shape[1]} words for {inputs} inputs")
    scales, zeros = parts.take_scales(outputs), None
    count = scales.shape[-1] if scales.size > 1 else 1
    size = parts.group_size(scales, inputs, count)
    if parts.has(".weight_zero_point"):
        zeros = parts.take(".weight_zero_point", ("i32",), -(-outputs * bits // 32), count)
    return replace(
        words,
        format=f"packed{bits}",
        shape=(outputs, inputs),
        scales=scales,
        zeros=zeros,
        group_size=size,
    )


def _scaled(parts: _Parts, scheme: Quantization) -> StoredTensor:
    values = parts.take(".weight", ("i8",), None, None)
    scales, zeros = parts.take_scales(values.shape[0]), None
    if parts.has(".weight_zero_point"):
        zeros = parts.take(".weight_zero_point", ("i8",), *scales.shape)
    size = parts.group_size(scales, values.shape[1], scales.shape[-1] if scales.size > 1 else 1)
    return replace(values, format="scaled8", scales=scales, zeros=zeros, group_size=size)


def _fp8(parts: _Parts, scheme: Quantization) -> StoredTensor:
    """Despite its name, an inverse scale multiplies too."""
    values = parts.take(".weight", ("f8_e4m3",), None, None)
    outputs, inputs = values.shape
    suffix = next(filter(parts.has, _SCALES))
    scales = parts.take(suffix, FLOAT_FORMATS + EXPONENT_FORMATS, *parts.shape(suffix))
    grid = (*scales.shape, 1, 1)[:2]
    rows, columns = -(-outputs // grid[0]), -(-inputs // grid[1])
    sizes = [*scheme.squares, *[(rows, columns)] * (rows in (1, outputs) and not inputs % columns)]
    for rows, columns in sizes:
        if grid == (-(-outputs // rows), -(-inputs // columns)) and len(scales.shape) <= 2:
            scales = replace(scales, shape=grid)
            return replace(
                values, format="fp8", scales=scales, group_size=columns, rows_a_scale=rows
            )
    raise parts.error(scales, f"{suffix} is {list(scales.shape)}")


def _four_bit_floats(parts: _Parts, scheme: Quantization) -> StoredTensor:
    name = ".weight_packed" if parts.has(".weight_packed") else ".weight"
    pairs, suffix = parts.take(name, ("u8", "i8"), None, None), next(filter(parts.has, _SCALES))
    outputs, inputs = pairs.shape[0], 2 * pairs.shape[1]
    if inputs % GROUP:
        raise parts.error(pairs, f" has {inputs} inputs")
    matrix = replace(pairs, shape=(outputs, inputs))
    if parts.format(suffix) in EXPONENT_FORMATS:
        scales = parts.take(suffix, EXPONENT_FORMATS, outputs, inputs // GROUP)
        return replace(matrix, format="mxfp4", scales=scales, group_size=GROUP)
    divides = parts.has(".weight_global_scale")
    return replace(
        matrix,
        format="nvfp4",
        scales=parts.take(suffix, ("f8_e4m3",), outputs, inputs // 16),
        group_size=16,
        factor=parts.take_number(".weight_global_scale" if divides else ".weight_scale_2"),
        factor_divides=divides,
    )


def _floats(parts: _Parts, scheme: Quantization) -> StoredTensor:
    """One checkpoint may have matrices of both widths."""
    is_narrow = parts.format(".weight") in ("u8", "i8")
    return (_four_bit_floats if is_narrow else _fp8)(parts, scheme)


def _compressed(parts: _Parts, scheme: Quantization) -> StoredTensor:
    if parts.has(".weight_packed"):
        join = _four_bit_floats if parts.format(".weight_packed") == "u8" else _packed
    else:
        join = _fp8 if parts.format(".weight").startswith("f8") else _scaled
    return join(parts, scheme)


def _mxfp4(parts: _Parts, scheme: Quantization) -> StoredTensor:
    blocks = parts.take("_blocks", ("u8",), None, None, None, GROUP // 2)
    experts, outputs, groups, _ = blocks.shape
    scales = parts.take("_scales", ("u8",), experts, outputs, groups)
    shape = experts, outputs, groups * GROUP
    return replace(blocks, format="mxfp4", shape=shape, scales=scales, group_size=GROUP)


# For each method: the ending of a name that marks a layer, that of the joined tensor, and how.
_JOINS: dict[str, list[tuple[str, str, Callable[[_Parts, Quantization], StoredTensor]]]] = {
    "awq": [(".qweight", ".weight", _awq)],
    "gptq": [(".qweight", ".weight", _gptq)],
    "compressed-tensors": [(".weight_scale", ".weight", _compressed)],
    **{method: [(one, ".weight", _floats) for one in _SCALES] for method in ("fp8", "modelopt")},
    "mxfp4": [("_blocks", "", _mxfp4)],
}
