"""Each family that sees: against transformers, and against itself."""

import functools

import numpy as np
import pytest
from engines import make_engine
from filled_prompts import answer, image_prompt
from seeing_families import IDS, SEEING, preprocess, save_seeing_family, seen_logprobs
from tiny_vision import REAL_IMAGES, noise

from paddock.controller.requests.inputs.inserts import FilledPrompt
from paddock.models.checkpoint import Checkpoint
from paddock.models.images.decoding import decode

TEXT = "See <|vision_start|><image> and then <|vision_start|><image>. Are they the same or not?"
NO_IMAGE_TOKENS = {"biased_tokens": list(IDS.values()), "biases": [-100.0] * len(IDS)}
SHORT = {"max_model_len": 512}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_seeing_family(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", SEEING)
def test_it_follows_transformers(saved, family, backend):
    files = [REAL_IMAGES[0].read_bytes(), noise(1, 70, 20)]
    prompt = image_prompt(folder := saved(family), TEXT, files)
    exact = {"weights": "f32", "kv_cache_dtype": "f32", "max_num_batched_tokens": 70}
    engine = make_engine(folder, backend=backend, **SHORT, **exact)
    [outcome], _ = answer(engine, [prompt], 20, **NO_IMAGE_TOKENS)
    expected = seen_logprobs(folder, prompt.tokens + outcome.tokens, files)[-len(outcome.tokens) :]
    assert np.abs([score.logprob for score in outcome.scores] - expected).max() < 1e-3


@pytest.mark.parametrize("family", SEEING)
def test_images_keep_their_answers_in_a_crowd_through_preemption_and_from_the_cache(saved, family):
    folder, files = saved(family), [noise(1), noise(2, 30, 70), noise(3)]
    crowd = [image_prompt(folder, TEXT, pair) for pair in (files[:2], files[1:], files[::2])]
    crowd.insert(1, FilledPrompt(list(range(3, 90))))
    plain = make_engine(folder, weights="int8", enable_prefix_caching=False, **SHORT)
    alone = [answer(plain, [prompt], 100)[0][0] for prompt in crowd]
    tight = make_engine(
        folder,
        [2, 1],
        weights="int8",
        blocks=26,
        max_num_batched_tokens=70 if "gemma" in family else 23,
        **SHORT,
    )
    together, preemptions = answer(tight, crowd, 100)
    assert together == alone
    assert preemptions > 0
    roomy = make_engine(folder, weights="int8", **SHORT)
    again = [answer(roomy, [crowd[n]], 100)[0][0] for n in (0, 3, 0)]
    assert again == [alone[n] for n in (0, 3, 0)]
    assert again[2].cached_tokens > 0
    assert alone[0].tokens != alone[3].tokens


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma4-moe"])
def test_any_shape_takes_as_many_tokens_as_in_transformers(saved, family):
    tiler = Checkpoint.open(folder := saved(family)).config.tiler(folder)
    sides = [4, 5, 11, 12, 13, 36, 71, 72, 100, 333, 700]
    for size in [(width, height) for width in sides for height in sides]:
        given = preprocess(folder, [image := decode(noise(0, *size))])
        [(columns, rows)] = tiler.spell(size, tiler.edges[-1])[1]
        if "image_grid_thw" in given:
            theirs = given["image_grid_thw"][0, 1:].flip(0) // 2
        else:
            theirs = (given["image_position_ids"][0].max(0).values + 1) // 3
        if theirs.prod() <= tiler.most_tokens:  # transformers lets a sliver exceed its limit
            assert [columns, rows] == theirs.tolist(), size
        [tile] = tiler.cut(image, tiler.edges[-1])
        assert tile.shape == (rows * tiler.token_side, columns * tiler.token_side, 3)
        assert columns * rows <= tiler.most_tokens


def test_a_picture_that_no_step_can_hold_fails_alone(saved):
    engine = make_engine(folder := saved("gemma3"), max_num_batched_tokens=20, **SHORT)
    prompts = [image_prompt(folder, "<image>", [noise(1)]), FilledPrompt([5, 6, 7])]
    (refused, plain), _ = answer(engine, prompts)
    assert "more tokens than a step" in str(refused.error)
    assert len(plain.tokens) == 12
