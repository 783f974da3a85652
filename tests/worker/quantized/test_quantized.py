"""Checkpoints that come quantized, against their own libraries' dequantization."""

from pathlib import Path

import compressed_tensors
import compressed_tensors.quantization as schemes
import numpy as np
import pytest
import torch
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from held_weights import in_memory
from quantized_files import assert_follows, save
from safetensors.torch import load_file, save_file
from tiny_families import random_model
from tiny_models import copy_model
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from paddock.contract.errors import PaddockError
from paddock.models.checkpoint import Checkpoint
from paddock.worker._kernels import Runtime, WordLayout, arrange_words

# Every layer is then 128 by 64, or 64 by 128.
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
RECORDED = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, "int4", ""),
    "gptq4": (GPTQ, "int4", ""),
    "gptq4-zeros": (GPTQ | {"group_size": 64}, "int4", ""),
    "gptq4-shuffled": (GPTQ, "int4", ""),
    "gptq8-whole-rows": (GPTQ | {"bits": 8, "group_size": -1}, "int8", ""),
}


def save_recorded(folder, name, family="qwen2", **changes):
    """Every layer is one of the two recorded ones. Returns the folder, and its plain weights."""
    recorded = load_file(Path(__file__).with_name(f"{name}.safetensors"))
    model = random_model(family, **SHAPE | changes).half()
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    dequantized = dict(tensors)
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        role = "inward." if len(tensors.pop(key)) == 128 else "outward."
        parts = {part.removeprefix(role): one for part, one in recorded.items() if role in part}
        dequantized[key] = parts.pop("expected")
        tensors |= {key.replace("weight", part): one for part, one in parts.items()}
    return save(folder, model.config, tensors, RECORDED[name][0]), dequantized


@pytest.mark.parametrize("name", RECORDED)
def test_awq_and_gptq(tmp_path, name):
    assert_follows(*save_recorded(tmp_path, name), *RECORDED[name][1:])


@pytest.mark.parametrize(
    ("settings", "layout", "form", "widened"),
    [
        ({"num_bits": 4, "group_size": 32}, "pack", "int4", ""),
        ({"num_bits": 4, "group_size": 64, "symmetric": False}, "pack", "int4", ""),
        ({"num_bits": 4, "group_size": 16}, "pack", "int8", "groups of 16"),
        ({"strategy": "channel"}, "pack", "int8", ""),
        ({"strategy": "channel"}, "int", "int8", ""),
        ({"strategy": "tensor"}, "int", "int8", ""),
        ({"strategy": "channel", "symmetric": False}, "int", "int8", "8 bits with zero points"),
        ({"type": "float", "strategy": "channel"}, "float", "fp8", ""),
        ({"type": "float", "strategy": "tensor"}, "float", "fp8", ""),
        ({"type": "float", "strategy": "block", "block_structure": [32, 32]}, "float", "fp8", ""),
        ("NVFP4A16", "nvfp4-pack", "int4", ""),
        ("MXFP4A16", "mxfp4-pack", "int4", ""),
    ],
)
def test_compressed_tensors(tmp_path, settings, layout, form, widened):
    is_preset = isinstance(settings, str)
    weights = (
        schemes.preset_name_to_scheme(settings, ["Linear"]).weights
        if is_preset
        else schemes.QuantizationArgs(**settings)
    )
    scheme = schemes.QuantizationScheme(targets=["Linear"], weights=weights)
    model = random_model("qwen3", **SHAPE).float()
    config = schemes.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    schemes.apply_quantization_config(model, config)
    for layer in (one for one in model.modules() if hasattr(one, "weight_scale")):
        groups = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
        shared = getattr(layer, "weight_global_scale", None)
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), weights, shared)
        layer.weight_scale.data = scales
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(
        model, quantization_format=f"{layout}-quantized"
    )
    compressor.compress_model(model)
    save(tmp_path, model.config, model.state_dict(), None)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    dequantized = {name: one for name, one in model.state_dict().items() if "weight_" not in name}
    assert_follows(tmp_path, dequantized, form, widened)


@pytest.mark.parametrize("turned", ["k_proj", "3.down_proj", "up_proj"])
def test_layers_that_share_an_input_may_differ_in_its_order(tmp_path, turned):
    folder, plain = save_recorded(
        tmp_path, "gptq4-shuffled", "qwen3-moe", moe_intermediate_size=128
    )
    tensors = load_file(folder / "model.safetensors")
    for stem in [
        name.removesuffix("g_idx") for name in tensors if name.endswith(f"{turned}.g_idx")
    ]:
        # Each input takes the place of the one eight after it.
        tensors[stem + "g_idx"] = tensors[stem + "g_idx"].roll(8)
        tensors[stem + "qweight"] = tensors[stem + "qweight"].roll(1, 0)
        plain[stem + "weight"] = plain[stem + "weight"].roll(8, 1)
    save_file(tensors, folder / "model.safetensors")
    assert_follows(folder, plain, "int4")


