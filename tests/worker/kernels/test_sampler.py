from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from paddock.contract.sampling import SamplingParams
from paddock.worker import _kernels
from paddock.worker.engine.sampler import uniform


@pytest.fixture(params=_kernels.instruction_sets(), scope="module")
def runtime(request):
    return _kernels.Runtime(request.param, [[], []])


def sample(runtime, logits, draws=(0.5,), temperature=1.0, top_k=0, top_p=1.0, **more):
    rows = np.tile(np.asarray(logits, np.float32), (len(draws), 1))
    params = _kernels.Sampling(SamplingParams(temperature, top_k, top_p, more.get("min_p", 0)))
    rest = more.get("known", -1), more.get("top", -1), more.get("rules")
    return runtime.sample(rows, [(params, draw, *rest) for draw in draws])


def make_rules(size, prompt=(), penalties=(1, 0, 0), bias=(), stops=(), min_tokens=0, allowed=None):
    names = "repetition_penalty", "frequency_penalty", "presence_penalty"
    unchecked = vars(SamplingParams()) | dict(zip(names, penalties, strict=True))
    params = _kernels.Sampling(SimpleNamespace(**unchecked))
    rules = _kernels.LogitRules(size, prompt, params, list(bias), stops, min_tokens)
    if allowed is not None:
        rules.allow(np.packbits([*allowed, *[0] * 32], bitorder="little").tobytes())
    return rules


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


@settings(max_examples=120)
@given(
    repetition=st.sampled_from([1.0, 0.5, 1.3]),
    frequency=st.sampled_from([0, -0.4, 1.1]),
    presence=st.sampled_from([0, -2, 0.7]),
    bias=st.dictionaries(st.integers(1, 69), st.sampled_from([-100.0, -1.0, 3.0]), max_size=4),
    min_tokens=st.sampled_from([0, 12, 13]),
    masked=st.booleans(),
    shape=st.tuples(
        st.sampled_from([0.6, 2.0]), st.sampled_from([0, 9]), st.sampled_from([0.8, 1])
    ),
    min_p=st.sampled_from([0, 0.05, 1]),
    seed=st.integers(0, 1000),
)
def test_every_step_in_its_order_agrees_with_transformers(
    runtime, repetition, frequency, presence, bias, min_tokens, masked, shape, min_p, seed
):
    chance, (temperature, top_k, top_p) = np.random.default_rng(seed), shape
    logits = chance.normal(0, 2, 70).astype(np.float32)
    prompt, output = chance.integers(70, size=20).tolist(), chance.integers(20, size=12).tolist()
    stops = logits.argsort()[-2:].tolist()
    allowed = chance.random(70) < 0.6 if masked else None
    penalties = repetition, frequency, presence
    rules = make_rules(70, prompt, penalties, bias.items(), stops, min_tokens, allowed)
    for token in output:
        rules.accept(token)

    counts = torch.tensor(np.bincount(output, minlength=70))
    steps = [
        lambda _, x: x.masked_fill(~torch.tensor(allowed), -torch.inf) if masked else x,
        SequenceBiasLogitsProcessor([[[t], amount] for t, amount in ({1: 0.0} | bias).items()]),
        MinNewTokensLengthLogitsProcessor(len(prompt), min_tokens, stops),
        RepetitionPenaltyLogitsProcessor(repetition),
        lambda _, x: x - frequency * counts - presence * (counts > 0),  # OpenAI's formula
        TemperatureLogitsWarper(temperature),
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or 70),
        TopPLogitsWarper(top_p),
    ]
    scores = torch.tensor(logits)[None]
    for step in steps:
        scores = step(torch.tensor([prompt + output]), scores)
    expected = scores[0].double().softmax(-1).numpy()

    draws = (np.arange(1000) + 0.5) / 1000
    sampled = sample(runtime, logits, draws, *shape, min_p=min_p, rules=rules, top=0)
    hits = np.bincount([token for token, _, _ in sampled], minlength=70)
    assert np.abs(hits - 1000 * expected).max() <= 1.02
    assert not hits[expected == 0].any()
    token, logprob, _ = sampled[0]
    assert logprob == pytest.approx(torch.tensor(logits).log_softmax(-1)[token].item(), abs=1e-5)
    assert sample(runtime, logits, temperature=0, rules=rules)[0][0] == expected.argmax()


