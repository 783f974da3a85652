"""An answer does not depend on its company: tokens and log-probabilities are equal, bit for bit."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from engines import make_engine, make_request, run
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import PROSE, VOCAB_SIZE

from paddock.contract.engine_config import WEIGHT_FORMATS
from paddock.contract.requests import (
    EngineRequest,
    Pool,
)
from paddock.text.tokenizer import Tokenizer
from paddock.worker import _kernels

STEMS = np.random.default_rng(0).integers(VOCAB_SIZE, size=(2, 300)).tolist()


@st.composite
def crowds(draw):
    crowd = []
    for number in range(draw(st.integers(1, 6))):
        stem = draw(st.sampled_from(STEMS))[: draw(st.sampled_from([1, 16, 31, 128, 250, 290]))]
        request = make_request(
            number,
            stem + draw(st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=5)),
            max_tokens=draw(st.integers(0, 40)),
            temperature=draw(st.sampled_from([0, 0.7, 1.5])),
            top_k=draw(st.sampled_from([0, 20])),
            top_p=draw(st.sampled_from([1, 0.8])),
            seed=draw(st.integers(-(2**63), 2**63 - 1)),
            logprobs=5,
            prompt_logprobs=draw(st.sampled_from([None, None, 2])),
        )
        crowd.append(request)
    return crowd


@pytest.mark.parametrize("isa", _kernels.instruction_sets())
@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
@settings(max_examples=20)
@given(
    crowd=crowds(),
    arrivals=st.lists(st.integers(0, 20), min_size=6, max_size=6),
    block_size=st.sampled_from([16, 48, 128]),
    threads=st.integers(1, 3),
    max_num_batched_tokens=st.sampled_from([3, 37, 512]),
    cache_tokens=st.sampled_from([384, 4096]),
    enable_prefix_caching=st.booleans(),
    kv_cache_dtype=st.sampled_from(list(_kernels.KvFormat.__members__)),
)
def test_any_crowd_on_any_engine(
    tiny_model,
    isa,
    weights,
    kv_cache_dtype,
    crowd,
    arrivals,
    block_size,
    cache_tokens,
    **engine_settings,
):
    arithmetic = {"instruction_set": isa, "weights": weights, "kv_cache_dtype": kv_cache_dtype}
    plain = make_engine(tiny_model, **arithmetic, enable_prefix_caching=False)
    alone = {request.id: run(plain, [request])[0][request.id] for request in crowd}
    engine = make_engine(
        tiny_model,
        **arithmetic,
        block_size=block_size,
        blocks=cache_tokens // block_size,
        **engine_settings,
    )
    assert run(engine, crowd, arrivals[: len(crowd)])[0] == alone


@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_real_model_preempted_cached_chunked_and_crowded(real_model, weights):
    prose = Tokenizer(real_model).encode(PROSE)
    crowd = [
        make_request(n, prose[start:end], 20, temperature=n % 2, top_p=0.9, seed=n, logprobs=20)
        for n, (start, end) in enumerate([(0, 250), (0, 140), (200, 320), (300, 310), (0, 130)])
    ]
    plain = make_engine(real_model, enable_prefix_caching=False, blocks=32, weights=weights)
    alone = {request.id: run(plain, [request])[0][request.id] for request in crowd}
    for block_size, blocks in [(16, 26), (128, 4)]:
        engine = make_engine(
            real_model,
            2,
            block_size=block_size,
            blocks=blocks,
            max_num_batched_tokens=75,
            weights=weights,
        )
        together, preemptions = run(engine, crowd)
        assert preemptions > 0
        assert together[1].cached_tokens == 128
        assert together == alone


@pytest.mark.parametrize("kept", [0, 1, 16, 29])
def test_a_replay_goes_on_exactly(tiny_model, kept):
    request = make_request(1, STEMS[0][:50], 30, temperature=1, seed=9, logprobs=3)
    whole = run(make_engine(tiny_model), [request])[0][1]
    request = replace(request, output=whole.tokens[:kept])
    rest = run(make_engine(tiny_model, threads=2), [request])[0][1]
    assert (rest.tokens, rest.scores) == (whole.tokens[kept:], whole.scores[kept:])


@pytest.mark.parametrize(
    "bad",
    [
        make_request(1, []),
        make_request(1, [VOCAB_SIZE]),
        make_request(1, [1] * 60, max_tokens=5),
        make_request(1, [1], grammar="before the vocabulary"),
        EngineRequest(1, [1], Pool("logits", [VOCAB_SIZE])),
    ],
)
def test_a_request_that_cannot_run_fails_alone(tiny_model, bad):
    outcomes, _ = run(make_engine(tiny_model, blocks=4), [bad, make_request(2, [1] * 60, 4)])
    assert outcomes[1].finish == "error"
    assert (outcomes[2].finish, len(outcomes[2].tokens)) == ("length", 4)


def test_an_abort_frees_blocks_before_the_next_step(tiny_model):
    engine = make_engine(tiny_model)
    engine.add(make_request(1, STEMS[0], 100))
    assert engine.step().stats.used_blocks == 19
    engine.abort(1)
    report = engine.step()
    assert (report.stats.used_blocks, list(report.outputs)) == (0, [])


@pytest.mark.parametrize(("budget", "turns"), [(256, [64, 64, 64, 8]), (2048, [200])])
def test_a_large_worker_reads_the_output_layer_once_a_step(tiny_model, budget, turns):
    engine = make_engine(tiny_model, max_num_batched_tokens=budget, max_num_seqs=256)
    requests = [make_request(n, [n + 3], 1, logprobs=1) for n in range(200)]
    with mock.patch.object(engine.backend, "logits", wraps=engine.backend.logits) as logits:
        outcomes, _ = run(engine, requests)
    assert [len(call.args[0]) for call in logits.call_args_list] == turns
    assert outcomes[199] == run(make_engine(tiny_model), requests[199:])[0][199]
