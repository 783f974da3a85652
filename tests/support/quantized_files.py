"""Writes a quantized checkpoint, and holds it to its dequantized weights."""

import json

import numpy as np
import torch
from engines import make_engine, prompt_logprobs
from held_weights import in_memory
from safetensors.torch import save_file
from tiny_models import VOCAB_SIZE, oracle_logprobs
from transformers import AutoConfig

from paddock.models.checkpoint import Checkpoint

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=60).tolist()


def assert_same_weights(tensor, expected, is_kept):
    """The libraries round their products. What is widened differs by a step too."""
    epsilon = max(torch.finfo(expected.dtype).eps, 1e-6)
    expected = expected.float().numpy()
    peaks = np.abs(expected).reshape(len(expected), -1, 32).max(-1).repeat(32, -1)
    errors = np.abs(in_memory(tensor) - expected)
    assert (errors <= (np.abs(expected) * epsilon + 1e-7 if is_kept else peaks / 120)).all()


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
            assert_same_weights(checkpoint.tensors[name], weights, not widened)

    save(folder / "dequantized", AutoConfig.from_pretrained(folder), dequantized, None)
    expected = oracle_logprobs(folder / "dequantized", TOKENS)[range(59), TOKENS[1:]].numpy()
    exact = prompt_logprobs(make_engine(folder, weights="f32", kv_cache_dtype="f32"), TOKENS)
    assert np.abs(exact - expected).max() < 0.02
    # As stored, activations and the vocabulary's layers are rounded to 8 bits too.
    stored = prompt_logprobs(make_engine(folder, weights=form), TOKENS)
    assert np.abs(stored - expected).mean() < 0.07
    assert prompt_logprobs(make_engine(folder, [2, 1, 3], weights=form), TOKENS) == stored
