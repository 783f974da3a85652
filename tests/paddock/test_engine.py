"""paddock.Engine answers as a server does."""

import io
import os
import signal

import numpy as np
import pytest
from PIL import Image
from tiny_models import PROSE
from tiny_vision import noise

import paddock
from paddock.affinity.claims import Claims

CHAT = [{"role": "user", "content": "Say something."}]
SAMPLED = {"max_tokens": 24, "seed": 7, "logprobs": 1}


@pytest.fixture(scope="module")
def engine(tiny_model):
    options = {"draft_model": tiny_model, "kv_cache_size": "16MiB"}
    with paddock.Engine(tiny_model, **options) as made:
        yield made


@pytest.mark.parametrize("more", [{}, {"n": 2, "stop": "e"}, {"regex": "[a-f]{9}"}])
def test_it_gives_a_servers_answers(engine, server, more):
    prompts = [PROSE[:200], CHAT, [5, 6, 7], np.ones((3, 72), np.float32)]
    for prompt, response in zip(prompts, engine.generate(prompts, **SAMPLED, **more), strict=True):
        expected = server.client.generate(prompt, **SAMPLED, **more)
        assert (
            response.choices
            == expected.choices
            == engine.generate(prompt, **SAMPLED, **more)[0].choices
        )
        assert response.usage.completion_tokens == expected.usage.completion_tokens


def test_steps_add_up_to_the_whole_answer(engine):
    first, dropped = engine.add_request(CHAT, **SAMPLED), engine.add_request("a", ignore_eos=True)
    responses = engine.step()
    engine.abort(dropped)
    [whole] = engine.generate(CHAT, **SAMPLED)  # it takes nothing away from the first
    while engine.has_unfinished_requests():
        responses += engine.step()
    *earlier, last = own = [response for response in responses if response.id == first]
    assert "".join(piece.text for one in own for piece in one.choices) == whole.choices[0].text
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert not any(one.HasField("usage") for one in earlier)
    assert (len(responses), engine.step()) == (len(own) + 1, [])


@pytest.mark.parametrize("given", [{}, {"prompt_lookup": False}, {"backend": "torch"}])
def test_it_guesses_ahead_by_default(tiny_model, given):
    with paddock.Engine(tiny_model, kv_cache_size="16MiB", **given) as engine:
        engine.add_request("a", max_tokens=60, logit_bias={70: 100})
        steps = 0
        while engine.has_unfinished_requests():
            engine.step()
            steps += 1
    assert steps >= 60 if given else steps < 60


def test_a_bad_prompt_or_ctrl_c_leaves_it_as_it_was(engine, monkeypatch, request):
    # A shell's background job starts with this signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    mask, [expected] = os.sched_getaffinity(0), engine.generate(PROSE, cache_salt="a", **SAMPLED)
    with pytest.raises(paddock.RequestError, match="outside the vocabulary"):
        engine.generate(["fine", [10**6]])

    def interrupted(*step, forward=engine._core.backend.forward):
        monkeypatch.undo()
        os.kill(os.getpid(), signal.SIGINT)
        forward(*step)

    monkeypatch.setattr(engine._core.backend, "forward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROSE, **SAMPLED)
    assert engine._core.is_idle()
    assert engine.generate(PROSE, **SAMPLED)[0].choices == expected.choices
    assert os.sched_getaffinity(0) == mask


def test_each_prompt_gets_its_own_images(tiny_vision_model):
    images = [noise(1), None, [noise(2), noise(1)]]
    with paddock.Engine(tiny_vision_model, max_image_edge=84) as engine:
        together = engine.generate([CHAT] * 3, images=images, **SAMPLED)
        alone = [engine.generate(CHAT, images=own, **SAMPLED)[0] for own in images]
        assert [one.choices for one in together] == [one.choices for one in alone]
        one, none, two = (response.usage.prompt_tokens for response in together)
        assert two - one == one - none == 5 * (9 + 2) + 4
        with pytest.raises(paddock.RequestError, match="an entry for each prompt"):
            engine.generate([CHAT] * 2, images=images)
    with pytest.raises(paddock.PaddockError, match="closed"):
        engine.generate("a")


def test_a_bad_setting_is_named(tiny_model, monkeypatch):
    with pytest.raises(TypeError, match="http_port"):
        paddock.Engine(tiny_model, http_port=1)
    with pytest.raises(paddock.PaddockError, match="weights: 'int3' should be one of"):
        paddock.Engine(tiny_model, weights="int3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(paddock.PaddockError, match="no GPU is visible"):
        paddock.Engine(tiny_model, device="cuda")


def test_two_engines_take_and_give_back_their_own_cores(
    tiny_model, two_cores, monkeypatch, tmp_path
):
    monkeypatch.setenv("PADDOCK_CLAIMS_FILE", str(tmp_path / "claims"))
    cpus = os.sched_getaffinity(0)
    with paddock.Engine(tiny_model, cores=1, memory="2GiB"):
        first = set(Claims().holders(cpus))
        with paddock.Engine(tiny_model, cores=1):
            assert set(Claims().holders(cpus)) > first > set()
        assert set(Claims().holders(cpus)) == first
    with pytest.raises(paddock.PaddockError, match="under --memory"):
        paddock.Engine(tiny_model, memory="100MiB")


def test_a_lower_limit_on_images_needs_less_memory(tiny_vision_model):
    small = {"memory": "1536MiB", "kv_cache_size": "8MiB", "max_image_edge": 84}
    with pytest.raises(paddock.PaddockError, match="memory"):
        paddock.Engine(tiny_vision_model, **small)
    with paddock.Engine(tiny_vision_model, max_image_megapixels=4, **small) as engine:
        Image.new("RGBA", (2000, 2000), "#1234").save(worst := io.BytesIO(), "WEBP")
        [answer] = engine.generate(CHAT, images=worst.getvalue(), max_tokens=2, ignore_eos=True)
        assert answer.usage.completion_tokens == 2
        with pytest.raises(paddock.RequestError, match="--max-image-megapixels is 4"):
            engine.generate(CHAT, images=Image.new("RGB", (2000, 2001)))
