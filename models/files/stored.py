"""One tensor in a checkpoint's files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from paddock.models.files.held import HeldFile, Outline
from paddock.models.files.layouts import BLOCK, GROUP, Layout

FLOAT_FORMATS = ("bf16", "f16", "f32")
# A scale may be a bare exponent.
EXPONENT_FORMATS = ("f8_e8m0", "u8")
INTEGER_FORMATS = ("i32", "i64")
_PIECE = 1 << 20

# The bits of a value, in formats that keep their scales in tensors of their own.
VALUE_BITS = {
    **dict.fromkeys(("awq", "gptq4", "packed4", "mxfp4", "nvfp4"), 4),
    **dict.fromkeys(("gptq8", "packed8", "scaled8", "fp8"), 8),
}
FOUR_BIT_FLOATS = "mxfp4", "nvfp4"
# GGUF's types are named after this prefix, since its MXFP4 is not laid out like gpt-oss's.
GGUF = "gguf "


@dataclass(frozen=True)
class StoredTensor:
    file: HeldFile
    offset: int
    length: int
    format: str
    shape: tuple[int, ...]  # of the weights, however they are packed

    # For the formats in VALUE_BITS.
    scales: "StoredTensor | None" = None
    zeros: "StoredTensor | None" = None
    zero_shift: int = 0  # the first GPTQ format stores each zero point less one
    groups: "StoredTensor | None" = None  # each input's group, if they are not in order
    # Set if the inputs can be sorted into whole groups. Matrices with the same key sort alike.
    order_key: bytes = b""
    group_size: int = 0
    rows_a_scale: int = 1  # FP8 has a scale for each square of weights

    # For NVFP4: one number that multiplies all the weights, or divides them.
    factor: "StoredTensor | None" = None
    factor_divides: bool = False

    # How a model wants a matrix: these of its rows, turned, or with a bias for each stored row.
    rows: Sequence[int] = ()
    is_transposed: bool = False
    bias: "StoredTensor | None" = None

    @property
    def outputs(self) -> int:
        return len(self.rows) or self.shape[0]

    @property
    def is_quantized(self) -> bool:
        return self.format in VALUE_BITS or self.format.startswith(GGUF)

    @property
    def is_widened(self) -> bool:
        """Whether the kernels have no layout that holds its values as they are."""
        if self.format not in VALUE_BITS or self.format in FOUR_BIT_FLOATS:
            return False
        is_regular = self.group_size % GROUP == 0 and self.shape[-1] % GROUP == 0
        is_regular &= self.groups is None or bool(self.order_key)
        return not is_regular or bool(self.zeros and VALUE_BITS[self.format] == 8)

    @property
    def own_layout(self) -> Layout:
        if self.is_widened:
            return Layout.of("int8")
        if not self.scales or self.format in FOUR_BIT_FLOATS:
            return Layout(self.format.removeprefix(GGUF))
        integers = "nibbles" if VALUE_BITS[self.format] == 4 else "bytes"
        is_one = self.group_size >= self.shape[-1]
        count = 1 if is_one else BLOCK // math.gcd(BLOCK, self.group_size)
        encoding = "fp8" if self.format == "fp8" else integers
        scales = "bf16" if self.scales.format in EXPONENT_FORMATS else self.scales.format
        return Layout(encoding, scales, count, self.zeros is not None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_outline(self) -> bool:
        """Its values are not at hand, so the usual ones are assumed."""
        return isinstance(self.file, Outline)

    def describe(self) -> str:
        """What about it the kernels do not have."""
        if self.groups and not self.order_key:
            return "groups in an irregular order"
        if self.zeros and self.format.endswith("8"):
            return "8 bits with zero points"
        return f"groups of {self.group_size}"

    def take(self, rows: Sequence[int]) -> "StoredTensor":
        return replace(self, rows=[self.rows[row] for row in rows] if self.rows else rows)

    def item(self, index: int) -> "StoredTensor":
        """One of a stack, such as an expert's matrix."""
        length = self.length // self.shape[0]
        return replace(
            self,
            offset=self.offset + index * length,
            length=length,
            shape=self.shape[1:],
            scales=self.scales and self.scales.item(index),
            factor=self.factor and self.factor.item(index),
            bias=self.bias and self.bias.item(index),
        )

    def transposed(self) -> "StoredTensor":
        *stack, rows, columns = self.shape
        return replace(self, shape=(*stack, columns, rows), is_transposed=True)

    def has_values_of(self, other: "StoredTensor") -> bool:
        """Byte for byte, so it is false for equal values in another format, or with scales."""
        if self.scales or self.factor or (self.format, self.shape) != (other.format, other.shape):
            return False
        pieces = ((at, min(_PIECE, self.length - at)) for at in range(0, self.length, _PIECE))
        return all(
            self.file.read(self.offset + at, size) == other.file.read(other.offset + at, size)
            for at, size in pieces
        )

    def read(self) -> bytes:
        """For small tensors."""
        return self.file.read(self.offset, self.length)
