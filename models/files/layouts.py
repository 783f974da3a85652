"""How the kernels hold weights: worker/kernels/weights/layout.h explains it."""

from typing import NamedTuple

# A block of so many inputs has a header with its scales, in words of 32 bits.
BLOCK = 256
# The kernels have a scale for each so many inputs, or for each half of them.
GROUP = 32


class _Form(NamedTuple):
    format: str  # as `paddock status` names it
    bits: int  # of a value; 0 if all is in the header
    header_words: int
    # The format of `--weights` whose products take about as long.
    like: str


_FORMS = {
    "bf16": _Form("bf16", 16, 0, "bf16"),
    "f16": _Form("f16", 16, 0, "f16"),
    "f32": _Form("f32", 32, 0, "f32"),
    "q4_0": _Form("int4", 4, 4, "int4"),
    "q4_1": _Form("int4", 4, 8, "int4"),
    "q5_0": _Form("int5", 5, 4, "int4"),
    "q5_1": _Form("int5", 5, 8, "int4"),
    "q8_0": _Form("int8", 8, 4, "int8"),
    "q2_k": _Form("int2", 2, 5, "int8"),
    "q3_k": _Form("int3", 3, 4, "int8"),
    "q4_k": _Form("int4", 4, 4, "int4"),
    "q5_k": _Form("int5", 5, 4, "int4"),
    "q6_k": _Form("int6", 6, 5, "int8"),
    "iq4_nl": _Form("int4", 4, 4, "int8"),
    "iq4_xs": _Form("int4", 4, 2, "int8"),
    "mxfp4": _Form("int4", 4, 2, "int4"),
    "nvfp4": _Form("int4", 4, 5, "int8"),
    "tq1_0": _Form("int2", 0, 14, "int8"),
    "tq2_0": _Form("int2", 0, 17, "int8"),
    "iq1_s": _Form("int1", 0, 13, "int8"),
    "iq1_m": _Form("int1", 0, 14, "int8"),
    "iq2_xxs": _Form("int2", 0, 17, "int8"),
    "iq2_xs": _Form("int2", 0, 19, "int8"),
    "iq2_s": _Form("int2", 0, 21, "int8"),
    "iq3_xxs": _Form("int3", 0, 25, "int8"),
    "iq3_s": _Form("int3", 0, 28, "int8"),
    "int6": _Form("int6", 6, 4, "int8"),
    # Their headers are lists of scales.
    "nibbles": _Form("int4", 4, 0, "int4"),
    "bytes": _Form("int8", 8, 0, "int8"),
    "fp8": _Form("fp8", 8, 0, "f16"),
}
_LISTS = "nibbles", "bytes", "fp8"
_MADE_AT_LOAD = {"int8": "q8_0", "int5": "q5_k", "int4": "q4_k"}


class Layout(NamedTuple):
    encoding: str
    # For a list of scales.
    scale_encoding: str = "f16"
    scales: int = BLOCK // GROUP
    has_zero_points: bool = False

    @classmethod
    def of(cls, weights: str) -> "Layout":
        """What `--weights` packs into. Nothing becomes FP8, so that is the usual checkpoint's."""
        return (
            cls("fp8", "f32", 2) if weights == "fp8" else cls(_MADE_AT_LOAD.get(weights, weights))
        )

    @property
    def format(self) -> str:
        return _FORMS[self.encoding].format

    @property
    def computes_like(self) -> str:
        return _FORMS[self.encoding].like

    @property
    def header_words(self) -> int:
        if self.encoding not in _LISTS:
            return _FORMS[self.encoding].header_words
        scale_bytes = self.scales * _FORMS[self.scale_encoding].bits // 8
        return -(-scale_bytes // 4) + self.has_zero_points * -(-self.scales // 4)

    def row_bytes(self, padded_inputs: int) -> int:
        headers = 4 * self.header_words * -(-padded_inputs // BLOCK)
        return headers + padded_inputs * _FORMS[self.encoding].bits // 8
