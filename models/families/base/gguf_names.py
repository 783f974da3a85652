"""How a family says what llama.cpp calls its settings and its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# A file's settings under the keys of config.json.
GgufConfig = dict[str, Any]
GgufShapes = Mapping[str, tuple[int, ...]]  # of its tensors
YARN_SETTINGS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}


@dataclass(frozen=True)
class GgufNames:
    """Both tables add to those that all families share, in `files/gguf`."""

    architecture: str | tuple[str, ...]
    # To the keys of config.json.
    settings: Mapping[str, str] = field(default_factory=dict)
    # To names within a layer. A tensor holds, one after another, those that the layer has.
    tensors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Where families share an architecture, the setting that marks this one.
    marked_by: str = ""
    # llama.cpp turns neighbouring dimensions together, so it interleaves each head's halves.
    interleaves_heads: bool = False
    # To the keys of rope_parameters.
    rope: Mapping[str, str] = field(default_factory=dict)
    # To the names of tensors outside the layers.
    outside: Mapping[str, str] = field(default_factory=dict)

    @property
    def architectures(self) -> tuple[str, ...]:
        return (self.architecture,) if isinstance(self.architecture, str) else self.architecture


@dataclass(frozen=True)
class ProjectorNames:
    """Likewise for an mmproj file, which has what lets a model see."""

    kind: str
    # Names less their last word, where {} is the number of a layer.
    tensors: Mapping[str, str]


def expert_names(router: str, gate: str, up: str, down: str) -> dict[str, tuple[str, ...]]:
    return {
        "ffn_gate_inp": (router,),
        "ffn_gate_exps": (gate,),
        "ffn_up_exps": (up,),
        "ffn_gate_up_exps": (gate, up),
        "ffn_down_exps": (down,),
    }


def shared_expert_names(scope: str) -> dict[str, tuple[str, ...]]:
    return {f"ffn_{part}_shexp": (f"{scope}.{part}_proj",) for part in ("gate", "up", "down")}


EXPERT_NAMES = expert_names(
    "mlp.gate", *(f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down"))
)
