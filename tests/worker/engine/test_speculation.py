"""Drafts change no token, and are made only when they pay. The clock here is a simulated one."""

import functools
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from engines import biased, make_engine, make_request, run
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_families import save_family
from tiny_models import VOCAB_SIZE

from paddock.contract.engine_config import EngineConfig
from paddock.worker.engine import engine as engine_module
from paddock.worker.engine.speculation import speculator
from paddock.worker.engine.speculation.estimates import Experts, Odds, StepTime
from paddock.worker.engine.speculation.lookup import FIRST_CHANCES, Lookup

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=120).tolist()
# Seconds to read the weights, and to compute a row.
ROWS_ARE_FREE, LIKE_A_CPU, ROWS_ARE_ALL = (1, 1e-4), (0.03, 0.005), (0.001, 0.03)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(
        lambda family, **changes: save_family(tmp_path_factory.mktemp("family"), family, **changes)
    )


@pytest.fixture(scope="module", autouse=True)
def clock():
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine_module, "time", clock)
        patch.setattr(speculator, "time", clock)
        yield clock


def timed_engine(
    clock, folder, times, lookup=False, draft=None, draft_share=0.1, draft_weights="int4", **changes
):
    """In int4, a draft model is often wrong even about itself."""
    with mock.patch.object(EngineConfig, "draft_weights", return_value=draft_weights):
        engine = make_engine(
            folder,
            draft=draft,
            prompt_lookup=lookup,
            max_draft_tokens=7,
            max_model_len=512,
            **changes,
        )

    def charge(backend, share):
        def forward(tokens, *rest, real=backend.forward):
            reading = times[0](len(tokens)) if callable(times[0]) else times[0]
            clock.now += share * math.hypot(reading, times[1] * len(tokens))
            real(tokens, *rest)

        backend.forward = forward

    charge(engine.backend, 1)
    if draft:
        model = engine.speculator.model
        model.relative_time = model.usual_time = model.relative_size = draft_share
        charge(model.backend, draft_share)
    return engine


def narrow(request, tokens):
    """With few tokens to choose from, a text repeats itself in part."""
    return biased(request, dict.fromkeys(tokens, 30))


@st.composite
def crowds(draw):
    crowd = []
    for number in range(draw(st.integers(1, 4))):
        request = make_request(
            number,
            TOKENS[: draw(st.sampled_from([1, 15, 64, 120]))],
            max_tokens=draw(st.sampled_from([2, 3, 40, 70])),
            temperature=draw(st.sampled_from([0, 0.05, 1])),
            seed=number,
            logprobs=2,
            stop_tokens=draw(st.sampled_from([[], range(20)])),
            frequency_penalty=draw(st.sampled_from([0, 0, 0.3])),
        )
        crowd.append(narrow(request, draw(st.sampled_from([[], [30, 31], [30]]))))
    return crowd


@pytest.mark.parametrize("family", ["phi3", "qwen3.5", "gemma4-edge"])
def test_drafts_change_nothing(clock, saved, family):
    saved_steps = {"lookup": 0, "model": 0}

    @settings(max_examples=25)
    @given(
        crowd=crowds(),
        lookup=st.booleans(),
        draft=st.sampled_from([None, saved(family), saved("qwen3", vocab_size=VOCAB_SIZE - 50)]),
        blocks=st.sampled_from([12, 64]),
        max_num_batched_tokens=st.sampled_from([5, 100]),
        threads=st.sampled_from([1, [1, 2]]),
    )
    def check(crowd, draft, **changes):
        plain = make_engine(saved(family), enable_prefix_caching=False, max_model_len=512)
        alone = {request.id: run(plain, [request])[0][request.id] for request in crowd}
        engine = timed_engine(clock, saved(family), ROWS_ARE_FREE, draft=draft, **changes)
        assert (together := run(engine, crowd)[0]) == alone
        for outcome in together.values():
            saved_steps["model" if draft else "lookup"] += len(outcome.tokens) - outcome.steps
        if draft:
            engine.speculator.model.cache.pool.audit([])

        # What accepted drafts left in the prefix cache is sound too.
        again = make_request(9, [*crowd[0].prompt, *alone[0].tokens], 2, logprobs=2)
        if len(again.prompt) + 2 <= 16 * changes["blocks"]:
            assert run(engine, [again])[0] == run(plain, [again])[0]

    check()
    assert min(saved_steps.values()) > 20


def seconds_for(clock, engine, batches):
    started = clock.now
    for batch in batches:
        run(engine, batch)
    return clock.now - started


def requests(count, temperature, at_once=1):
    made = [
        make_request(n, TOKENS[n : n + 40], 100, temperature=temperature, seed=n)
        for n in range(count)
    ]
    return [made[start : start + at_once] for start in range(0, count, at_once)]


@pytest.mark.parametrize("times", [LIKE_A_CPU, ROWS_ARE_ALL])
@pytest.mark.parametrize("at_once", [1, 8])
def test_drafts_that_are_wrong_stop(clock, saved, times, at_once):
    model = saved("llama3")  # with three tokens at random, matches abound and say nothing
    work = [[narrow(one, [30, 31, 32]) for one in batch] for batch in requests(8, 2, at_once)]
    plain = seconds_for(clock, timed_engine(clock, model, times), work)
    for drafters in [{"lookup": True}, {"draft": saved("qwen3"), "draft_share": 0.4}]:
        assert (
            seconds_for(clock, timed_engine(clock, model, times, **drafters), work) < 1.03 * plain
        )


