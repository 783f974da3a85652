"""Qwen3-VL: Qwen3 that sees."""

from typing import Literal

from paddock.models.families.base.gguf_names import EXPERT_NAMES, GgufNames
from paddock.models.families.base.rope_settings import Theta
from paddock.models.families.qwen.qwen import Qwen3, Qwen3Moe
from paddock.models.families.qwen.vision import QwenVision


class Qwen3VL(Qwen3, QwenVision):
    gguf = GgufNames("qwen3vl", {"n_deepstack_layers": "n_deepstack_layers"})

    rope_theta: Theta = 5e5


class Qwen3VLMoe(Qwen3Moe, QwenVision):
    gguf = GgufNames("qwen3vlmoe", {"n_deepstack_layers": "n_deepstack_layers"}, EXPERT_NAMES)

    rope_theta: Theta = 5e5
    norm_topk_prob: Literal[True] = True
