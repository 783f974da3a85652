"""What is planned from a graph is what a worker allocates, and windows keep the cache small."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from draft_heads import save_with_head
from engines import SMALL, make_engine, make_request, run
from gguf_files import GGUF_FAMILIES, convert, write_gguf
from tiny_families import save_family, with_each
from tiny_models import VOCAB_SIZE

from paddock.host.footprint import Footprint
from paddock.models.checkpoint import Checkpoint
from paddock.models.config import parse_config
from paddock.models.files.tensors import TensorIndex
from paddock.models.graph.cache import CacheSpec
from paddock.models.model import Model
from paddock.worker.backends.interface import Segment
from paddock.worker.cache.kv_store import gather, scatter

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=32768).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp("family"), family))


def assert_planned(path, weights, kv_cache_dtype="auto", budget=2048, **changes):
    model = Checkpoint.open(path)
    weights = model.stored_format if weights == "auto" else weights
    changes |= {"weights": weights, "kv_cache_dtype": kv_cache_dtype, "max_model_len": 512}
    changes |= {"max_num_batched_tokens": budget, "blocks": 2048}
    # A worker may step down, so the plan is for the widest rounded inputs.
    if weights.startswith("int"):
        changes["instruction_set"] = "portable"
    footprint, engine = Footprint([model], replace(SMALL, **changes)), make_engine(path, **changes)
    run(engine, [make_request(1, TOKENS[:9])])
    [sizes], [spec] = footprint.sizes, footprint.specs
    packed, cache, scratch = engine.backend.runtime.allocated
    assert sizes.weights == pytest.approx(packed, rel=0.03)
    planned_cache = 2048 * spec.block_bytes + 4 * spec.state_slots(0) * spec.state_floats
    assert planned_cache == pytest.approx(cache, rel=0.03)
    planned = sizes.weights + planned_cache + sizes.working(budget, 512)
    # Only some instruction sets round the inputs of bf16 weights.
    assert 0.995 < planned / (packed + cache + scratch) < (1.06 if weights == "bf16" else 1.03)


@pytest.mark.parametrize(
    ("family", "formats"),
    with_each(
        [("bf16", "f16", 256), ("f32", "f32", 2048), ("int8", "int8", 2048), ("int4", "int4", 2048)]
    ),
)
def test_every_family_and_every_format(saved, family, formats):
    assert_planned(saved(family), *formats)


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_file_whose_matrices_differ(tmp_path, family):
    def types(name):
        return "Q8_0" if "attn_v" in name else "Q4_1" if "down" in name else "Q4_0"

    file = write_gguf(tmp_path / "m.gguf", *convert(tmp_path / "original", family), types)
    assert_planned(file, "auto")
    assert_planned(file, "int8")


@pytest.mark.parametrize("family", ["qwen3.5-moe", "deepseek-v4"])
def test_a_model_with_a_draft_head(tmp_path, family):
    assert_planned(save_with_head(tmp_path, family), "int4", draft_head=True)


def test_a_model_that_sees(tiny_vision_model):
    assert_planned(tiny_vision_model, "int4")


@pytest.mark.parametrize(
    ("layers", "window", "kv_heads", "head_dim"),
    [
        (18, 512, 1, 256),
        (26, 512, 1, 256),
        (34, 1024, 4, 256),
        (48, 1024, 8, 256),
        (62, 1024, 16, 128),
    ],
)
def test_32k_tokens_in_gemma_3s_shapes_take_a_quarter(layers, window, kv_heads, head_dim):
    stored = {"model_type": "gemma3_text", "hidden_size": 1024, "intermediate_size": 1024}
    stored |= {"num_hidden_layers": layers, "sliding_window": window, "head_dim": head_dim}
    stored |= {"num_key_value_heads": kv_heads, "num_attention_heads": 16}
    spec = CacheSpec.of(Model(parse_config(stored, ""), TensorIndex({}), "").graph, "f16", 16)
    every_position = 32768 * layers * kv_heads * head_dim * 2 * 2
    assert spec.blocks_for(32768, 2048) * spec.block_bytes <= every_position / 4


def test_32k_tokens_run_in_that_quarter_with_a_prefix_hit_and_the_same_answer(tmp_path):
    shape = {"num_hidden_layers": 6, "layer_types": None, "sliding_window": 512, "head_dim": 16}
    shape |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 32768}
    folder, prompt = save_family(tmp_path, "gemma3", **shape), TOKENS[:32700]
    requests = [make_request(n, prompt, 20, temperature=1, seed=n, logprobs=1) for n in (0, 1)]
    quarter, whole = (
        make_engine(folder, 2, blocks=blocks, max_model_len=32768) for blocks in (512, 2048)
    )
    expected = run(whole, requests)[0]
    for request in requests:
        outcomes, preemptions = run(quarter, [request])
        assert (outcomes[request.id], preemptions) == (expected[request.id], 0)
    assert outcomes[1].cached_tokens == 32688


@pytest.mark.parametrize("family", ["gemma4-moe", "qwen3.5"])
def test_pages_and_states_that_are_copied_to_another_store_go_on_there(saved, family):
    source, target = (
        make_engine(saved(family), teams, max_model_len=64).backend
        for teams in ([1, 1], [1, 2, 1, 1, 1])
    )
    groups, states = len(source.store.spec.windows), len(source.store.spec.states) > 0
    here, there = (np.arange(first, first + 2 * groups).reshape(-1, 2) for first in (0, 20))
    source.forward(TOKENS[:20], [Segment(0, 20, here.tolist(), 0)])
    for is_state, a, b in [
        *((False, *pair) for pair in zip(here.flat, there.flat, strict=True)),
        *[(True, 0, 5)] * states,
    ]:
        data = np.empty(source.store.entry_bytes(is_state), np.uint8)
        gather(source.store.entry(is_state, a), data)
        scatter(data, target.store.entry(is_state, b))
    source.forward([7], [Segment(20, 1, here.tolist(), 0)])
    target.forward([7], [Segment(20, 1, there.tolist(), 5)])
    assert np.array_equal(source.logits([0]), target.logits([0]))
