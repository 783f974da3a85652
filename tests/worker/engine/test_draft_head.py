"""A model's own layer for multi-token prediction guesses what transformers' would."""

import functools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from draft_heads import HEADS, head_logits, save_with_head
from engines import make_engine, make_request, run
from safetensors.torch import load_file, save_file
from tiny_models import VOCAB_SIZE, load_oracle
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from paddock.models.checkpoint import Checkpoint
from paddock.worker.engine.speculation import speculator
from paddock.worker.engine.speculation.estimates import StepTime

PROMPT = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=70).tolist()
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "max_model_len": 512, "draft_head": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(
        lambda family, **more: save_with_head(tmp_path_factory.mktemp("head"), family, **more)
    )


@pytest.fixture(autouse=True)
def rows_are_free(monkeypatch):
    monkeypatch.setattr(StepTime, "__call__", lambda _, rows: 1 + rows * 1e-4)
    monkeypatch.setattr(StepTime, "observe", lambda *_: None)
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: 0.0))


def watched(engine, request):
    """The request's tokens, and the head's logits for each guess, by how many tokens were known."""
    head, seen = engine.speculator.model, {}
    head.relative_time = head.usual_time = 1e-4

    def sample(shadows, logits, real=head._sample):
        seen.setdefault(shadows[0].length, []).append(logits[0].copy())
        real(shadows, logits)

    head._sample = sample
    outcome = run(engine, [request])[0][request.id]
    del head._sample
    return outcome, [*request.prompt, *outcome.tokens], seen


@pytest.mark.parametrize(
    ("family", "backend"), [*((one, "native") for one in HEADS), ("qwen4-moe", "torch")]
)
def test_its_logits_follow_transformers_in_chunks_and_from_the_cache(saved, family, backend):
    engine = make_engine(saved(family), backend=backend, max_num_batched_tokens=25, **EXACT)
    for number in range(2):
        outcome, tokens, seen = watched(engine, make_request(number, PROMPT, 12))
        assert outcome.cached_tokens == 64 * number
        expected = head_logits(saved(family), family, tokens)
        assert len(seen) > 2
        for known, logits in seen.items():
            assert np.abs(logits[0] - expected[known - 2]).max() < 1e-3


@pytest.mark.parametrize("family", ["deepseek-v3", "qwen3.5", "qwen4-moe"])
@torch.no_grad()
def test_further_guesses_follow_transformers_own_loader(saved, family):
    """Below Qwen4's sparse limit. Past it, that loader differs from transformers' other layers."""
    request = make_request(1, PROMPT[:20], 8)
    _, tokens, seen = watched(make_engine(saved(family), **EXACT), request)
    model = load_oracle(saved(family))
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"layers\.2\."]
    model.config.num_mtp_layers = 1
    if family.startswith("qwen"):
        model.config.mtp_layer_types = model.config.layer_types[-1:]
    head, known, streams = MtpModel.from_pretrained(model), min(seen), []
    model.model.layers[-1].register_forward_hook(lambda _, __, output: streams.append(output))
    hidden = model.model(torch.tensor([tokens[: known - 1]])).last_hidden_state
    if takes_streams := family == "qwen4-moe":
        hidden = streams[0]
        head.layers[0].mtp_block.register_forward_hook(lambda _, __, output: streams.append(output))
    cache, ids = MtpCache(config=model.config.get_mtp_config()), torch.tensor([tokens[1:known]])
    positions = torch.arange(1, known)[None]
    assert len(seen[known]) > 1
    for logits in seen[known]:
        last = head.forward_layer(0, hidden, positions, cache, input_ids=ids)[:, -1:]
        assert np.abs(logits - (theirs := model.lm_head(last))[0, 0].numpy()).max() < 1e-3
        hidden = streams[-1][:, -1:] if takes_streams else last
        ids, positions = theirs.argmax(-1), positions[:, -1:] + 1


@pytest.mark.parametrize("family", ["deepseek-v3.2", "qwen3.5-moe", "deepseek-v4"])
@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_it_saves_steps_and_changes_no_bit(saved, family, weights):
    crowd = [
        make_request(n, PROMPT[: 70 - 13 * n], 50, temperature=n % 2, seed=n, logprobs=2)
        for n in range(5)
    ]
    crowd.append(make_request(9, PROMPT[:48], max_tokens=0, prompt_logprobs=0))
    folder, shared = saved(family, echoes=True), {"weights": weights, "max_model_len": 512}
    plain = run(make_engine(folder, **shared), crowd)[0]
    engine = make_engine(
        folder, [1, 1], draft_head=True, blocks=14, max_num_batched_tokens=40, **shared
    )
    engine.speculator.model.relative_time = engine.speculator.model.usual_time = 0.01
    outcomes, preemptions = run(engine, crowd)
    assert outcomes == plain
    assert preemptions
    assert sum(len(one.tokens) - one.steps for one in outcomes.values()) > 20


def test_a_missing_or_faulty_head_does_not_stop_the_model(saved, tmp_path):
    expected = run(make_engine(saved("qwen3.5")), [make_request(1, PROMPT)])[0]
    shutil.copytree(saved("qwen3.5"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(file := tmp_path / "model.safetensors")
    for lost, notes in ("mtp.fc.", ["has no tensor model.mtp.fc.weight"]), ("mtp.", []):
        save_file({name: one for name, one in tensors.items() if lost not in name}, file)
        found = Checkpoint.open(tmp_path).head_notes()
        assert len(found) == len(notes)
        assert all(part in note for part, note in zip(notes, found, strict=True))
        assert run(make_engine(tmp_path, draft_head=True), [make_request(1, PROMPT)])[0] == expected
