import asyncio
import json
import shutil
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from servers import Server, wait_until
from tiny_models import END, VOCAB_SIZE, copy_model

import paddock
from paddock.proto import inference_pb2 as api

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
LONG = {"max_tokens": 8000, "ignore_eos": True}


def test_a_real_model_answers_and_stops(real_server):
    [choice] = real_server.client.generate(CHAT, temperature=0, max_tokens=200).choices
    assert "Paris" in choice.text
    assert "<|" not in choice.text
    assert (choice.finish_reason, choice.token_ids[-1]) == (api.FINISH_REASON_STOP, END)


def test_text_chat_and_ids_are_one_path(server):
    client, options = server.client, {"seed": 3, "max_tokens": 20}
    tokens = client.tokenize(CHAT)
    text = f"<|im_start|>user\n{CHAT[0]['content']}<|im_end|>\n<|im_start|>assistant\n"
    by_chat, by_text, by_ids = (client.generate(p, **options) for p in (CHAT, text, tokens))
    assert by_chat.choices == by_text.choices == by_ids.choices
    assert (by_ids.usage.prompt_tokens, by_ids.usage.cached_tokens) == (
        len(tokens),
        (len(tokens) - 1) // 16 * 16,
    )


def test_a_stream_adds_up_to_the_whole(server):
    options = {"seed": 1, "n": 3, "max_tokens": 30, "logprobs": 2, "prompt_logprobs": 1}
    whole = server.client.generate("The harbour", **options)
    pieces = list(server.client.stream("The harbour", **options))
    for choice in whole.choices:
        own = [piece.choices[0] for piece in pieces if piece.choices[0].index == choice.index]
        merged = api.Choice()
        for piece in own:
            merged.MergeFrom(piece)
        merged.text = "".join(piece.text for piece in own)
        assert merged == choice
        assert not choice.prompt_logprobs[0].HasField("logprob")
    assert len({choice.text for choice in whole.choices}) == 3
    assert [piece.usage for piece in pieces if piece.HasField("usage")] == [whole.usage]


def test_the_seed_that_a_reply_names_repeats_it(server):
    first, other = (server.client.generate("a", max_tokens=20) for _ in range(2))
    assert first.seed != other.seed
    assert server.client.generate("a", max_tokens=20, seed=first.seed).choices == first.choices


def test_usage_is_cut_at_a_stop_string(real_server):
    prompt, options = "1, 2, 3, 4,", {"temperature": 0, "max_tokens": 50}
    reply = real_server.client.generate(prompt, stop=", 7", **options)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (" 5, 6", 8)
    assert reply.choices[0].finish_reason == api.FINISH_REASON_STOP
    real_server.wait_until_idle()


@pytest.mark.parametrize(
    ("prompt", "options", "code", "cause"),
    [
        ("", {}, "INVALID_ARGUMENT", "empty"),
        ([VOCAB_SIZE], {}, "INVALID_ARGUMENT", "outside the vocabulary"),
        ([-1], {}, "INVALID_ARGUMENT", "out of range"),
        ([{"role": "wizard", "content": "x"}], {}, "INVALID_ARGUMENT", "wizard"),
        ("a", {"temperature": float("nan")}, "INVALID_ARGUMENT", "temperature"),
        ("a", {"n": 0}, "INVALID_ARGUMENT", "n must be"),
        ("a", {"model": "other"}, "NOT_FOUND", "'tiny'"),
        ([1] * 8193, {}, "OUT_OF_RANGE", "8193 tokens"),
        ([1] * 8192, {}, "OUT_OF_RANGE", "none for an answer"),
        ([1] * 8191, {"max_tokens": 2}, "OUT_OF_RANGE", "2 more"),
        pytest.param("word " * 2_000_000, {}, "OUT_OF_RANGE", "characters", id="huge"),
    ],
)
def test_a_bad_request_names_its_cause(server, prompt, options, code, cause):
    for call in (server.client.generate, lambda *a, **k: list(server.client.stream(*a, **k))):
        with pytest.raises(paddock.RequestError, match=cause) as raised:
            call(prompt, **options)
        assert raised.value.code == code


def test_prompts_at_the_context_limit(server):
    [choice] = server.client.generate([5] * 8191, ignore_eos=True).choices
    assert (len(choice.token_ids), choice.finish_reason) == (1, api.FINISH_REASON_LENGTH)
    [choice] = server.client.generate([5] * 8192, max_tokens=0, prompt_logprobs=20).choices
    assert (len(choice.prompt_logprobs), len(choice.token_ids)) == (8192, 0)