@pytest.mark.parametrize("choices", [2, 3])
def test_a_recurrent_model_loses_nothing_by_wrong_guesses(clock, saved, choices):
    work = [[narrow(one, range(30, 30 + choices))] for [one] in requests(8, 2)]
    plain, guessing = (
        seconds_for(clock, timed_engine(clock, saved("qwen3.5"), LIKE_A_CPU, lookup), work)
        for lookup in (False, True)
    )
    assert guessing < 1.03 * plain


@pytest.mark.parametrize("choices", [2, 3])
def test_a_guess_must_pay_for_the_experts_that_it_reads(clock, saved, choices):
    model = saved("qwen3-moe", num_experts=64, num_experts_per_tok=4, moe_intermediate_size=160)
    times = lambda rows: 0.006 + 0.024 * 16 * (1 - (15 / 16) ** rows), 0.003
    work = [[narrow(one, range(30, 30 + choices))] for [one] in requests(8, 2)]
    plain, guessing = (
        seconds_for(clock, timed_engine(clock, model, times, lookup), work)
        for lookup in (False, True)
    )
    assert guessing < 1.01 * plain


def test_a_full_batch_searches_no_text(clock, saved):
    engine = timed_engine(clock, saved("llama3"), LIKE_A_CPU, lookup=True)
    run(engine, requests(1, 1)[0])
    with mock.patch.object(speculator, "Lookup", wraps=Lookup) as made:
        run(engine, [make_request(n, TOKENS[:4], 8) for n in range(60)])
        assert not made.called
        run(engine, requests(1, 1)[0])
        assert made.called


def test_drafts_that_are_right_grow(clock, saved):
    work, model = requests(4, 0), saved("llama3")
    plain = seconds_for(clock, timed_engine(clock, model, LIKE_A_CPU), work)
    assert (
        seconds_for(clock, timed_engine(clock, model, LIKE_A_CPU, draft=model), work) < 0.8 * plain
    )
    work = [[narrow(request, [30])] for [request] in work]
    assert seconds_for(clock, timed_engine(clock, model, LIKE_A_CPU, True), work) < 0.4 * plain


@pytest.mark.parametrize("family", ["llama3", "qwen3.5"])
def test_a_model_that_drafts_for_itself_is_always_right(clock, saved, family):
    model = saved(family)
    engine = timed_engine(clock, model, ROWS_ARE_FREE, draft=model, draft_weights="bf16")
    for [request] in requests(3, temperature=1):
        engine.add(request)
    steps = []
    while not engine.is_idle():
        steps.append(engine.step())
    updates = sum(len(step.outputs) for step in steps)
    assert sum(step.drafted_tokens for step in steps) == 300 - updates > 200
    assert sum(step.accepted_tokens for step in steps) == 300 - updates


@settings(max_examples=200)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 30))
def test_lookup_follows_a_longest_match(text, known):
    tokens = text[:known]
    lookup = Lookup(tokens, Odds(FIRST_CHANCES))
    tokens += text[known:]
    followers = [
        {text[end] for end in range(size, len(text)) if text[end - size : end] == text[-size:]}
        for size in range(len(text), 0, -1)
    ]
    allowed, guesses = next(filter(None, followers), None), lookup.guess(3)
    assert guesses[0].token in allowed if allowed else not guesses


def test_lookup_resumes_after_an_edit():
    tokens = [1, 9, 2, 3, 4, 5, 9, 6, 7, 9, 8, 0, 2, 3, 4]
    lookup = Lookup(tokens, Odds(FIRST_CHANCES))
    tokens += [77, 9]
    assert [guess.token for guess in lookup.guess(2)] == [6, 7]


def test_lookup_catches_up_with_many_tokens_in_one_search():
    tokens = [1, 2]
    lookup = Lookup(tokens, Odds(FIRST_CHANCES))
    tokens += [*range(3, 500), 70, 71]
    with mock.patch.object(lookup, "_search", wraps=lookup._search) as search:
        assert [guess.token for guess in lookup.guess(2)] == [72, 73]
    assert search.call_count == 1


def test_the_stairs_in_the_time_of_a_step_are_learnt():
    step_time, stairs = StepTime(Experts()), {1: 1.0, 2: 1.15, 6: 1.3, 7: 2.0, 100: 17.0}
    for rows in [100, 1, 1, 2, 1, 6, 7] * 40:
        step_time.observe(rows, stairs[rows])
    assert {rows: step_time(rows) for rows in stairs} == pytest.approx(stairs, rel=0.05)


def test_the_time_of_a_step_is_learnt_despite_a_cold_start_and_stalls():
    step_time = StepTime(Experts())
    step_time.observe(100, 5.0)
    for step in range(150):
        rows = [1, 1, 8, 1, 30][step % 5]
        step_time.observe(rows, math.hypot(0.03, 0.005 * rows) * (20 if step % 49 == 48 else 1))
    assert [step_time(1), step_time(20)] == pytest.approx([0.0304, 0.104], rel=0.15)
