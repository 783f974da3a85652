"""Which kinds of quantized checkpoint we read, and what a config claims of its matrices."""

import fnmatch
import functools
import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from paddock.contract.errors import PaddockError
from paddock.models.files.held import AnyPath
from paddock.models.files.layouts import BLOCK, GROUP, Layout
from paddock.models.files.schema import Count, Schema, blaming
from paddock.models.files.small_files import read_json

QUANTIZATION_FILE = "hf_quant_config.json"  # ModelOpt may describe a checkpoint only here
# Up to the layers, a name depends on what is around the language model.
_AROUND = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?|model\.|backbone\.)")
_MODELOPT = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), Layout("nvfp4")),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), Layout("fp8", "f32", 1)),
    "FP8_PB_WO": Layout("fp8", "f32", 2),
    "MXFP8": Layout("fp8", "bf16", 8),
    "MXFP4": Layout("mxfp4"),
}


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: int
    layout: Layout | None  # of a matrix that is not listed; None if that is left as it was
    group_size: int = 0  # 0 if the scales' shape must tell
    zero_shift: int = 0
    squares: tuple[tuple[int, int], ...] = ()  # the outputs and inputs that FP8 may scale together
    listed: tuple[tuple[str, Layout | None], ...] = ()  # names or patterns; the first counts

    @property
    def format(self) -> str:
        layouts = filter(None, [self.layout, *(layout for _, layout in self.listed)])
        return min((layout.format for layout in layouts), key=lambda one: one[-1], default="fp8")

    def claim(self, name: str) -> Layout | None:
        """The layout of the tensor with this name, by the config alone."""
        name = _AROUND.sub("", name.format(0).removesuffix(".weight"))
        names, patterns = self._lookups
        words = name.split(".")
        # A plain name may be that of a module around it, or just its own last words.
        runs = (".".join(words[a:b]) for a in range(len(words)) for b in range(len(words), a, -1))
        for run in filter(names.__contains__, runs):
            return names[run]
        matching = (layout for pattern, layout in patterns if pattern.match(name))
        return next(matching, self.layout)

    @functools.cached_property
    def _lookups(
        self,
    ) -> tuple[dict[str, Layout | None], list[tuple[re.Pattern[str], Layout | None]]]:
        """A regular expression is read as the wildcards that it usually is, so none can hang."""
        names, patterns = {}, []
        for written, layout in reversed(self.listed):
            for one in _as_wildcards(written[3:]) if written.startswith("re:") else [written]:
                if "*" in (one := _AROUND.sub("", one)):
                    patterns.append((re.compile(fnmatch.translate(f"{one}*")), layout))
                else:
                    names[one] = layout
        return names, patterns[::-1]


def _as_wildcards(expression: str) -> list[str]:
    plain = expression.replace(".*", "*").replace("\\d+", "*").replace("\\", "").strip("^$")
    if not (choice := re.search(r"\(([^()]*)\)", plain)):
        return [plain]
    return [plain[: choice.start()] + one + plain[choice.end() :] for one in choice[1].split("|")]


_Lower = BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)
_Nothing = Annotated[dict[str, Any], Field(max_length=0, default_factory=dict)]


class _Awq(Schema):
    bits: Literal[4] = 4
    group_size: int = 128
    version: Annotated[Literal["gemm"], _Lower] = "gemm"
    zero_point: Literal[True] = True


class _Gptq(Schema):
    bits: Literal[4, 8] = 4
    group_size: Count | Literal[-1] = 128
    is_marlin_format: Literal[False] = False
    dynamic: _Nothing
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], _Lower] = "gptq"
    format: Annotated[Literal["gptq", "gptq_v2"], _Lower] = "gptq"


class _Fp8(Schema):
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    weight_block_size: tuple[Count, Count] | None = None


class _Values(Schema):
    type: Annotated[Literal["int", "float"], _Lower] = "int"
    num_bits: Literal[8, 4] = 8
    strategy: Annotated[Literal["group", "channel", "tensor", "tensor_group", "block"], _Lower] = (
        "group"
    )
    block_structure: tuple[Count, Count] | None = None
    group_size: int | None = None
    symmetric: bool = True

    @property
    def layout(self) -> Layout:
        size = self.block_structure[1] if self.block_structure else self.group_size or 0
        if self.type == "float" and self.num_bits == 4:
            return Layout("nvfp4" if size == 16 else "mxfp4")
        return _scaled("fp8" if self.type == "float" else self.num_bits, size, not self.symmetric)


