"""Published config.json files: they plan, and shrunk they follow transformers."""

import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import transformers
from chat_templates import PUBLISHED
from engines import make_engine, make_request, run
from tiny_families import TOWER, fill
from tiny_models import VOCAB_SIZE, load_oracle, oracle_scores

from paddock.contract.errors import PaddockError
from paddock.models.graph.measure import measure, parameters
from paddock.models.model import Model

if not PUBLISHED.exists():
    pytest.skip(f"there are no published configs at {PUBLISHED}", allow_module_level=True)
with tarfile.open(PUBLISHED) as archive:
    files = [one for one in archive if one.name.endswith(".json")]
    CONFIGS = {Path(one.name).stem: json.load(archive.extractfile(one)) for one in files}

MISSING = {
    "MiniMaxAI--MiniMax-M3": "MiniMaxM3ForCausalLM",
    "moonshotai--Kimi-K3": "KimiK3ForConditionalGeneration",
    "nvidia--Llama-3_3-Nemotron-Super-49B-v1": "DeciLMForCausalLM",
    "stepfun-ai--Step-3.7-Flash-FP8": "Step3p7FlashForCausalLM",
}
# With this set, windows and sparse limits stay as published, and prompts are up to 8,500 long.
KEEPS_LIMITS = bool(os.environ.get("PADDOCK_TEST_PUBLISHED_LIMITS"))
LIMITS = "sliding_window", "sliding_window_size", "attention_chunk_size", "index_topk"
WIDTHS = {
    "vocab_size": VOCAB_SIZE,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size": 64,
    "num_attention_heads": 8,
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "q_lora_rank"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_latent_size", "o_lora_rank"), 24),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 32),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim"), 8),
    "mamba_num_heads": 8,
    "ssm_state_size": 16,
    "kv_lora_rank": 32,
    "o_groups": 4,
}
# What transformers has the code of, under another name.
KNOWN_AS = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4", "mimo": "qwen2"}


def shrunk(config):
    """Its text model, with enough layers for one of each kind."""
    text = dict(config.get("text_config", config))
    kind = text["model_type"]
    count = {"gemma4_text": 6, "nemotron_h": 8}.get(kind, 4)
    for key, value in text.items():
        if key in WIDTHS and value:
            text[key] = min(value, WIDTHS[key])
        elif key in LIMITS and value and not KEEPS_LIMITS:
            text[key] = 12 if key == "index_topk" and "compress_ratios" in text else 40
        elif isinstance(value, list | str) and len(value) > 20 and "name" not in key:
            text[key] = value[:count]
    text["num_hidden_layers"] = count
    if "kv_lora_rank" in text:
        text["num_key_value_heads"] = 8
    if kind == "mimo_v2_flash":
        text["attention_chunk_size"] = None
    unused = "_token_id", "quantization_config", "auto_map", "dtype", "_version", "_path"
    return {key: value for key, value in text.items() if not key.endswith(unused)}


SHRUNK = {
    json.dumps(shrunk(config), sort_keys=True): name
    for name, config in CONFIGS.items()
    if name not in MISSING
}


def model_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return Model.from_config(folder)


@pytest.mark.parametrize("name", MISSING)
def test_one_that_we_lack_is_refused_by_its_name(tmp_path, name):
    with pytest.raises(PaddockError, match=f"'{MISSING[name]}' is not supported"):
        model_of(tmp_path, CONFIGS[name])


@pytest.mark.parametrize("name", sorted(CONFIGS.keys() - MISSING.keys()))
def test_it_is_planned_at_the_width_that_it_is_stored_in(tmp_path, name):
    model = model_of(tmp_path, config := CONFIGS[name])
    graph = model.graph_in(model.stored_format)
    bits = 8 * measure(graph).weights / parameters(graph)
    described = json.dumps(config).lower()
    if any(mark in described for mark in ("fp4", '"num_bits": 4')):
        assert 4.2 < bits < 6.7
    else:
        assert 8 < bits < 8.5 if "quantization_config" in described else 16 <= bits < 16.2


@pytest.mark.parametrize("settings", SHRUNK, ids=SHRUNK.values())
def test_shrunk_it_follows_transformers(tmp_path, settings):
    config = json.loads(settings)
    kind = KNOWN_AS.get(config["model_type"], config["model_type"])
    own = {key: value for key, value in json.loads(settings).items() if key != "model_type"}
    own.pop("time_step_limit", None)  # none is finite in f32, and torch refuses 1e308
    if kind.startswith("qwen3_vl"):  # transformers has it only with its tower
        kind, own = kind.removesuffix("_text"), {"text_config": own, "vision_config": TOWER}
    model = fill(transformers.AutoConfig.for_model(kind, **own, pad_token_id=None))
    model.save_pretrained(tmp_path)
    oracle = load_oracle(tmp_path)
    (tmp_path / "config.json").write_text(settings)

    limits = [config.get(key) or 0 for key in LIMITS if config.get("use_sliding_window", True)]
    length = (
        max([*limits, 4 * config.get("index_topk", 0) * ("compress_ratios" in config), 0]) + 130
    )
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=length).tolist()
    blocks = length // 16 + 4
    exact = {"weights": "f32", "kv_cache_dtype": "f32", "max_model_len": 16 * blocks}
    engine = make_engine(tmp_path, **exact, blocks=blocks, max_num_batched_tokens=length // 3)
    # The second starts from the first's blocks, and they do not fit together.
    requests = [
        make_request(number, tokens[: length - number], 40, temperature=1, seed=1, logprobs=0)
        for number in range(2)
    ]
    outcomes, _ = run(engine, requests)
    assert outcomes[1].cached_tokens > 0
    ours = [score.logprob for score in outcomes[1].scores]
    assert np.abs(ours - oracle_scores(oracle, requests[1].prompt, outcomes[1].tokens)).max() < 1e-3
