"""Images and embeddings in the batch: against transformers, and against themselves."""

import numpy as np
import pytest
import torch
import transformers
from engines import make_engine, make_request, run
from filled_prompts import answer, image_prompt
from PIL import Image
from tiny_families import save_family
from tiny_models import VOCAB_SIZE
from tiny_vision import REAL_IMAGES, REAL_VISION_MODEL, TILE, as_file, noise

from paddock.contract.requests import (
    Insert,
)
from paddock.controller.requests.inputs.inserts import (
    FilledPrompt,
    from_embeddings,
    image_content,
)
from paddock.models.files.hub.locate import locate
from paddock.models.images.decoding import decode, measure
from paddock.worker.engine import engine as engine_module

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=100).tolist()
EXACT = {"weights": "f32", "kv_cache_dtype": "f32"}
QUESTION = "Look at <image> and say what it is."


def vision_engine(folder, **changes):
    """`encoded` gathers the tiles that it works on."""
    engine = make_engine(folder, **{"max_model_len": 512} | changes)
    encoder, engine.encoded = engine._inserts._vision, []
    real = encoder.encode
    encoder.encode = lambda tile, *more: engine.encoded.append(tile) or real(tile, *more)
    return engine


def distance_from_transformers(folder, text, files, prompt, outcome, **processing):
    processor = transformers.AutoProcessor.from_pretrained(folder, **processing)
    inputs = processor(text=text, images=[list(map(decode, files))], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == prompt.tokens
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokens, count = torch.tensor([prompt.tokens + outcome.tokens[:-1]]), len(outcome.tokens)
    with torch.no_grad():
        logits = model(tokens, pixel_values=inputs["pixel_values"]).logits[0, -count:]
    expected = logits.log_softmax(-1)[range(count), outcome.tokens].numpy()
    return np.abs([score.logprob for score in outcome.scores] - expected).max()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_images_follow_transformers(tiny_vision_model, backend):
    text, files = (
        "<image>Is it<image><image> or not?",
        [path.read_bytes() for path in REAL_IMAGES],
    )
    prompt = image_prompt(tiny_vision_model, text, files)
    engine = vision_engine(tiny_vision_model, backend=backend, max_num_batched_tokens=50, **EXACT)
    [outcome], _ = answer(engine, [prompt])
    assert distance_from_transformers(tiny_vision_model, text, files, prompt, outcome) < 1e-3


def test_smolvlm_follows_transformers_on_a_photograph():
    folder, files = locate(REAL_VISION_MODEL), [REAL_IMAGES[0].read_bytes()]
    text = "<|im_start|>User:<image>Describe this image.<end_of_utterance>\nAssistant:"
    prompt = image_prompt(folder, text, files, 512)
    [outcome], _ = answer(vision_engine(folder, threads=2, blocks=8, **EXACT), [prompt])
    one_tile = {"size": {"longest_edge": 512}}
    assert distance_from_transformers(folder, text, files, prompt, outcome, **one_tile) < 2e-3


@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_images_keep_their_answers_in_a_crowd_and_through_preemption(tiny_vision_model, weights):
    crowd = [
        image_prompt(tiny_vision_model, QUESTION, [noise(1)]),
        FilledPrompt(TOKENS),
        image_prompt(tiny_vision_model, QUESTION, [noise(2)]),
        image_prompt(tiny_vision_model, QUESTION + "<image>", [noise(1), noise(3, 20, 70)]),
    ]
    plain = vision_engine(tiny_vision_model, weights=weights, enable_prefix_caching=False)
    alone = [answer(plain, [prompt], 100)[0][0] for prompt in crowd]
    tight = vision_engine(
        tiny_vision_model, weights=weights, threads=[2, 1, 1], blocks=22, max_num_batched_tokens=23
    )
    together, preemptions = answer(tight, crowd, 100)
    assert preemptions > 0
    assert together == alone
    assert alone[0].tokens != alone[2].tokens


def test_two_images_behind_one_prompt_share_no_block_of_theirs(tiny_vision_model):
    text, engine = "The same words, and more of them, come before it: " * 2 + QUESTION, None
    first, second = (image_prompt(tiny_vision_model, text, [noise(n)]) for n in (1, 2))
    assert first.tokens == second.tokens
    engine = vision_engine(tiny_vision_model)
    outcomes = [answer(engine, [prompt])[0][0] for prompt in (first, second, first)]
    before, whole = first.inserts[0].position // 16 * 16, (len(first.tokens) - 1) // 16 * 16
    assert [outcome.cached_tokens for outcome in outcomes] == [0, before, whole]
    assert 0 < before < whole
    assert outcomes[0] == outcomes[2] != outcomes[1]


def test_a_tile_is_encoded_once_for_each_salt(tiny_vision_model):
    engine = vision_engine(tiny_vision_model, enable_prefix_caching=False)

    def tiles_for(*files, **more):
        engine.encoded.clear()
        answer(engine, [image_prompt(tiny_vision_model, QUESTION, [f]) for f in files], 1, **more)
        return len(engine.encoded)

    assert tiles_for(noise(1), noise(1)) == 7
    assert tiles_for(noise(1)) == tiles_for(as_file(decode(noise(1)), "BMP")) == 0
    assert tiles_for(noise(1), cache_salt=b"another tenant") == 7
    assert tiles_for(as_file(Image.new("RGB", (1, 1), "red"))) == 1


def test_the_cache_of_tiles_is_bounded(tiny_vision_model):
    engine = vision_engine(tiny_vision_model, blocks=8)
    prompts = [image_prompt(tiny_vision_model, "<image>", [noise(n)], TILE) for n in range(20)]
    for prompt in [*prompts, prompts[-1], prompts[0]]:
        answer(engine, [prompt], 1)
    assert len(engine.encoded) == 21


def test_streams_flow_while_an_image_is_encoded_and_an_abort_stops_it(
    tiny_vision_model, monkeypatch
):
    monkeypatch.setattr(engine_module, "_ENCODER_SECONDS", (0, 0))
    engine, prompt = (
        vision_engine(tiny_vision_model),
        image_prompt(tiny_vision_model, QUESTION, [noise(1)]),
    )
    request = make_request(1, prompt.tokens, inserts=prompt.inserts)
    engine.add(request, {content.digest: content for content in prompt.contents})
    while not engine.encoded:
        assert not engine.step().outputs
    engine.add(make_request(2, TOKENS, 100))
    for _ in range(10):
        assert [update.id for update in engine.step().outputs] == [2]
    assert (len(engine.encoded), engine.stats().waiting) == (1, 1)
    engine.abort(1)
    assert list(run(engine, [])[0]) == [2]
    assert len(engine.encoded) == 1


def test_inserts_that_do_not_fit_fail_alone(tiny_vision_model, tiny_model):
    good = image_prompt(tiny_vision_model, QUESTION, [noise(1)])
    corrupt = image_content(noise(1)[:200], 3 * TILE)
    place = {"position": 1, "tokens": 9}
    bad = [
        FilledPrompt(TOKENS, [Insert(**place, digest=corrupt.digest)], [corrupt]),
        FilledPrompt(TOKENS, [Insert(**place, digest=good.contents[0].digest, part=7)]),
        FilledPrompt(TOKENS, [Insert(**place, digest=b"unknown")]),
        good._replace(tokens=good.tokens[:30]),
        from_embeddings(np.zeros((3, 71), np.float32)),
    ]
    outcomes, _ = answer(vision_engine(tiny_vision_model), [*bad, good])
    assert [bool(outcome.error) for outcome in outcomes] == [True] * len(bad) + [False]
    [blind], _ = answer(make_engine(tiny_model), [good._replace(tokens=[1] * len(good.tokens))])
    assert "cannot see" in blind.error


def test_damage_that_only_the_worker_finds_names_its_image(tiny_vision_model):
    large = as_file(Image.linear_gradient("L").resize((1100, 1000)))
    prompt = image_prompt(tiny_vision_model, "<image><image>", [noise(1), large])
    prompt.contents[1] = prompt.contents[1]._replace(data=large[: len(large) // 2])
    assert measure(prompt.contents[1].data) == (1100, 1000)
    [outcome], _ = answer(vision_engine(tiny_vision_model), [prompt])
    assert outcome.finish == "refused"
    assert outcome.error.startswith("image 2: the image is corrupt or cut short")


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", ["llama3", "bloom", "qwen3.5", "gemma3"])
def test_the_embeddings_of_tokens_give_their_answer(tmp_path, family, backend):
    folder = save_family(tmp_path, family)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = oracle.get_input_embeddings()(torch.tensor(TOKENS)).detach().numpy()
    changes = {"backend": backend, "max_model_len": 512, "max_num_batched_tokens": 37}
    [from_tokens], _ = answer(make_engine(folder, **changes), [FilledPrompt(TOKENS)])
    [from_rows], _ = answer(make_engine(folder, **changes), [from_embeddings(rows)])
    assert from_rows == from_tokens


def test_embeddings_share_a_prefix_by_content(tiny_model):
    rows = np.random.default_rng(0).normal(size=(100, 72)).astype(np.float32)
    changed = rows.copy()
    changed[70, 5] += 1
    prompts = [*map(from_embeddings, (rows, changed, rows[:50], rows)), FilledPrompt([0] * 100)]
    engine = make_engine(tiny_model, block_size=32)
    outcomes = [answer(engine, [prompt])[0][0] for prompt in prompts]
    assert [outcome.cached_tokens for outcome in outcomes] == [0, 64, 32, 96, 0]
    assert outcomes == answer(make_engine(tiny_model, enable_prefix_caching=False), prompts)[0]