@pytest.mark.parametrize("draw", [0, 1 - 2**-53])
@pytest.mark.parametrize("shape", [(1e6, 0, 1), (1, 3, 1), (1, 0, 0.999999), (0, 0, 1)])
def test_a_masked_token_is_never_drawn(runtime, draw, shape):
    rules = make_rules(4, allowed=[0, 0, 1, 0])
    assert sample(runtime, [90, 90, -90, 90], [draw], *shape, rules=rules)[0][0] == 2


def test_a_complete_grammar_may_end_before_min_tokens(runtime):
    rules = make_rules(3, stops=[1], min_tokens=5, allowed=[0, 1, 0])
    assert sample(runtime, [3, 2, 1], rules=rules)[0][0] == 1


@pytest.mark.parametrize(("penalty", "token"), [(1e-38, 1), (1e38, 2)])
def test_an_extreme_penalty_overflows_nothing(runtime, penalty, token):
    rules = make_rules(3, prompt=[0, 1], penalties=(penalty, 0, 0))
    assert sample(runtime, [-50, 50, 40], rules=rules)[0][0] == token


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


def wide_logits(chance, size, kind):
    logits = chance.normal(0, 3, size).astype(np.float32)
    if kind == "tied":
        return logits.round()
    if kind == "peaked":
        logits[chance.integers(size, size=5)] += 20
    return logits * (kind != "flat")


WIDE = {
    "size": st.sampled_from([4096, 4097, 20_011]),
    "kind": st.sampled_from(["normal", "tied", "peaked", "flat"]),
    "seed": st.integers(0, 1000),
}


@settings(max_examples=60)
@given(
    temperature=st.sampled_from([0.05, 1.0, 50.0]),
    top_k=st.sampled_from([0, 0, 3, 40, 5000]),
    top_p=st.sampled_from([1e-9, 0.47, 0.93, 0.9999, 1.0]),
    **WIDE,
)
def test_a_draw_from_many_blocks_inverts_the_sorted_nucleus(
    runtime, temperature, top_k, top_p, size, kind, seed
):
    chance = np.random.default_rng(seed)
    logits, draw = wide_logits(chance, size, kind), chance.random()
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    order = np.argsort(-logits, kind="stable")[: top_k or size]
    reached = weights[order].cumsum() / weights[order].sum()
    [(token, _, _)] = sample(runtime, logits, [draw], temperature, top_k, top_p)

    def is_drawn(count):
        kept = np.sort(order[:count])
        before, own = weights[kept[kept < token]].sum(), weights[token]
        return token in kept and before - 1e-4 <= draw * weights[kept].sum() <= before + own * 1.01

    # Rounding may move the nucleus's edge a little.
    least, most = np.searchsorted(reached, [top_p - 1e-6, top_p + 1e-6]) + 1
    assert any(map(is_drawn, range(least, min(most, len(order)) + 1)))


@settings(max_examples=60)
@given(threads=st.sampled_from([2, 3, 12]), rows=st.integers(1, 7), **WIDE)
def test_the_bits_are_the_same_for_any_threads_and_batch(runtime, threads, rows, size, kind, seed):
    chance = np.random.default_rng(seed)
    logits = np.stack([wide_logits(chance, size, kind) for _ in range(rows)])

    def any_of(*options):
        return options[chance.integers(len(options))]

    def request(row):
        shape = any_of(0, 0.7, 1, 9), any_of(0, 0, 40), any_of(0.5, 0.95, 1), any_of(0, 0.01)
        prompt, allowed = chance.integers(size, size=99).tolist(), chance.random(size) < 0.5
        rules = make_rules(size, prompt, (1.3, 0, 0), [(7, 5.0)], [int(row.argmax())], 1, allowed)
        rest = any_of(-1, -1, -1, size - 1), any_of(-1, 0, 20), any_of(None, rules)
        return _kernels.Sampling(SamplingParams(*shape)), chance.random(), *rest

    requests = list(map(request, logits))
    one, many = (_kernels.Runtime(runtime.instruction_set, [[]] * n) for n in (1, threads))
    alone = [one.sample(logits[row : row + 1], [requests[row]])[0] for row in range(rows)]
    assert min(token for token, _, _ in alone) >= 0
    assert many.sample(logits, requests) == alone


def test_rules_and_faults_reach_every_block(runtime):
    logits = np.arange(10_000, dtype=np.float32)
    rules = make_rules(10_000, stops=[8999], min_tokens=1, allowed=logits < 9000)
    assert sample(runtime, logits, temperature=0, rules=rules)[0][0] == 8998
    logits[5000] = np.nan
    for shape in [(1, 0, 1), (1, 5, 1), (1, 0, 0.9)]:
        assert sample(runtime, logits, [0.5], *shape)[0][0] == -1
