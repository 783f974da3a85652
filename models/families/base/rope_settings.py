"""Reads the settings of rotary position embeddings."""

import functools
import math
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field

from paddock.models.files.schema import Count, Index, NonNegative, Positive, Schema
from paddock.models.graph.ops import Rope

Share = Annotated[float, Field(gt=0, le=1)]
Theta = Annotated[float, Field(gt=1, lt=1e30)]


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


class RopeSettings(Schema):
    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["default", "linear", "proportional", "llama3", "yarn", "longrope"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    type: Any = None
    rope_theta: Theta | None = None
    factor: Positive | None = None
    partial_rotary_factor: Share | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: NonNegative = 0
    mscale_all_dim: NonNegative = 0
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    # Mistral's queries grow with their position. Its configs also repeat their length here.
    llama_4_scaling_beta: NonNegative = 0
    max_position_embeddings: Any = None
    # These share the waves out among an image's axes. In text, all axes have one position.
    mrope_section: Annotated[tuple[Index, ...], Field(min_length=3)] | None = None
    mrope_interleaved: Any = None
    # Of YaRN's first code. transformers passes over them.
    attn_factor: Any = None
    extrapolation_factor: Any = None
    finetuned: Any = None
    # From a GGUF file.
    divisors: tuple[Annotated[float, Field(gt=0)], ...] = ()
    extra_gain: Positive = 1

    def to_rope(self, theta: float, share: float, context: int, original: int | None) -> Rope:
        """The arguments stand beside these settings. Only `original` outranks one among them."""
        kind, share = self.rope_type, self.partial_rotary_factor or share
        rope = Rope(self.rope_theta or theta, kind, share=share, divisors=self.divisors)
        original = original or self.original_max_position_embeddings or context
        if kind == "proportional":
            rope = replace(rope, factor=self.factor or 1)
        elif kind == "yarn":
            rope = self._yarn(rope, self.factor or context / original, original)
        elif kind == "longrope":
            rope = self._long_rope(rope, self.factor or context / original, original)
        elif kind != "default":
            rope = replace(rope, factor=self._needed("factor"))
        if kind == "llama3":
            low, high = self._needed("low_freq_factor"), self._needed("high_freq_factor")
            rope = replace(rope, original_context=original, low_turns=low, high_turns=high)
        return replace(rope, gain=rope.gain * self.extra_gain)

    def _needed(self, key: str) -> float:
        if (value := getattr(self, key)) is None:
            raise ValueError(f"the rope's {key} is missing")
        return float(value)

    def _long_rope(self, rope: Rope, factor: float, original: int) -> Rope:
        if not (self.short_factor and self.long_factor):
            raise ValueError("the rope's short_factor or long_factor is missing")
        implied = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
        return replace(
            rope,
            original_context=original,
            gain=self.attention_factor or implied,
            divisors=self.short_factor,
            long_divisors=self.long_factor,
        )

    def _yarn(self, rope: Rope, factor: float, original: int) -> Rope:
        gain = functools.partial(yarn_gain, factor)
        above, below = self.mscale, self.mscale_all_dim
        implied = gain(above) / gain(below) if above and below else gain(1)
        return replace(
            rope,
            factor=factor,
            original_context=original,
            low_turns=self.beta_slow,
            high_turns=self.beta_fast,
            gain=self.attention_factor or implied,
            whole_ramp=self.truncate,
        )
