"""Whole models, through the paged engine, against float32 transformers."""

import numpy as np
import pytest
import torch
from engines import make_engine, make_request, prompt_logprobs, run
from safetensors.torch import load_file, save_file
from tiny_models import PROSE, VOCAB_SIZE, copy_model, oracle_logprobs, save_tiny_model

from paddock.contract.errors import PaddockError
from paddock.text.tokenizer import Tokenizer
from paddock.worker import _kernels

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=300).tolist()
BACKENDS = [pytest.param({"instruction_set": isa}, id=isa) for isa in _kernels.instruction_sets()]
BACKENDS.append(pytest.param({"backend": "torch"}, id="torch"))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


def mean_distance(engine, tokens, oracle):
    expected = oracle[range(len(tokens) - 1), tokens[1:]].numpy()
    return np.abs(np.array(prompt_logprobs(engine, tokens)) - expected).mean()


@pytest.fixture(scope="module")
def real_prose(real_model):
    tokens = Tokenizer(real_model).encode(PROSE)
    return tokens, oracle_logprobs(real_model, tokens)


@pytest.mark.parametrize("backend", BACKENDS)
def test_real_model(real_model, real_prose, backend):
    engine = make_engine(real_model, threads=2, blocks=32, max_num_batched_tokens=100, **backend)
    distance = mean_distance(engine, *real_prose)
    print(f"mean distance from float32: {distance:.5f}")
    assert distance <= 0.03


# Loose bounds that catch a broken format. benchmarks/quality.py makes the fine comparison.
@pytest.mark.parametrize(
    ("formats", "most"),
    [
        ({"weights": "int8"}, 0.15),
        ({"weights": "int4"}, 0.6),
        ({"kv_cache_dtype": "bf16"}, 0.04),
        ({"kv_cache_dtype": "int8"}, 0.1),
        ({"kv_cache_dtype": "int4"}, 0.6),
    ],
)
def test_real_model_in_smaller_formats(real_model, real_prose, formats, most):
    engine = make_engine(real_model, threads=2, blocks=32, **formats)
    assert mean_distance(engine, *real_prose) <= most


@pytest.mark.parametrize("backend", BACKENDS)
def test_decoding_follows_the_oracle(tiny_model, backend):
    engine = make_engine(tiny_model, max_num_batched_tokens=64, **backend)
    outcome = run(engine, [make_request(1, TOKENS[:240], 40, temperature=1, logprobs=0)])[0][1]
    oracle = oracle_logprobs(tiny_model, TOKENS[:240] + outcome.tokens)
    expected = oracle[range(239, 279), outcome.tokens].numpy()
    assert np.abs([score.logprob for score in outcome.scores] - expected).mean() < 0.03


@pytest.mark.parametrize(
    ("weights", "variant"),
    [
        ("bf16", {"shard_size": "40KB"}),
        ("bf16", {"tie_word_embeddings": True}),
        ("bf16", {"num_key_value_heads": 6}),
        ("bf16", {"num_key_value_heads": 1, "head_dim": 128}),
        ("bf16", {"rope_parameters": LLAMA3_ROPE}),
        ("bf16", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
        ("f16", {"dtype": torch.float16}),
        ("f32", {"dtype": torch.float32}),
    ],
)
def test_variants_of_llama(tmp_path, weights, variant):
    folder = save_tiny_model(tmp_path, **variant)
    engine = make_engine(folder, weights=weights, instruction_set="portable")
    assert mean_distance(engine, TOKENS, oracle_logprobs(folder, TOKENS)) < 0.003


def test_a_config_that_does_not_match_the_weights_is_refused(tiny_model, tmp_path):
    with pytest.raises(PaddockError, match=r"gate_proj.weight has the shape \[150, 72\]"):
        make_engine(copy_model(tiny_model, tmp_path, intermediate_size=151))
    with pytest.raises(PaddockError, match=r"has 2 layers, but config\.json calls for 3"):
        make_engine(copy_model(tiny_model, tmp_path, num_hidden_layers=3))


def test_a_sequence_that_turns_to_nan_fails_alone(tiny_model, tmp_path):
    file = copy_model(tiny_model, tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, file)
    poisoned, healthy = make_request(1, [5, 0, 5], prompt_logprobs=0), make_request(2, [5] * 20)
    engine = make_engine(tmp_path)
    together, _ = run(engine, [poisoned, healthy])
    assert together[1].finish == "error"
    assert (
        together[2] == run(engine, [healthy])[0][2] == run(make_engine(tiny_model), [healthy])[0][2]
    )
