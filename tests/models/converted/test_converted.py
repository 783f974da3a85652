"""Files that llama.cpp's own converter made, against transformers on their sources."""

import json
from pathlib import Path

import numpy as np
import pytest
from engines import make_engine, prompt_logprobs

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
TOKENS = EXPECTED.pop("tokens")


@pytest.mark.parametrize("family", EXPECTED)
def test_it_follows_transformers(family):
    exact = {"weights": "f32", "kv_cache_dtype": "f32", "max_model_len": 512}
    ours = prompt_logprobs(make_engine(HERE / f"{family}.gguf", **exact), TOKENS)[::4]
    assert np.abs(np.subtract(ours, EXPECTED[family])).max() < 1e-3
