"""Each family, through the paged engine: against float32 transformers, and against itself."""

import functools
import json
import math

import numpy as np
import pytest
import torch
from engines import make_engine, make_request, prompt_logprobs, run
from safetensors.torch import load_file, save_file
from tiny_families import FAMILIES, LLAMA3_ROPE, WINDOW, YARN, random_model, save_family, with_each
from tiny_models import VOCAB_SIZE, copy_model, load_oracle, oracle_logprobs, oracle_scores

from paddock.contract.requests import (
    EngineRequest,
    Pool,
)
from paddock.models.checkpoint import Checkpoint
from paddock.models.graph.cache import CacheSpec
from paddock.models.graph.weights import Weight
from paddock.models.model import Model

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=300).tolist()
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "max_model_len": 512}
# The first passes a span of attention. All but one share its start, and together they do not fit.
CROWD = [
    make_request(number, TOKENS[start:end], 30, temperature=1, seed=number, logprobs=0)
    for number, (start, end) in enumerate([(0, 250), (0, 100), (0, 101), (200, 290), (0, 250)])
]
TIGHT = {"blocks": 26, "max_num_batched_tokens": 37, "threads": 2}

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp("family"), family))


def run_crowd(folder, **changes):
    spec = CacheSpec.of(Model.from_config(folder).graph, "f16", 16)
    # With windows, more fits; and with too little room, sequences wait and are not preempted.
    for spare in (8 // len(spec.windows), 1, 3, 5, 6):
        blocks = spec.blocks_for(280, 37) + spare
        outcomes, preemptions = run(
            make_engine(folder, **changes, **TIGHT | {"blocks": blocks}), CROWD
        )
        if preemptions:
            break
    assert preemptions > 0
    assert outcomes[2].cached_tokens == 96 > WINDOW
    return outcomes


@each_family
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_it_follows_transformers_chunked_cached_and_preempted(saved, family, backend):
    outcomes = run_crowd(saved(family), backend=backend, **EXACT)
    oracle = load_oracle(saved(family))
    for request in CROWD:
        tokens, scores = outcomes[request.id].tokens, outcomes[request.id].scores
        expected = oracle_scores(oracle, request.prompt, tokens)
        assert np.abs([score.logprob for score in scores] - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "arithmetic"),
    with_each([("bf16", "auto", "auto"), ("int4", "auto", "int4"), ("int8", "portable", "int8")]),
)
def test_its_answer_does_not_depend_on_its_company(saved, family, arithmetic):
    arithmetic = dict(
        zip(("weights", "instruction_set", "kv_cache_dtype"), arithmetic, strict=True)
    )
    arithmetic["max_model_len"] = 512
    plain = make_engine(saved(family), enable_prefix_caching=False, block_size=48, **arithmetic)
    alone = {request.id: run(plain, [request])[0][request.id] for request in CROWD}
    assert run_crowd(saved(family), **arithmetic) == alone
    # In one step, each restores what the one before it is still computing.
    at_once = make_engine(saved(family), threads=3, max_num_batched_tokens=1024, **arithmetic)
    assert run(at_once, CROWD)[0] == alone


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize("kind", ["last", "mean"])
def test_an_embedding_does_not_depend_on_its_company(saved, family, kind):
    wanted = EngineRequest(9, TOKENS[:290], Pool(kind), priority=1)
    alone, _ = run(make_engine(saved(family), max_model_len=512), [wanted])
    crowded = make_engine(saved(family), max_model_len=512, **TIGHT)
    outcomes, preemptions = run(crowded, [wanted, CROWD[0]], arrivals=[0, 3])
    assert preemptions > 0
    assert len(alone[9].vector) == 72 and outcomes[9] == alone[9]


@each_family
def test_its_size_is_known_from_its_config(saved, family):
    tensors = load_file(saved(family) / "model.safetensors")
    stored = sum(tensor.numel() for name, tensor in tensors.items() if "visual" not in name)
    named = {
        (name, one.shape)
        for one in Model.from_config(saved(family)).graph.find(Weight)
        for name in one.names
    }
    assert sum(math.prod(shape) for _, shape in named) == stored


def assert_same_model(folder, original):
    ours, theirs = (
        prompt_logprobs(make_engine(one, **EXACT), TOKENS) for one in (folder, original)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("family", "architecture", "prefix"),
    [
        ("qwen3.5-moe", "Qwen3_5MoeForConditionalGeneration", "model.language_model."),
        ("gemma3", "Gemma3ForConditionalGeneration", "language_model.model."),
        ("gemma4-edge", "Gemma4ForConditionalGeneration", "model.language_model."),
    ],
)
def test_the_text_model_is_taken_from_one_that_also_sees(
    saved, tmp_path, family, architecture, prefix
):
    model = random_model(family)  # in memory its experts are stacked, as in the published files
    tensors = {
        name.replace("model.", prefix, 1): tensor.clone()
        for name, tensor in model.state_dict().items()
    }
    tensors["model.visual.proj.weight"] = torch.zeros(1000, 1000)
    save_file(tensors, tmp_path / "model.safetensors")
    model_type = model.config.model_type.removesuffix("_text")
    config = {"architectures": [architecture], "model_type": model_type}
    config["text_config"] = json.loads((saved(family) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Checkpoint.open(tmp_path).stored_format == "bf16"
    assert_same_model(tmp_path, saved(family))


@pytest.mark.parametrize(
    ("family", "older"),
    [
        (
            "gemma3",
            {
                "rope_parameters": None,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
                "rope_theta": 1e5,
                "rope_local_base_freq": 1e3,
                "layer_types": None,
                "sliding_window_pattern": 2,
            },
        ),
        (
            "gemma4-moe",
            {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        ("qwen2", {"layer_types": None}),
        ("qwen3.5", {"layer_types": None, "full_attention_interval": 2}),
        ("bloom", {"hidden_size": None, "n_embed": 72, "n_head": None, "num_attention_heads": 6}),
    ],
)
def test_an_older_config_means_the_same(saved, tmp_path, family, older):
    assert_same_model(copy_model(saved(family), tmp_path, **older), saved(family))


def assert_follows_transformers(folder):
    ours = prompt_logprobs(make_engine(folder, **EXACT), TOKENS[:100])
    theirs = oracle_logprobs(folder, TOKENS[:100])[range(99), TOKENS[1:100]].numpy()
    assert np.abs(ours - theirs).max() < 1e-3


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "bloom"])
@pytest.mark.parametrize("head", ["its own", "a copy", "the only table"])
def test_a_stored_head_outranks_a_config_that_ties_it(saved, tmp_path, family, head):
    file = copy_model(saved(family), tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    [name] = [name for name in tensors if name.endswith(("tokens.weight", "embeddings.weight"))]
    table = tensors.pop(name) if head == "the only table" else tensors[name].clone()
    if head == "its own":
        table[-1] += 1  # as when only an added token was trained
    save_file(tensors | {"lm_head.weight": table}, file, {"format": "pt"})
    assert Checkpoint.open(tmp_path).config.tie_word_embeddings == (head != "its own")
    assert_follows_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"rope_parameters": YARN | {"attn_factor": 0.878, "extrapolation_factor": 1}}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.878, "attn_factor": 2}}),
        ("qwen3", {"original_max_position_embeddings": 32}),
        ("llama3", {"rope_parameters": LLAMA3_ROPE, "original_max_position_embeddings": 32}),
        ("gpt-oss", {"rope_parameters": None}),
    ],
)
def test_a_rope_means_what_it_means_to_transformers(saved, tmp_path, family, changes):
    assert_follows_transformers(copy_model(saved(family), tmp_path, **changes))