class _Group(Schema):
    weights: _Values
    targets: list[str] = Field(default_factory=list)


class _Sparsity(Schema):
    format: Literal["dense"] = "dense"


class _Compressed(Schema):
    format: Literal[
        "pack-quantized",
        "int-quantized",
        "naive-quantized",
        "float-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision",
    ] = "pack-quantized"
    transform_config: _Nothing
    sparsity_config: _Sparsity | None = None
    config_groups: dict[str, _Group]


class _Algorithm(Schema):
    quant_algo: str = ""

    @property
    def layout(self) -> Layout | None:
        if self.quant_algo in ("", "MIXED_PRECISION"):
            return None
        if self.quant_algo not in _MODELOPT:
            raise ValueError(f"quant_algo {self.quant_algo!r} is not supported")
        return _MODELOPT[self.quant_algo]


class _Layers(_Algorithm):
    """Each tool has its own key for those that it left alone."""

    quantized_layers: dict[str, _Algorithm] = Field(default_factory=dict)
    ignore: list[str] = Field(
        [],
        validation_alias=AliasChoices(
            "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"
        ),
    )


def _scaled(values: int | str, group_size: int, has_zero_points: bool = False) -> Layout:
    count = BLOCK // math.gcd(BLOCK, group_size) if group_size > 0 else 1
    if count > BLOCK // GROUP or (values == 8 and has_zero_points):
        return Layout.of("int8")
    encoding = {4: "nibbles", 8: "bytes", "fp8": "fp8"}[values]
    return Layout(encoding, "f32" if values == "fp8" else "f16", count, has_zero_points)


def read_quantization(folder: AnyPath) -> Quantization | None:
    config = read_json(source := folder / "config.json")
    inner = config.get("text_config")
    stored = config.get("quantization_config") or (
        isinstance(inner, dict) and inner.get("quantization_config")
    )
    if not stored and (folder / QUANTIZATION_FILE).exists():
        stored = read_json(source := folder / QUANTIZATION_FILE).get("quantization")
    if not stored:
        return None
    if not isinstance(stored, dict):
        raise PaddockError(f"{source}: quantization_config should be an object")
    method = stored.get("quant_method") or ("modelopt" if "quant_algo" in stored else None)
    with blaming(f"{source}: {method}"):
        layers = _Layers.model_validate(stored)
        if scheme := _scheme(method, stored, layers):
            left = [
                (name, None) for name in layers.ignore if method != "fp8" or not layers.quant_algo
            ]
            own = [(name, one.layout) for name, one in layers.quantized_layers.items()]
            if config.get("expert_dtype") == "fp4":  # DeepSeek-V4
                own.append(("*.experts.", Layout("mxfp4")))
            return replace(scheme, listed=(*left, *own, *scheme.listed))
    raise PaddockError(
        f"{source}: this quantization_config is not supported: its quant_method is {method!r}, and "
        "Paddock reads awq, gptq, compressed-tensors, fp8, modelopt and mxfp4"
    )


def _scheme(method: Any, stored: dict[str, Any], layers: _Layers) -> Quantization | None:
    match method:
        case "awq":
            awq = _Awq.model_validate(stored)
            return Quantization(method, awq.bits, _scaled(awq.bits, awq.group_size, True))
        case "gptq":
            gptq = _Gptq.model_validate(stored)
            is_first = "gptq_v2" not in (gptq.checkpoint_format, gptq.format)
            layout = _scaled(gptq.bits, gptq.group_size, stored.get("sym") is False)
            return Quantization(method, gptq.bits, layout, max(0, gptq.group_size), is_first)
        case "compressed-tensors":
            groups = _Compressed.model_validate(stored).config_groups.values()
            listed = {
                name: one.weights.layout for one in groups for name in one.targets or ["Linear"]
            }
            squares = tuple(filter(None, (one.weights.block_structure for one in groups)))
            usual = listed.pop("Linear", None)
            return Quantization(method, 0, usual, squares=squares, listed=tuple(listed.items()))
        case "fp8":
            square = _Fp8.model_validate(stored).weight_block_size
            layout = _scaled("fp8", square[1] if square else 0)
            return Quantization(method, 8, layout, squares=(square,) if square else ())
        case "modelopt":
            return Quantization(method, 0, layers.layout, squares=((128, 128),))
        case "mxfp4":
            return Quantization(method, 4, None, listed=(("*.experts.", Layout("mxfp4")),))
    return None
