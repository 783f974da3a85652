import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from paddock.worker import _kernels
from paddock.worker.engine.sampler import uniform


@pytest.fixture(params=_kernels.instruction_sets(), scope="module")
def runtime(request):
    return _kernels.Runtime(request.param, [[], []])


def sample(runtime, logits, draws=(0.5,), temperature=1.0, top_k=0, top_p=1.0, known=-1, top=-1):
    rows = np.tile(np.asarray(logits, np.float32), (len(draws), 1))
    return runtime.sample(rows, [(temperature, top_k, top_p, draw, known, top) for draw in draws])


@settings(max_examples=40)
@given(
    size=st.sampled_from([1, 2, 17, 300]),
    temperature=st.sampled_from([0.05, 0.7, 1.0, 5.0]),
    top_k=st.sampled_from([0, 1, 5, 100, 1000]),
    top_p=st.sampled_from([1e-9, 0.3, 0.9, 0.999, 1.0]),
    seed=st.integers(0, 1000),
)
def test_the_distribution_is_that_of_transformers(runtime, size, temperature, top_k, top_p, seed):
    logits = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
    scores = TemperatureLogitsWarper(temperature)(None, torch.tensor(logits)[None].double())
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or size)(None, scores))
    expected = scores[0].softmax(-1).numpy()
    # Evenly spaced draws hit each token in proportion to its probability, give or take one.
    draws = (np.arange(2000) + 0.5) / 2000
    tokens = [token for token, _, _ in sample(runtime, logits, draws, temperature, top_k, top_p)]
    counts = np.bincount(tokens, minlength=size)
    assert np.abs(counts - 2000 * expected).max() <= 1.01
    assert not counts[expected == 0].any()


@pytest.mark.parametrize("temperature", [0, 1e-45, 1e-30, 1e-7, 1e-5])
def test_a_tiny_temperature_is_greedy(runtime, temperature):
    assert sample(runtime, [1, 80, -3, 79.9], [0.999], temperature)[0][0] == 1


def test_ties_go_to_the_lowest_token(runtime):
    logits = [0, 5, 5, 5]
    assert sample(runtime, logits, temperature=0)[0][0] == 1
    assert sample(runtime, logits, [0.999], top_k=2)[0][0] == 2
    assert sample(runtime, logits, [0.999], top_p=0.5)[0][0] == 2


def test_logprobs_are_the_models_own(runtime):
    logits = np.random.default_rng(0).normal(0, 8, 49153).astype(np.float32)
    expected = torch.tensor(logits).double().log_softmax(-1)
    [(token, logprob, top)] = sample(runtime, logits, temperature=0.3, top_k=2, top=20)
    assert logprob == pytest.approx(expected[token].item(), abs=1e-5)
    assert [token for token, _ in top] == expected.topk(20).indices.tolist()
    assert [value for _, value in top] == pytest.approx(expected.topk(20).values.tolist(), abs=1e-5)
    assert sample(runtime, logits, known=7, top=0) == [
        (7, pytest.approx(expected[7].item(), abs=1e-5), [])
    ]


@pytest.mark.parametrize("logits", [[np.nan] * 3, [0, np.inf, 1], [-np.inf] * 3])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(runtime, logits, temperature):
    assert sample(runtime, logits, temperature=temperature)[0][0] == -1


def test_random_numbers_are_uniform_and_differ_by_seed_choice_and_position():
    draws = [uniform(s, c, p) for s in range(-10, 10) for c in range(20) for p in range(50)]
    assert len(set(draws)) == len(draws)
    counts, _ = np.histogram(draws, bins=20, range=(0, 1))
    assert ((counts - 1000) ** 2 / 1000).sum() < 43.8  # chi-squared, 19 degrees, p = 0.001
