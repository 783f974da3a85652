"""Checkpoints that come quantized, against their own libraries' dequantization."""

import json
from pathlib import Path

import compressed_tensors
import compressed_tensors.quantization as schemes
import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.quantization.utils import calculate_qparams
from engines import make_engine, prompt_logprobs
from safetensors.torch import load_file, save_file
from tiny_families import random_model
from tiny_models import VOCAB_SIZE, copy_model, oracle_logprobs
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from paddock.checkpoint import Checkpoint
from paddock.checkpoint.stored import GGUF, StoredTensor
from paddock.errors import PaddockError
from paddock.worker._kernels import Runtime
from paddock.worker.ops.native import pack
from paddock.worker.ops.stored import WeightReader

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=60).tolist()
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
    "gptq4-shuffled": (GPTQ, "int8", "groups in activation order"),
    "gptq8-whole-rows": (GPTQ | {"bits": 8, "group_size": -1}, "int8", ""),
}


def in_memory(tensor):
    """A matrix as the kernels hold it."""
    reader = WeightReader(1, lambda _: None)
    matrix = pack(Runtime("auto", [[]]), reader, [tensor], tensor.own_format)
    weights = np.empty((matrix.outputs, matrix.inputs), np.float32)
    matrix.unpack(weights)
    return weights


def assert_same_weights(tensor, expected, is_kept):
    """Kept integers differ by the f16 rounding of scales and offsets; others by a step too."""
    expected = np.asarray(expected, np.float32)
    peaks = np.abs(expected).reshape(len(expected), -1, 32).max(-1).repeat(32, -1)
    assert (np.abs(in_memory(tensor) - expected) <= peaks / (500 if is_kept else 120)).all()


def save(folder, model, tensors, quantization):
    folder.mkdir(exist_ok=True)
    model.config.to_json_file(folder / "config.json")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    save_file(
        {name: one.contiguous().clone() for name, one in tensors.items()},
        folder / "model.safetensors",
    )
    return folder


def assert_follows(folder, dequantized, form, widened=""):
    checkpoint = Checkpoint.open(folder)
    assert checkpoint.config.stored_format == form
    notes = [f"weights stored as {widened} are widened to int8 in memory"] if widened else []
    assert list(checkpoint.notes(form)) == notes
    for name, weights in dequantized.state_dict().items():
        if (
            name in checkpoint.tensors
            and checkpoint.tensors[name].is_quantized
            and weights.dim() == 2
        ):
            assert_same_weights(checkpoint.tensors[name], weights.float(), not widened)

    dequantized.save_pretrained(folder / "dequantized")
    expected = oracle_logprobs(folder / "dequantized", TOKENS)[range(59), TOKENS[1:]].numpy()
    exact = prompt_logprobs(make_engine(folder, weights="f32", kv_format="f32"), TOKENS)
    assert np.abs(exact - expected).max() < 0.02
    # As stored, activations and the vocabulary's layers are rounded to 8 bits too.
    assert (
        np.abs(prompt_logprobs(make_engine(folder, weights=form), TOKENS) - expected).mean() < 0.05
    )


def save_recorded(folder, name):
    recorded = load_file(Path(__file__).with_name(f"{name}.safetensors"))
    model, tensors = random_model("qwen2", **SHAPE).float(), {}
    for key, weights in model.state_dict().items():
        if not key.endswith("proj.weight"):
            tensors[key] = weights.half()
            weights.copy_(tensors[key])
            continue
        role = "inward." if len(weights) == 128 else "outward."
        parts = {part.removeprefix(role): one for part, one in recorded.items() if role in part}
        weights.copy_(parts.pop("expected"))
        tensors |= {key.replace("weight", part): one for part, one in parts.items()}
    return save(folder, model, tensors, RECORDED[name][0]), model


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
    ],
)
def test_compressed_tensors(tmp_path, settings, layout, form, widened):
    weights = schemes.QuantizationArgs(**settings)
    scheme = schemes.QuantizationScheme(targets=["Linear"], weights=weights)
    model = random_model("qwen3", **SHAPE).float()
    config = schemes.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    schemes.apply_quantization_config(model, config)
    for layer in (one for one in model.modules() if hasattr(one, "weight_scale")):
        groups = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), weights)
        layer.weight_scale.data = scales
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(
        model, quantization_format=f"{layout}-quantized"
    )
    compressor.compress_model(model)
    save(tmp_path, model, model.state_dict(), None)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    dequantized = random_model("qwen3", **SHAPE).float()
    dequantized.load_state_dict(model.state_dict(), strict=False)
    assert_follows(tmp_path, dequantized, form, widened)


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
    assert_follows(save(tmp_path, model, tensors, {"quant_method": "mxfp4"}), model, "int4")
    stored = Checkpoint.open(tmp_path).tensors["model.layers.1.mlp.experts.down_proj"]
    expected = model.model.layers[1].mlp.experts.down_proj.data
    assert np.array_equal(in_memory(stored.item(3)), expected[3].T)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "int4") for name in ("Q4_0", "Q4_1", "Q4_K")),
        *((name, "int8") for name in ("Q8_0", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q5_K", "Q6_K")),
        *((name, "int8") for name in ("IQ2_XS", "IQ3_S", "IQ4_NL", "IQ4_XS", "TQ2_0", "MXFP4")),
    ],
)
def test_gguf_types(tmp_path, name, form):
    """The package cannot write most types, so these are random blocks whose scales are sane."""
    kind = gguf.GGMLQuantizationType[name]
    weights_in_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = 21 * 768 // weights_in_block
    blocks = np.random.default_rng(0).integers(256, size=(100 * count, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(-1)
    data = blocks[(peaks > 1) & (peaks < 100)][:count].reshape(21, -1)
    (tmp_path / "blocks").write_bytes(data.tobytes())
    tensor = StoredTensor(tmp_path / "blocks", 0, data.size, GGUF + name.lower(), (21, 768))
    assert tensor.own_format == form
    assert_same_weights(tensor, gguf.dequantize(data, kind), form == "int4" or name == "Q8_0")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bits": 3}, "gptq with bits 3 is not supported"),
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
