"""The families that Paddock runs. Each is one file: its config, its GGUF names and its layers."""

import importlib

from paddock.models.families.base.decoder import Decoder

# By transformers' model type, less "_text". A class has the name that it has there.
FAMILIES = {
    "bert": "encoders.bert.Bert",
    "bloom": "bloom.Bloom",
    "deepseek_v3": "deepseek.v3.DeepseekV3",
    "deepseek_v32": "deepseek.v32.DeepseekV32",
    "deepseek_v4": "deepseek.v4.DeepseekV4",
    "gemma3": "gemma.gemma3.Gemma3",
    "gemma4": "gemma.gemma4.Gemma4",
    "gemma4_unified": "gemma.gemma4.Gemma4Unified",
    "glm4_moe": "glm.glm4_moe.Glm4Moe",
    "glm4_moe_lite": "glm.glm4_moe.Glm4MoeLite",
    "glm5_next": "glm.glm5_next.Glm5Next",
    "glm_moe_dsa": "glm.glm_moe_dsa.GlmMoeDsa",
    "gpt_oss": "gpt_oss.GptOss",
    "granite": "granite.Granite",
    "granitemoe": "granite.GraniteMoe",
    "granitemoehybrid": "granite.GraniteMoeHybrid",
    "granitemoeshared": "granite.GraniteMoeShared",
    "idefics3": "llama.idefics3.Idefics3",
    "llama": "llama.llama.Llama",
    "llama4": "llama.llama4.Llama4",
    "mimo": "mimo.MiMo",
    "mimo_v2_flash": "mimo.MiMoV2Flash",
    "minimax_m2": "minimax.MiniMaxM2",
    "ministral": "mistral.mistral.Ministral",
    "ministral3": "mistral.mistral.Ministral3",
    "mistral": "mistral.mistral.Mistral",
    "mistral4": "mistral.mistral4.Mistral4",
    "mixtral": "mistral.mixtral.Mixtral",
    "modernbert": "encoders.modernbert.ModernBert",
    "mpnet": "encoders.bert.MPNet",
    "nemotron_h": "nemotron_h.NemotronH",
    "phi3": "phi3.Phi3",
    "qwen2": "qwen.qwen.Qwen2",
    "qwen3": "qwen.qwen.Qwen3",
    "qwen3_5": "qwen.qwen3_5.Qwen3_5",
    "qwen3_5_moe": "qwen.qwen3_5.Qwen3_5Moe",
    "qwen3_moe": "qwen.qwen.Qwen3Moe",
    "qwen3_next": "qwen.qwen3_next.Qwen3Next",
    "qwen3_vl": "qwen.qwen3_vl.Qwen3VL",
    "qwen3_vl_moe": "qwen.qwen3_vl.Qwen3VLMoe",
    "qwen4": "qwen.qwen4.Qwen4",
    "qwen4_moe": "qwen.qwen4.Qwen4Moe",
    "roberta": "encoders.bert.Roberta",
    "smollm3": "llama.smollm3.SmolLM3",
    "smolvlm": "llama.idefics3.SmolVLM",
    "xlm-roberta": "encoders.bert.XLMRoberta",
}
# Other names that published configs have for these model types.
ALIASES = {"deepseek_ref": "deepseek_v4", "kimi_k2": "deepseek_v3"}
# Model types whose text_config names its own family, and their classes. They serve text alone.
WRAPPERS = {"kimi_k25": "KimiK25", "mistral3": "Mistral3"}


def family_of(model_type: str) -> type[Decoder]:
    module, name = FAMILIES[model_type].rsplit(".", 1)
    family: type[Decoder] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return family
