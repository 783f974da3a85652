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
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from paddock.contract.errors import PaddockError
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.gguf.layout import QUANTIZED_TYPES
from paddock.models.files.stored import GGUF, StoredTensor
from paddock.models.files.tensors import TensorIndex
from paddock.models.graph.weights import Matrix, Weight
from paddock.worker._kernels import Runtime, WordLayout, arrange_words, instruction_sets
from paddock.worker.backends.weights import WeightReader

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
    "gptq4-shuffled": (GPTQ, "int4", ""),
    "gptq8-whole-rows": (GPTQ | {"bits": 8, "group_size": -1}, "int8", ""),
}


def in_memory(tensor, form=None, isa="auto"):
    """A matrix, or several stacked, as the kernels hold it."""
    parts = dict(enumerate([tensor] if isinstance(tensor, StoredTensor) else tensor))
    reader = WeightReader(TensorIndex({str(n): one for n, one in parts.items()}), 1, lambda _: None)
    named = tuple(Weight(str(n), one.shape) for n, one in parts.items())
    matrix = reader.pack(Runtime(isa, [[]]), Matrix(named, format=form or tensor.own_format), 0)
    weights = np.empty((matrix.outputs, matrix.inputs), np.float32)
    matrix.unpack(weights)
    return weights


def assert_same_weights(tensor, expected, is_kept):
    """Kept integers differ by the f16 rounding of scales and offsets; others by a step too."""
    expected = np.asarray(expected, np.float32)
    peaks = np.abs(expected).reshape(len(expected), -1, 32).max(-1).repeat(32, -1)
    least = 128 * 2.0**-25  # f16 has no finer scale
    errors = np.abs(in_memory(tensor) - expected)
    assert (errors <= least + peaks / (500 if is_kept else 120)).all()


def save(folder, config, tensors, quantization):
    folder.mkdir(exist_ok=True)
    stored = config.to_dict() | {"quantization_config": quantization}
    stored = {key: value for key, value in stored.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(stored))
    save_file(
        {name: one.contiguous().clone() for name, one in tensors.items()},
        folder / "model.safetensors",
    )
    return folder


def assert_follows(folder, dequantized, form, widened=""):
    checkpoint = Checkpoint.open(folder)
    assert checkpoint.stored_format == form
    notes = [f"weights stored as {widened} are widened to int8 in memory"] if widened else []
    assert list(checkpoint.notes(form)) == notes
    for name, weights in dequantized.items():
        if (
            name in checkpoint.tensors
            and checkpoint.tensors[name].is_quantized
            and weights.dim() == 2
        ):
            assert_same_weights(checkpoint.tensors[name], weights.float(), not widened)

    save(folder / "dequantized", AutoConfig.from_pretrained(folder), dequantized, None)
    expected = oracle_logprobs(folder / "dequantized", TOKENS)[range(59), TOKENS[1:]].numpy()
    exact = prompt_logprobs(make_engine(folder, weights="f32", kv_cache_dtype="f32"), TOKENS)
    assert np.abs(exact - expected).max() < 0.02
    # As stored, activations and the vocabulary's layers are rounded to 8 bits too.
    stored = prompt_logprobs(make_engine(folder, weights=form), TOKENS)
    assert np.abs(stored - expected).mean() < 0.05
    assert prompt_logprobs(make_engine(folder, [2, 1, 3], weights=form), TOKENS) == stored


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
    save(tmp_path, model.config, model.state_dict(), None)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    dequantized = {name: one for name, one in model.state_dict().items() if "weight_" not in name}
    assert_follows(tmp_path, dequantized, form, widened)


@pytest.mark.parametrize(
    ("turned", "widened"),
    [("k_proj", ""), ("3.down_proj", ""), ("up_proj", "groups in an irregular order")],
)
def test_layers_that_share_an_input_may_differ_in_its_order(tmp_path, turned, widened):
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
    assert_follows(folder, plain, "int8" if widened else "int4", widened)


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


ROUNDED_TYPES = ["Q5_1", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "NVFP4", "IQ1_M", "IQ2_XS", "IQ2_S"]


def random_gguf(folder, name, outputs=21):
    """The package cannot write most types, so these are random blocks whose scales are sane."""
    kind = gguf.GGMLQuantizationType[name]
    weights_in_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    inputs = 768 if weights_in_block == 256 else 704
    count = outputs * inputs // weights_in_block
    blocks = np.random.default_rng(0).integers(256, size=(100 * count, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(-1)
    data = blocks[(peaks > 1) & (peaks < 100)][:count].reshape(outputs, -1)
    (folder / name).write_bytes(data.tobytes())
    tensor = StoredTensor(folder / name, 0, data.size, GGUF + name.lower(), (outputs, inputs))
    return tensor, gguf.dequantize(data, kind)


@pytest.mark.parametrize("name", [name.upper() for name in QUANTIZED_TYPES])
def test_gguf_types(tmp_path, name):
    tensor, expected = random_gguf(tmp_path, name)
    assert tensor.own_format == ("int4" if name.startswith("Q4") else "int8")
    assert_same_weights(tensor, expected, name not in ROUNDED_TYPES)
    assert np.allclose(in_memory(tensor, "f32"), expected, rtol=0, atol=1e-4)
    for isa in instruction_sets():
        assert np.array_equal(in_memory(tensor, isa=isa), in_memory(tensor))


@pytest.mark.parametrize(
    ("names", "form"),
    [
        (["Q5_K", "IQ3_S", "Q6_K"], "int8"),
        (["Q4_1", "Q4_0"], "int4"),
        (["Q4_K", "Q6_K", "TQ1_0"], "int8"),
        (["Q8_0", "NVFP4"], "f32"),
    ],
)
def test_matrices_of_several_types_that_meet_inside_a_panel(tmp_path, names, form):
    sizes = zip(names, (21, 3, 30), strict=False)
    tensors, expected = zip(*(random_gguf(tmp_path, *size) for size in sizes), strict=True)
    errors = np.abs(in_memory(tensors, form) - np.concatenate(expected))
    assert (errors.max(-1) <= np.abs(np.concatenate(expected)).max(-1) / 120).all()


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