def test_more_than_four_mebibytes_cross_from_a_worker(server):
    reply = server.client.generate([5] * 8000, max_tokens=0, prompt_logprobs=20, n=2)
    assert reply.ByteSize() > 4 << 20


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_a_client_that_leaves_frees_its_blocks(real_server, how):
    cancelled = 'paddock_requests_total{outcome="cancelled"}'
    before = real_server.metric(cancelled)
    if how == "cancel":
        stream = real_server.client.stream("a", **LONG)
        next(stream)
        assert real_server.workers[0].kv_cache.used_blocks > 0
        stream.close()
    else:
        with pytest.raises(paddock.RequestError) as raised:
            real_server.client.generate("a", timeout=1, **LONG)
        assert raised.value.code == "DEADLINE_EXCEEDED"
    wait_until(lambda: real_server.metric(cancelled) == before + 1)
    # Work is taken in order, so the abort is done by the time a later request is.
    real_server.client.generate("b", max_tokens=1)
    assert real_server.workers[0].kv_cache.used_blocks == 0


def test_the_async_client(server):
    async def use():
        async with paddock.AsyncClient(server.address) as client:
            crowd = [client.generate("a", seed=seed, max_tokens=9) for seed in range(20)]
            texts = [reply.choices[0].text for reply in await asyncio.gather(*crowd)]
            streamed = [p.choices[0].text async for p in client.stream("a", seed=7, max_tokens=9)]
            assert "".join(streamed) == texts[7]
            assert await client.tokenize("a") == server.client.tokenize("a")
            assert (await client.status()).ready
            digest = (await client.status()).model_digest
            assert await client.models() == [
                api.Model(id="tiny", max_model_len=8192, vocab_size=VOCAB_SIZE, digest=digest)
            ]
            with pytest.raises(paddock.RequestError, match="top_p"):
                await client.generate("a", top_p=2)

    asyncio.run(use())


def test_health(server):
    with grpc.insecure_channel(server.address) as channel:
        for service in ("", "paddock.v1.InferenceService"):
            request = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(channel).Check(request)
            assert reply.status == reply.SERVING


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_needs_no_files(server):
    request = json.dumps({"chat": {"messages": CHAT}, "max_tokens": 5, "seed": 1})
    method = "paddock.v1.InferenceService/Generate"
    printed = subprocess.check_output(
        ["grpcurl", "-plaintext", "-d", request, server.address, method]
    )
    expected = server.client.generate(CHAT, max_tokens=5, seed=1).choices[0].text
    assert json.loads(printed)["choices"][0]["text"] == expected


def test_the_models_own_defaults_and_end_tokens_apply(server, tiny_model, tmp_path):
    greedy = server.client.generate("a", temperature=0, max_tokens=9).choices[0].token_ids
    defaults = {"top_k": 1, "eos_token_id": [END, greedy[3]]}
    (copy_model(tiny_model, tmp_path) / "generation_config.json").write_text(json.dumps(defaults))
    with Server(tmp_path) as other:
        assert other.client.generate("a").choices[0].token_ids == greedy[:4]
        assert (
            other.client.generate("a", max_tokens=9, ignore_eos=True).choices[0].token_ids == greedy
        )


def test_the_torch_backend_serves(server, tiny_model):
    options = {"max_tokens": 0, "prompt_logprobs": 0}
    with Server(tiny_model, "--backend", "torch") as other:
        assert other.client.status().backend == "torch"
        theirs, ours = (
            [t.logprob for t in one.client.generate(CHAT, **options).choices[0].prompt_logprobs]
            for one in (other, server)
        )
    assert theirs == pytest.approx(ours, abs=0.15)


def test_a_small_cache_shortens_the_context_and_preempts(tiny_model):
    with Server(tiny_model, "--kv-cache-size", "64KiB", "--workers", "1") as small:
        assert "so the context is 128" in small.log
        reply = small.client.generate("a", n=4, ignore_eos=True)
        assert reply.usage.completion_tokens == 4 * 127
        assert small.metric("paddock_preemptions_total") > 0
        small.wait_until_idle()


def test_formats_are_the_checkpoints_own_unless_asked_for(server, tiny_model):
    status = server.client.status()
    assert (status.weights, status.kv_cache_dtype) == ("bf16", "f16")
    flags = ["--weights", "int4", "--kv-cache-dtype", "int8", "--instruction-set", "portable"]
    with Server(tiny_model, *flags) as other:
        status = other.client.status()
        assert (status.weights, status.kv_cache_dtype) == ("int4", "int8")
        assert status.workers[0].instruction_set == "portable"
        reply = other.client.generate("a", max_tokens=40, ignore_eos=True)
        assert reply.usage.completion_tokens == 40
