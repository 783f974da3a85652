"""LoRA in the engine, against PEFT."""

import json
from pathlib import Path

import converted_shapes as shapes
import numpy as np
import pytest
import torch
from engines import make_engine, make_request, run
from filled_prompts import answer, image_prompt
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from seeing_families import seen_logprobs
from tiny_adapters import save_adapter, send
from tiny_families import FAMILIES, random_model
from tiny_models import save_tiny_model
from tiny_vision import noise

from paddock.contract.errors import PaddockError
from paddock.models.adapters.adapter import Adapter
from paddock.models.adapters.targets import Targets
from paddock.models.checkpoint import Checkpoint
from paddock.worker._kernels import instruction_sets

TOKENS = [3 + 37 * n * n % 411 for n in range(38)]
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "max_model_len": 512}
CONVERTED = Path(__file__).parents[1] / "models/converted"


@torch.no_grad()
def by_peft(tuned, tokens=TOKENS, **more):
    logits = tuned(input_ids=torch.tensor([tokens]), use_cache=False, **more).logits[0]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()


def by_us(engine, folder):
    adapter = send(engine, folder) if folder else b""
    outcomes, _ = run(engine, [make_request(1, TOKENS, 0, prompt_logprobs=0, adapter=adapter)])
    assert not outcomes[1].error
    return np.array([score.logprob for score in outcomes[1].prompt_scores])


def assert_follows(engine, folder, tuned, within=1e-3):
    ours = by_us(engine, folder)
    assert np.abs(ours - by_peft(tuned)).max() < within
    assert np.abs(ours - by_us(engine, None)).max() > 0.05


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """Each folder, with PEFT's model."""
    kinds = [{}, {"r": 16, "target_modules": ["q_proj", "v_proj"]}, {"r": 1, "lora_alpha": 4}]
    folders = [tmp_path_factory.mktemp("adapter") for _ in kinds]
    return {one: save_adapter(tiny_model, one, n, **kinds[n]) for n, one in enumerate(folders)}


@pytest.mark.parametrize("kernels", [*instruction_sets(), "torch"])
def test_it_follows_peft(tiny_model, adapters, kernels):
    own = {"backend": "torch"} if kernels == "torch" else {"instruction_set": kernels}
    engine = make_engine(tiny_model, **EXACT, **own)
    for folder, tuned in adapters.items():
        assert_follows(engine, folder, tuned)


