"""Any teams give the bits that one thread gives."""

import functools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from engines import SMALL, make_engine, make_request, run, spec_of
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiny_families import FAMILIES, HYBRID, save_family, with_each
from tiny_models import VOCAB_SIZE

from paddock.affinity import Placement
from paddock.contract.engine_config import WEIGHT_FORMATS
from paddock.doctor.random_models import LLAMA_3_8B, QWEN3_30B_A3B, random_backend, random_model
from paddock.models.graph.cache import CacheSpec
from paddock.worker import _kernels
from paddock.worker.backends.interface import Segment
from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.cache.sharding import Sharding
from paddock.worker.teams import start_runtime

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=600).tolist()
# Three spans of attention, a shared start, and a short one.
CROWD = [
    make_request(number, TOKENS[start:end], 5, temperature=1, seed=number, logprobs=2)
    for number, (start, end) in enumerate([(0, 520), (0, 100), (300, 303)])
]
# Heads of whole groups let more operations join their neighbours' jobs.
ROUND = {"hidden_size": 192, "head_dim": 32}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family, is_round=False):
        changes = ROUND.copy() if is_round else {}
        if family == "phi3":  # whose rope lists its waves
            changes = {}
        if "head_dim" not in FAMILIES[family][1]:
            changes.pop("head_dim", None)
        if is_round and HYBRID.items() <= FAMILIES[family][1].items():
            changes["linear_value_head_dim"] = 80
        return save_family(tmp_path_factory.mktemp("family"), family, **changes)

    return save


def engine_of(folder, teams, **changes):
    return make_engine(folder, teams, max_model_len=528, **changes)


@st.composite
def teams(draw):
    count = draw(st.sampled_from([1, 2, 3, 8]))
    return draw(st.lists(st.integers(1, 3), min_size=count, max_size=count))


@pytest.mark.parametrize(("family", "weights"), with_each(WEIGHT_FORMATS))
@settings(max_examples=3)
@example(sizes=[1, 1], is_round=True, kv="f16", budget=512, block_size=16)
@example(sizes=[3, 1, 2], is_round=False, kv="int8", budget=512, block_size=16)
@example(sizes=[1] * 8, is_round=True, kv="f16", budget=150, block_size=48)
@given(
    sizes=teams(),
    is_round=st.booleans(),
    kv=st.sampled_from(list(_kernels.KvFormat.__members__)),
    budget=st.sampled_from([60, 512]),
    block_size=st.sampled_from([16, 48]),
)
def test_every_family_and_format(saved, family, weights, sizes, is_round, kv, budget, block_size):
    folder, arithmetic = saved(family, is_round), {"weights": weights, "kv_cache_dtype": kv}
    cut = {"max_num_batched_tokens": budget, "block_size": block_size}
    together = run(engine_of(folder, sizes, **arithmetic, **cut), CROWD)
    assert together == on_one_thread(folder, **arithmetic)


@functools.cache
def on_one_thread(folder, **arithmetic):
    return run(engine_of(folder, 1, **arithmetic), CROWD)


@pytest.mark.parametrize("shape", [LLAMA_3_8B, QWEN3_30B_A3B], ids=["dense", "experts"])
@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_matrices_that_are_taken_in_blocks(shape, weights):
    shape = shape | {"num_hidden_layers": 1, "vocab_size": 600, "hidden_size": 4608}
    shape |= {"intermediate_size": 320, "moe_intermediate_size": 64, "num_attention_heads": 8}
    shape |= {"num_experts": 6, "num_experts_per_tok": 2} if "num_experts" in shape else {}

    def logits(sizes, rows):
        runtime = start_runtime("auto", Placement.of_threads(*([()] * size for size in sizes)))
        config = replace(SMALL, weights=weights)
        backend, found = random_backend(shape, config, runtime), []
        for first in range(0, 62, rows):
            backend.forward(TOKENS[first : first + rows], [Segment(first, rows, [range(4)])])
            found.append(backend.logits(range(rows)).copy())
        return np.concatenate(found)

    expected = logits([1], 1)
    assert np.isfinite(expected).all()
    for sizes, rows in [([1], 62), ([5, 2], 62), ([9, 9, 9], 31)]:
        assert np.array_equal(logits(sizes, rows), expected)


@pytest.mark.parametrize("after", [[3, 3, 3], [0, 1, 0], [0, 1, 1], [1, 5, 0]])
def test_threads_change_between_steps_and_a_team_may_be_left_with_none(saved, after):
    engine = engine_of(saved("qwen3.5-moe"), [1, 2, 1])
    steps, real = iter(range(99)), engine.step

    def step():
        sizes = after if next(steps) % 2 else [1, 2, 1]
        engine.backend.set_threads([((),) * size for size in sizes])
        return real()

    engine.step = step
    assert run(engine, CROWD) == on_one_thread(saved("qwen3.5-moe"))


@pytest.mark.parametrize("family", ["gemma4-moe", "qwen3.5-moe"])
def test_weights_are_held_once(saved, family):
    one, many = (engine_of(saved(family), sizes).backend.runtime for sizes in (1, [1, 2, 5]))
    assert one.allocated[0] == many.allocated[0]


@pytest.mark.parametrize(
    ("heads", "shares", "slices", "stripes"),
    [
        (8, [1], 1, 1),
        (8, [1, 1], 2, 1),
        (8, [11, 12, 12, 12, 12, 12, 12, 12], 8, 1),
        (8, [1, 3], 4, 1),
        (8, [1, 1, 1], 8, 1),
        (4, [1] * 8, 4, 2),
        (4, [1] * 6, 4, 3),
        (1, [1, 1, 2], 1, 4),
    ],
)
def test_the_cache_is_cut_by_heads_and_only_then_by_pages(heads, shares, slices, stripes):
    model = random_model(LLAMA_3_8B | {"num_hidden_layers": 1, "num_key_value_heads": heads})
    shares = np.divide(shares, sum(shares))
    sharding = Sharding.of_pages(CacheSpec.of(model.graph, "f16", 16), shares)
    assert sharding[:2] == (slices, stripes)
    assert (np.bincount(sharding.owners) / len(sharding.owners) <= 1.15 * shares).all()


def test_a_sequences_spans_are_spread_over_the_stripes_until_they_are_full():
    cache = BlockManager(spec_of(), SMALL, stripes=3)
    table = cache.allocate([], SMALL.blocks)
    cache.pool.audit(table)
    stripes = list(map(cache.pool.stripe_of, table))
    spans = [set(stripes[first : first + 16]) for first in range(0, 240, 16)]
    assert Counter(map(frozenset, spans)) == {frozenset([stripe]): 5 for stripe in range(3)}


@pytest.mark.parametrize(
    ("act", "complaint"),
    [
        (lambda runtime: runtime.form_teams([(0.5, [], [], [])]), "add up to one"),
        (lambda runtime: runtime.form_teams([(1, [-1], [], [])]), "needs nodes"),
        (lambda runtime: runtime.reshape([[]], [1], [0]), "a team"),
        (lambda runtime: runtime.allocate_cache(64, [1]), "not a team"),
        (lambda runtime: runtime.end_trace(), "no trace"),
    ],
)
def test_wrong_teams_raise(act, complaint):
    with pytest.raises(ValueError, match=complaint):
        act(_kernels.Runtime("auto", [[]]))
