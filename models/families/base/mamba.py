"""Mamba-2, the recurrent layer of Nemotron-H and Granite 4 H."""

import math
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from paddock.models.families.base.decoder import Decoder, Heads, Width
from paddock.models.graph import ops
from paddock.models.graph.graph import Node
from paddock.models.graph.layers import Scope, apply, columns, linear, pointwise
from paddock.models.graph.weights import Vector

_MOST_STEP = 1e38  # within f32
GGUF_SETTINGS = {
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "ssm_state_size",
    "ssm.group_count": "n_groups",
    "ssm.time_step_rank": "mamba_num_heads",
    "ssm.inner_size": "mamba_width",
}
_GGUF_TENSORS = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def gguf_tensors(scope: str) -> dict[str, tuple[str, ...]]:
    return {theirs: (f"{scope}.{ours}",) for theirs, ours in _GGUF_TENSORS.items()}


def decay_rates(scope: Scope, heads: int, is_gguf: bool) -> Vector:
    if is_gguf:
        return replace(scope.vector("A", heads), scale=-1)
    return replace(scope.vector("A_log", heads), is_exponent=True)


def _either(*names: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


def _number(value: Any) -> Any:
    """transformers writes infinity as an object."""
    return value.get("__float__") if isinstance(value, dict) else value


_Limit = Annotated[float, BeforeValidator(_number), Field(ge=0)]


class MambaLayers(Decoder):
    mamba_num_heads: Heads = _either("mamba_n_heads", "mamba_num_heads", default=128)
    ssm_state_size: Annotated[int, Field(gt=0, le=512)] = _either(
        "mamba_d_state", "ssm_state_size", default=128
    )
    n_groups: Heads = _either("mamba_n_groups", "n_groups", default=1)
    conv_kernel: Annotated[int, Field(ge=2, le=64)] = _either(
        "mamba_d_conv", "conv_kernel", default=4
    )
    use_conv_bias: bool = _either("mamba_conv_bias", "use_conv_bias", default=True)
    time_step_limit: tuple[_Limit, _Limit] = _either(
        "mamba_dt_limit", "time_step_limit", default=(0, math.inf)
    )
    mamba_width: Width = 0  # GGUF has this, and not the size of a head

    def mamba(
        self, scope: Scope, rows: Node, residual: Node | None, width: int, biased: bool
    ) -> Node:
        heads, groups, width = self.mamba_num_heads, self.n_groups, self.mamba_width or width
        if width % heads or heads % groups:
            raise ValueError(
                f"{heads} Mamba heads do not fit {groups} groups and a width of {width}"
            )
        channels = width + 2 * groups * self.ssm_state_size
        whole = scope.matrix("in_proj", width + channels + heads, rows.width, biased)
        taps = scope.tensor("conv1d.weight", channels, 1, self.conv_kernel)
        biases = scope.vector("conv1d.bias", channels) if self.use_conv_bias else None
        # One product, since each further one would be a barrier.
        projected = linear(rows, whole.take(range(width, whole.outputs)), whole.take(range(width)))
        inputs = Node(ops.Convolution((taps,), biases), channels, (projected,))
        least, most = (min(limit, _MOST_STEP) for limit in self.time_step_limit)
        op = ops.StateSpace(
            ops.DeltaHeads(groups, self.ssm_state_size, heads, width // heads),
            decay_rates(scope, heads, self.is_gguf),
            scope.vector("dt_bias", heads),
            scope.vector("D", heads),
            (least, most),
        )
        steps = columns(projected, channels, channels + heads)
        gates = columns(projected, channels + heads, projected.width)
        gated = pointwise("silu_gate", Node(op, width, (inputs, steps)), gates)
        norm = ops.Norm((scope.vector("norm.weight", width),), self.rms_norm_eps, width // groups)
        return linear(
            apply(norm, gated),
            scope.matrix("out_proj", rows.width, width, biased),
            residual=residual,
        )
