"""FP8 and 4-bit floats as ModelOpt and DeepSeek store them, in models with latent attention."""

import json

import pytest
import torch
from quantized_files import assert_follows, save
from safetensors.torch import load_file
from tiny_families import random_model

from paddock.models.checkpoint import Checkpoint

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1 = torch.cat([E2M1, -E2M1])
# Every matrix then has whole groups of inputs.
LATENT = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 64),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 32),
}


def spread(scales, rows, columns, shape):
    each = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return each[: shape[0], : shape[1]]


def powers_of_two(least, *shape):
    return torch.randint(least, least + 2, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)


def four_bits(shape):
    codes = torch.randint(16, shape)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), E2M1[codes]


def nvfp4(weights):
    (outputs, inputs), (pairs, values) = weights.shape, four_bits(weights.shape)
    scales = (100 + 300 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
    factor = 1e-4 * (1 + torch.rand(()))
    parts = {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor}
    return parts | {"input_scale": factor}, values * spread(scales, 1, 16, weights.shape) * factor


def fp8_by_tensor(weights):
    scale = weights.abs().max() / 448
    values = (weights / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale, "input_scale": scale}, values.float() * scale


def fp8_by_exponents(weights):
    scales = powers_of_two(118, *(-(-size // 32) for size in weights.shape))
    each = spread(scales, 32, 32, weights.shape)
    values = (weights / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": values, "scale": scales}, values.float() * each


def mxfp4(weights):
    pairs, values = four_bits(weights.shape)
    scales = powers_of_two(121, len(weights), weights.shape[1] // 32)
    parts = {"weight": pairs.view(torch.int8), "scale": scales}
    return parts, values * spread(scales, 1, 32, weights.shape)


MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
MIXED["quantized_layers"] = {
    "*.self_attn.*": {"quant_algo": "FP8"},
    "*.mlp.*": {"quant_algo": "NVFP4"},
}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}


@pytest.mark.parametrize(
    ("config", "of_experts", "of_others", "form"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4, nvfp4, "int4"),
        ({"quant_algo": "FP8"}, fp8_by_tensor, fp8_by_tensor, "fp8"),
        (MIXED, nvfp4, fp8_by_tensor, "int4"),
        (BLOCKS, fp8_by_exponents, fp8_by_exponents, "fp8"),
        (BLOCKS, mxfp4, fp8_by_exponents, "int4"),
    ],
)
def test_it_keeps_its_values_and_its_size(tmp_path, config, of_experts, of_others, form):
    model = random_model("deepseek-v3", **LATENT).float()
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    plain = dict(tensors)
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        parts, plain[name] = (of_experts if ".experts." in name else of_others)(tensors[name])
        tensors |= {name.removesuffix("weight") + part: one for part, one in parts.items()}
    if "quant_method" not in config:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    if of_experts is mxfp4:
        model.config.expert_dtype = "fp4"
    save(tmp_path, model.config, tensors, config if "quant_method" in config else None)
    assert (
        Checkpoint.open(tmp_path).tensors["model.layers.1.self_attn.kv_b_proj.weight"].is_quantized
    )
    assert_follows(tmp_path, plain, form)
