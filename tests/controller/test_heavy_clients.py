"""One client against the rest: what is charged, what is refused, and who still gets through."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from raw_http import connect, head, post, read_reply
from servers import Server, wait_until
from tiny_models import PROSE
from tokenizers import Tokenizer

import paddock
from paddock.proto import inference_pb2 as api

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2, "seed": 1}
GENERATE = "/paddock.v1.InferenceService/Generate"
MIB = 1 << 20


@pytest.fixture(scope="module")
def small(tiny_model):
    flags = ["--workers", 1, "--max-num-seqs", 2, "--max-queued", 8, "--pooling", "last"]
    with Server(tiny_model, *flags, "--request-memory", "128MiB") as server:
        yield server


@pytest.fixture(autouse=True)
def everything_is_given_back(small):
    yield
    wait_until(lambda: charged(small) < MIB // 4)


def charged(server):
    return server.metric("paddock_request_memory_bytes")


def waiting(server):
    return server.metric("vllm:num_requests_waiting")


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/chat/completions", {"messages": [{}] * 10**6}, 413, "limit of 500,000 objects"),
        ("/v1/messages", {"messages": [{}] * 10_001}, 400, "messages is longer than the limit"),
        (COMPLETIONS, {"prompt": [1] * 4_000_001}, 413, "limit of 4,000,000 values"),
        ("/v1/responses", {"input": [{}] * 200_000}, 413, "--request-memory of 128 MiB"),
        (COMPLETIONS, {"prompt": PROSE * 6000}, 400, "context_length_exceeded"),
        ("/v1/embeddings", {"input": [PROSE * 6000]}, 400, "context_length_exceeded"),
        ("/tokenize", {"prompt": " " * (20 * MIB)}, 413, "--request-memory of 128 MiB"),
        (
            COMPLETIONS,
            {"prompt": [[1] * 8000] * 20, "echo": True, "logprobs": 20, "max_tokens": 0},
            413,
            "--request-memory of 128 MiB",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_afforded_is_refused_by_name(small, path, body, status, cause):
    assert cause in small.json(path, body, expect=status)["error"]["message"]


def test_a_protobuf_message_is_counted_before_it_is_parsed(small):
    chat = api.GenerateRequest(chat={"messages": [{}] * 600_000})
    with grpc.insecure_channel(small.address) as channel:
        call = channel.unary_unary(GENERATE).future(chat.SerializeToString())
        assert (call.code().name, "500,000" in call.details()) == ("RESOURCE_EXHAUSTED", True)


def test_a_lone_message_of_the_largest_size_is_not_taken_for_a_flood(server):
    with paddock.Client(server.address) as client:
        for _ in range(4):
            with pytest.raises(paddock.RequestError) as refusal:
                client.generate("a " * (15 * MIB))
            assert refusal.value.code == "OUT_OF_RANGE"


def test_calls_that_hold_back_their_messages_keep_no_other_waiting(small):
    may_send = threading.Event()

    def late():
        may_send.wait(60)
        yield api.TokenizeRequest(text="a").SerializeToString()

    options = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(small.address, options) as channel:
        tokenize = channel.stream_unary("/paddock.v1.InferenceService/Tokenize")
        calls = [tokenize.future(late()) for _ in range(100)]
        try:
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30)
            assert not any(call.done() for call in calls)
        finally:
            may_send.set()
        assert {call.code() for call in calls} == {grpc.StatusCode.OK}


def test_a_long_text_is_tokenized_as_a_whole(small, tiny_model):
    text = PROSE * 300
    expected = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).encode(text).ids
    assert small.json("/tokenize", {"prompt": text})["tokens"] == expected
    assert small.client.tokenize(text) == expected
    assert small.json("/detokenize", {"tokens": expected})["prompt"] == text


def test_choices_share_what_is_large(server):
    """With a copy each, they would need 300 MiB."""
    biases = {str(token): -100 * (token != 9) for token in range(421)}
    schema = {"enum": ["*"], "description": "x" * 1_000_000}
    body = SHORT | {"n": 300, "max_tokens": 1}
    texts = {
        one["text"] for one in server.json(COMPLETIONS, body | {"logit_bias": biases})["choices"]
    }
    assert texts == {server.client.detokenize([9])}
    choices = server.json(COMPLETIONS, body | {"n": 100, "guided_json": schema})["choices"]
    assert [one["text"] for one in choices] == ['"'] * 100


@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_echoes_the_same_scores(small, stream):
    body = {"prompt": list(range(3, 303)), "echo": True, "logprobs": 5, "max_tokens": 0}
    [alone] = small.json(COMPLETIONS, body)["choices"]
    before = small.workers[0].cached_tokens
    if stream:
        choices = [event["choices"][0] for event in small.events(COMPLETIONS, body | {"n": 20})]
    else:
        choices = small.json(COMPLETIONS, body | {"n": 20})["choices"]
    assert sorted(choices, key=lambda one: one["index"]) == [
        alone | {"index": n} for n in range(20)
    ]
    assert small.workers[0].cached_tokens > before  # not all of them were scored again


def test_the_queue_counts_choices_and_still_takes_a_small_request(small):
    many = {
        COMPLETIONS: SHORT | {"n": 200, "max_tokens": 20, "ignore_eos": True},
        "/v1/embeddings": {"input": ["a"] * 200},
    }
    with ThreadPoolExecutor(16) as pool:
        with small.frozen():
            calls = [pool.submit(small.request, COMPLETIONS, many[COMPLETIONS]) for _ in range(10)]
            wait_until(lambda: sum(call.done() for call in calls) == 9 and waiting(small) == 200)
            assert small.request("/v1/embeddings", many["/v1/embeddings"])[0] == 429
            single = pool.submit(small.request, COMPLETIONS, SHORT)
            wait_until(lambda: waiting(small) == 201)
        assert single.result()[0] == 200
        assert sorted(call.result()[0] for call in calls) == [200] + [429] * 9


@pytest.mark.parametrize(
    "fault", [{"prompt": [10**6]}, {"max_tokens": 10**6}, {"guided_regex": "("}]
)
def test_an_invalid_urgent_request_evicts_nobody(small, fault):
    with ThreadPoolExecutor(10) as pool:
        with small.frozen():
            calls = []
            for count in range(1, 11):
                calls.append(pool.submit(small.request, COMPLETIONS, SHORT))
                wait_until(lambda count=count: waiting(small) == count)
            assert small.request(COMPLETIONS, SHORT)[0] == 429
            assert small.request(COMPLETIONS, SHORT | fault | {"priority": -1})[0] == 400
        assert [call.result()[0] for call in calls] == [200] * 10


def test_clients_that_hang_up_leave_nothing_behind(small):
    for _ in range(12):
        with connect(small) as connection:
            connection.sendall(post({"prompt": PROSE * 600}, path="/tokenize"))
    assert small.json(COMPLETIONS, SHORT | {"prompt": PROSE, "priority": -1})["choices"]


def test_stalled_uploads_shut_out_only_large_requests_and_then_lose_their_memory(small):
    large = {"prompt": "a", "user": "u" * (20 * MIB)}
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(connect(small)) for _ in range(6)]
        for connection in stalled:
            connection.sendall(head("/tokenize", 21 * MIB) + bytes(20 * MIB))
        wait_until(lambda: 60 * MIB < charged(small) < 62 * MIB)
        with small.open("/tokenize", large) as response:
            assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert (
            small.json(COMPLETIONS, SHORT | {"guided_regex": "b+"})["choices"][0]["text"][0] == "b"
        )
        with connect(small) as silent:
            silent.sendall(b"POST /tokenize HTTP/1.1\r\nHost: loc")
            statuses = [read_reply(connection)[0] for connection in (*stalled, silent)]
    assert sorted(statuses) == [408] * 4 + [429] * 3
    assert small.json("/tokenize", large)["count"] == 1


def test_an_answer_that_outgrows_the_budget_fails_alone(tiny_model):
    body = {"prompt": "a", "n": 50, "max_tokens": 4000, "ignore_eos": True, "logprobs": 20}
    with Server(tiny_model, "--workers", 1, "--request-memory", "64MiB") as server:
        with pytest.raises(paddock.RequestError, match="--request-memory of 64 MiB"):
            server.client.generate(**body)
        assert server.workers[0].generated_tokens > 0
        server.wait_until_idle()
        assert server.json(COMPLETIONS, SHORT)["choices"]


@pytest.mark.parametrize(("workers", "mib"), [(1, 192), (2, 256)])
def test_the_memory_for_requests_grows_with_the_workers(tiny_model, workers, mib):
    with Server(tiny_model, "--workers", workers) as server:
        status, reply = server.request("/v1/responses", {"input": [{}] * 400_000})
    assert (status, f"--request-memory of {mib} MiB" in str(reply)) == (413, True)
