"""PEFT's adapter_config.json."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, model_validator

from paddock.models.files.schema import Count, Schema, Unsupported

_Value = TypeVar("_Value")
_Alpha = Annotated[float, Field(allow_inf_nan=False)]
# These only say how training began.
_OF_TRAINING = "loftq_config", "eva_config", "corda_config", "lora_ga_config", "megatron_config"
# The others change the base's weights too, each time that PEFT loads the adapter.
_STARTS = True, False, "gaussian", "eva", "orthogonal"


class PeftConfig(Schema):
    """What is trained besides the pairs of matrices shows in the tensors, and is refused there."""

    peft_type: Literal["LORA"] = "LORA"
    base_model_name_or_path: str = ""
    revision: str | None = None
    r: Count = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Count] = Field(default_factory=dict)
    alpha_pattern: dict[str, _Alpha] = Field(default_factory=dict)
    alora_invocation_tokens: Unsupported = None
    layer_replication: Unsupported = None
    lora_bias: Unsupported = None
    modules_to_save: Unsupported = None
    target_parameters: Unsupported = None
    trainable_token_indices: Unsupported = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_variants(cls, values: dict[str, Any]) -> dict[str, Any]:
        """PEFT names each new one `use_*` or `*_config`."""
        for key, value in values.items() if values.get("peft_type") == "LORA" else ():
            is_variant = key.startswith("use_") or key.endswith("_config")
            if value and is_variant and key not in ("use_rslora", *_OF_TRAINING):
                raise ValueError(f"{key[:100]} is not supported")
        if (start := values.get("init_lora_weights", True)) not in (*_STARTS, None):
            raise ValueError(
                f"init_lora_weights {str(start)[:100]!r} is not supported, since it changes the "
                "base too; save it with PEFT's path_initial_model_for_weight_conversion"
            )
        return values

    def rank_of(self, module: str) -> int:
        return _matching(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), _matching(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _matching(patterns: Mapping[str, _Value], module: str, otherwise: _Value) -> _Value:
    """The first that matches whole words at the name's end."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise ValueError(f"the pattern {pattern[:100]!r} is not valid: {error}") from None
    return otherwise