@pytest.mark.parametrize(("weights", "within"), [("f16", 0.003), ("bf16", 0.15), ("int8", 0.3)])
def test_it_goes_on_any_format(tiny_model, adapters, weights, within):
    engine = make_engine(tiny_model, **EXACT | {"weights": weights})
    assert_follows(engine, *next(iter(adapters.items())), within)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("is_tied", "options"),
    [
        (False, {"use_rslora": True, "lora_alpha": 3}),
        (
            False,
            {"rank_pattern": {"q_proj": 3, r"1\.mlp.up_proj": 9}, "alpha_pattern": {"o_proj": 2}},
        ),
        (False, {"target_modules": ["up_proj", "k_proj"], "layers_to_transform": [1]}),
        (False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (True, {"target_modules": ["lm_head"]}),
        (True, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_pefts_options(tmp_path, is_tied, options):
    base = save_tiny_model(tmp_path / "base", torch.float32, tie_word_embeddings=is_tied)
    tuned = save_adapter(base, tmp_path / "own", **options)
    model = Checkpoint.open(base)
    Targets(model, model.graph).check_copies(Adapter.open(tmp_path / "own"))
    for backend in ("native", "torch"):
        assert_follows(make_engine(base, backend=backend, **EXACT), tmp_path / "own", tuned)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_follows_peft(tmp_path, family):
    random_model(family).save_pretrained(tmp_path / "base")
    tuned = save_adapter(tmp_path / "base", tmp_path / "own", deviation=0.05)
    assert_follows(make_engine(tmp_path / "base", **EXACT), tmp_path / "own", tuned)


@pytest.mark.parametrize("name", shapes.FAMILIES)
def test_it_follows_what_llama_cpp_does_to_the_base(tmp_path, name):
    file, changes = CONVERTED / f"{name}.gguf", shapes.NARROW | shapes.FAMILIES[name]
    random_model(name, **changes).save_pretrained(tmp_path / "base")
    tuned = save_adapter(tmp_path / "base", tmp_path / "own", deviation=0.1)
    assert_follows(make_engine(file, **EXACT), tmp_path / "own", tuned)


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3.5", "gemma3", "gemma4-edge"])
def test_it_changes_what_a_model_sees(tmp_path, family):
    shapes.save_seeing(base := tmp_path / "base", family)
    tuned, picture = save_adapter(base, tmp_path / "own", deviation=0.1), noise(0)
    prompt = image_prompt(base, "See <|vision_start|><image> and say what it shows.", [picture])
    expected = seen_logprobs(base, prompt.tokens, [picture], tuned)[-8:]
    for model in (base, CONVERTED / "seeing" / family / "model.gguf"):
        engine = make_engine(model, **EXACT)
        answer(engine, [prompt], 0)  # which leaves the base's view of it in the caches
        adapter = send(engine, tmp_path / "own")
        [outcome], _ = answer(engine, [prompt], 0, prompt_logprobs=0, adapter=adapter)
        ours = [score.logprob for score in outcome.prompt_scores[-8:]]
        assert np.abs(ours - expected).max() < 1e-3
    blind = Checkpoint.open(base, sees=False)
    assert Targets(blind, blind.graph).size_of(Adapter.open(tmp_path / "own"))


@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_company_changes_no_bit(tiny_model, adapters, weights):
    alone = make_engine(tiny_model, weights=weights, enable_prefix_caching=False)
    crowded = [
        make_engine(
            tiny_model, 2, weights=weights, blocks=12, max_model_len=160, max_num_batched_tokens=29
        ),
        make_engine(tiny_model, [1, 1, 1], weights=weights, prompt_lookup=True),
    ]
    for engine in (alone, *crowded):
        digests = [b"", *(send(engine, folder) for folder in adapters)]
    asked = st.tuples(st.sampled_from(digests), st.integers(1, 130), st.integers(0, 3))

    @settings(max_examples=8)
    @given(st.lists(asked, min_size=3, max_size=9))
    def check(wanted):
        requests = [
            make_request(n, (TOKENS * 4)[:length], 9, 1.0, logprobs=2, adapter=adapter)
            for n, (adapter, length, _) in enumerate(wanted)
        ]
        expected = {one.id: run(alone, [one])[0][one.id] for one in requests}
        for engine in crowded:
            assert run(engine, requests, [one[2] for one in wanted])[0] == expected

    check()


def test_no_salt_reaches_an_adapters_blocks(tiny_model, adapters):
    engine = make_engine(tiny_model)
    digest = send(engine, next(iter(adapters)))
    owners = [{"adapter": digest}, {}, {"cache_salt": digest}, {"cache_salt": b" " + digest}]
    outcomes = [run(engine, [make_request(1, TOKENS, **one)])[0][1] for one in [*owners, owners[0]]]
    assert [one.cached_tokens for one in outcomes] == [0, 0, 0, 0, 32]


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): one for name, one in tensors.items()}


FIRST = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("config", "change", "phrase"),
    [
        ({"peft_type": "IA3"}, dict, "peft_type 'IA3' is not supported"),
        ({"use_dora": True}, dict, "use_dora is not supported"),
        ({"future_config": {"a": 1}}, dict, "future_config is not supported"),
        ({"modules_to_save": ["lm_head"]}, dict, "modules_to_save is not supported"),
        ({"init_lora_weights": "pissa"}, dict, "'pissa' is not supported"),
        ({"alpha_pattern": {"(": 1}}, dict, "the pattern '\\(' is not valid"),
        ({"r": 7}, dict, "does not have the rank of 7"),
        ({}, lambda _: {}, "no lora_A and lora_B"),
        ({}, renamed("q_proj.lora_B", "q_proj.other"), "only one of lora_A and lora_B"),
        ({}, renamed("layers.1", "layers.2"), "no linear layer model.layers.2"),
        ({}, renamed("mlp.up", "mlp.experts.0.up"), "a routed expert's"),
        ({}, lambda t: t | {f"{FIRST}.lora_B.weight": torch.ones(9, 6)}, "is 9 by 72, but 144 by"),
        ({}, lambda t: t | {f"{FIRST}.lora_B.weight": torch.ones(144, 6) / 0}, "not finite"),
        ({}, lambda t: t | {f"{FIRST}.base_layer.bias": torch.ones(144)}, "a whole model.layers.0"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(
    tiny_model, adapters, tmp_path, config, change, phrase
):
    source, model = next(iter(adapters)), Checkpoint.open(tiny_model)
    stored = json.loads((source / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(stored | config))
    name = "adapter_model.safetensors"
    save_file(change(load_file(source / name)), tmp_path / name)
    with pytest.raises(PaddockError, match=phrase):
        targets, adapter = Targets(model, model.graph), Adapter.open(tmp_path)
        targets.size_of(adapter)
        targets.check_copies(adapter)