@pytest.mark.parametrize("outputs", [8, 128, 269])
@pytest.mark.parametrize(
    ("layout", "bits"), [("awq", 4), ("gptq", 4), ("gptq", 8), ("by_output", 4)]
)
def test_words_are_arranged_in_panels_at_any_size(layout, bits, outputs):
    def packed(levels):
        levels = levels.reshape(len(levels), -1, 32 // bits)
        return (levels << np.arange(0, 32, bits)).sum(-1).astype("<u4")

    random, outputs = np.random.default_rng(0), outputs // 8 * 8 if layout == "awq" else outputs
    levels, order = random.integers(2**bits, size=(outputs, 160)), random.permutation(160)
    if layout == "awq":
        stored = packed(levels.T.reshape(160, -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]])
    else:
        stored = packed(levels).T if layout == "gptq" else packed(levels)
    stored = stored.ravel().view(np.uint8)
    arranged = np.empty((outputs + -outputs % 16) * 20 * bits, np.uint8)
    arguments = Runtime("auto", [[], []]), stored, WordLayout[layout], outputs, 160, bits
    for given, wanted in [(order, levels[:, order]), (order[:0], levels)]:
        arrange_words(*arguments, given.astype(np.int32), arranged)
        rows = arranged.view("<u4").reshape(-1, 5 * bits, 16).swapaxes(1, 2).reshape(-1, 5 * bits)
        assert np.array_equal(rows[:outputs], packed(wanted))
    with pytest.raises(ValueError, match="each input once"):
        arrange_words(*arguments, np.zeros(160, np.int32), arranged)


@pytest.mark.parametrize("name", ["awq", "gptq4-shuffled"])
def test_rows_are_taken_from_across_panels(tmp_path, name):
    folder, _ = save_recorded(tmp_path, name)
    tensor = Checkpoint.open(folder).tensors["model.layers.0.mlp.up_proj.weight"]
    rows = [*range(5, 40), 127, 0, 64]
    assert np.array_equal(in_memory(tensor.take(rows)), in_memory(tensor)[rows])


def test_gpt_oss_in_mxfp4(tmp_path):
    model = random_model("gpt-oss", **SHAPE).float()
    tensors = {name: one.bfloat16() for name, one in model.state_dict().items()}
    for name, weights in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            shape = experts, outputs, inputs // 32
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(119, 124, shape, dtype=torch.uint8)
            weights.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    assert_follows(
        save(tmp_path, model.config, tensors, {"quant_method": "mxfp4"}), model.state_dict(), "int4"
    )
    stored = Checkpoint.open(tmp_path).tensors["model.layers.1.mlp.experts.down_proj"]
    expected = model.model.layers[1].mlp.experts.down_proj.data
    assert np.array_equal(in_memory(stored.item(3)), expected[3].T)


@pytest.mark.parametrize("square", [None, (32, 64), (128, 128), (24, 48)])
def test_fp8_as_transformers_stores_it(tmp_path, square):
    model = random_model("qwen3-moe", **SHAPE | {"moe_intermediate_size": 96}).float()
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    plain = dict(tensors)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        shape = tensors[name].shape
        rows, columns = square or shape
        scales = (1 + torch.rand(-(-shape[0] // rows), -(-shape[1] // columns))) * 0.002
        each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[
            : shape[0], : shape[1]
        ]
        tensors[name] = (tensors[name] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        plain[name] = tensors[name].float() * each
        tensors |= {f"{name}_scale_inv": scales} if square else {f"{name}_scale": scales[0, 0]}
    save(tmp_path, model.config, tensors, {"quant_method": "fp8", "weight_block_size": square})
    is_odd = square == (24, 48)
    assert_follows(tmp_path, plain, "int8" if is_odd else "fp8", "groups of 48" * is_odd)
    if square == (32, 64):
        wrong = {"quant_method": "fp8", "weight_block_size": [48, 48]}
        with pytest.raises(PaddockError, match=r"weight_scale_inv is .* does not fit"):
            Checkpoint.open(copy_model(tmp_path, tmp_path / "bad", quantization_config=wrong))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bits": 3}, "gptq: bits 3 is not supported"),
        ({"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ({"quant_method": "bitsandbytes"}, "its quant_method is 'bitsandbytes'"),
        ({"group_size": 64}, "scales is f16 .* does not fit its quantization"),
        ({"bits": 8}, "does not fit its quantization"),
        ({"quant_method": "awq"}, "does not fit its quantization"),
    ],
)
def test_a_quantization_that_is_unknown_or_not_the_files_is_named(tmp_path, change, cause):
    folder, _ = save_recorded(tmp_path / "good", "gptq4")
    with pytest.raises(PaddockError, match=cause):
        Checkpoint.open(copy_model(folder, tmp_path / "bad", quantization_config=GPTQ | change))
