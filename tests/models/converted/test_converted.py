"""Files that llama.cpp's own converter made, against transformers on their sources."""

import json
from pathlib import Path

import numpy as np
import pytest
from engines import make_engine, make_request, prompt_logprobs
from filled_prompts import answer, image_prompt
from tiny_vision import noise

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
TOKENS = EXPECTED.pop("tokens")
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "max_model_len": 512}
PICTURE, SCORED = noise(0), 12
QUESTION = "See <|vision_start|><image> and say, in as few words as will do, what it shows."


@pytest.mark.parametrize("family", [name for name in EXPECTED if "/" not in name])
def test_it_follows_transformers(family):
    ours = prompt_logprobs(make_engine(HERE / f"{family}.gguf", **EXACT), TOKENS)[::4]
    assert np.abs(np.subtract(ours, EXPECTED[family])).max() < 1e-3


@pytest.mark.parametrize("family", [name for name in EXPECTED if "seeing/" in name])
def test_it_sees_with_the_mmproj_file_beside_it(family):
    prompt = image_prompt(file := HERE / family / "model.gguf", QUESTION, [PICTURE])
    [outcome], _ = answer(make_engine(file, **EXACT), [prompt], 0, prompt_logprobs=0)
    ours = [score.logprob for score in outcome.prompt_scores[-SCORED:]]
    assert np.abs(np.subtract(ours, EXPECTED[family])).max() < 1e-3


@pytest.mark.parametrize("family", [name for name in EXPECTED if "drafting/" in name])
def test_its_draft_head_follows_transformers(family):
    engine = make_engine(HERE / f"{family}.gguf", draft_head=True, **EXACT)
    engine.add(make_request(1, TOKENS, 1))
    engine.step()
    [logits], _ = engine.backend.guesses([len(TOKENS) - 2])
    assert np.abs(logits[:SCORED] - EXPECTED[family]).max() < 1e-3
