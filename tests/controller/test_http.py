import json
import socket

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from servers import wait_until
from tiny_models import REAL_MODEL

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def test_the_openai_client(real_server):
    client = openai.OpenAI(base_url=f"{real_server.url}/v1", api_key="none")
    assert [model.id for model in client.models.list()] == [client.models.retrieve(REAL_MODEL).id]
    options = {"model": REAL_MODEL, "messages": HELLO, "temperature": 0}
    whole = client.chat.completions.create(**options, logprobs=True, top_logprobs=3)
    [choice] = whole.choices
    assert (choice.finish_reason, choice.message.role) == ("stop", "assistant")
    spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelt.decode() == choice.message.content + "<|im_end|>"
    assert all(e.top_logprobs[0].token == e.token for e in choice.logprobs.content)

    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=HELLO)


@settings(max_examples=40)
@given(
    prompt=st.text(st.characters(codec="utf-8"), min_size=1, max_size=20),
    stop=st.lists(st.text("aeth \ufffd", max_size=2), max_size=2),
    seed=st.integers(0, 2**63 - 1),
    echo=st.booleans(),
)
def test_streamed_whole_and_grpc_answers_are_equal(server, prompt, stop, seed, echo):
    options = {"stop": stop, "seed": seed, "max_tokens": 30, "logprobs": 1}
    body = options | {"prompt": prompt, "echo": echo}
    [whole] = server.json(COMPLETIONS, body)["choices"]
    pieces = [event["choices"][0] for event in server.events(COMPLETIONS, body)]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    assert pieces[-1]["finish_reason"] == whole["finish_reason"]
    for key, values in whole["logprobs"].items():
        assert [value for piece in pieces for value in piece["logprobs"][key]] == values
    assert (
        whole["text"] == prompt * echo + server.client.generate(prompt, **options).choices[0].text
    )


def test_echo_with_logprobs_scores_a_prompt(server):
    body = {"prompt": "The river was cold", "echo": True, "logprobs": 2, "max_tokens": 0}
    [choice] = server.json(COMPLETIONS, body)["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "".join(scores["tokens"]) == body["prompt"]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    for token, logprob, top, offset in list(zip(*scores.values(), strict=True))[1:]:
        assert top[token] == logprob < 0
        assert body["prompt"].startswith(token, offset)


def test_a_prompt_is_text_ids_or_a_list_of_either(server):
    def texts(prompt):
        reply = server.json(COMPLETIONS, {"prompt": prompt, "seed": 1, "ignore_eos": True})
        assert reply["usage"]["completion_tokens"] == 16 * len(reply["choices"])
        return [choice["text"] for choice in reply["choices"]]

    one, two = server.client.tokenize("one"), server.client.tokenize("two")
    assert texts(["one", "two"]) == texts([one, two]) == texts("one") + texts([*map(float, two)])


@pytest.mark.parametrize(
    "variant",
    [
        {"stop": None, "n": None, "logprobs": None, "tools": None, "stream_options": None},
        {"max_tokens": None, "max_completion_tokens": 8.0, "seed": 5.0},
        {"stop": "never"},
        {"top_k": -1, "top_p": 1, "presence_penalty": 0.0, "tools": [], "user": "u"},
        {"never_heard_of": {"x": 1}},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": None}
            ]
        },
    ],
)
def test_what_clients_really_send(server, variant):
    body = {"model": "tiny", "messages": HELLO, "seed": 5, "max_tokens": 8}
    assert server.json(CHAT, body | variant)["choices"] == server.json(CHAT, body)["choices"]


def test_a_byte_order_mark_and_half_a_surrogate_pair(server):
    plain = {"prompt": "é😀\ufffd", "seed": 1, "echo": True}
    sent = json.dumps(plain | {"prompt": "é😀\ud83d"})
    for encoding in ("utf-8-sig", "utf-16"):
        reply = server.json(COMPLETIONS, sent.encode(encoding))
        assert reply["choices"] == server.json(COMPLETIONS, plain)["choices"]


def test_an_unknown_field_is_logged_once_on_one_line(server):
    for _ in range(2):
        server.json(COMPLETIONS, {"prompt": "a", "odd\nfield": 1})
    assert server.log.count(r"'odd\nfield'") == 1


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (COMPLETIONS, b"{", 400, "not valid JSON"),
        (COMPLETIONS, b"[]", 400, "JSON object"),
        (COMPLETIONS, b'{"prompt": "caf\xe9"}', 400, "not UTF-8"),
        pytest.param(COMPLETIONS, b"[" * 100_000, 400, "nested", id="deep"),
        (COMPLETIONS, {}, 400, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, 400, "prompt must be"),
        (COMPLETIONS, {"prompt": [2**70]}, 400, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": -1}, 400, "max_tokens must be at least 0"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 1.5}, 400, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 21}, 400, "logprobs must be from 0 to 20"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        (CHAT, {"messages": []}, 400, "messages"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            400,
            "audio",
        ),
        (CHAT, {"messages": HELLO, "model": "other"}, 404, "'other' is not served"),
        ("/v1/nothing", None, 404, "/v1/nothing"),
        (CHAT, None, 405, "GET"),
    ],
)
def test_errors_have_openais_shape(server, path, body, status, cause):
    assert cause in server.json(path, body, expect=status)["error"]["message"]


def test_an_overlong_prompt_is_refused_before_a_stream_starts(server):
    error = server.json(COMPLETIONS, {"prompt": [1] * 9000, "stream": True}, expect=400)["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["code"] in error["message"]


def send_raw(server, body, length=None):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Length: {length or len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_a_huge_body_is_refused_unread(server):
    with send_raw(server, "{", length=2**30) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_ends_the_work(real_server, stream):
    body = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    cancelled = 'paddock_requests_total{outcome="cancelled"}'
    before = real_server.metric(cancelled)
    with send_raw(real_server, json.dumps(body)):
        wait_until(lambda: real_server.workers[0].running)
    wait_until(lambda: real_server.metric(cancelled) == before + 1)
    real_server.wait_until_idle()


def test_health_status_and_metrics(server):
    assert server.request("/health")[0] == 200
    worker = server.json("/status")["workers"][0]
    assert (worker["state"], worker["threads"] > 0, type(worker["pid"])) == ("ready", True, int)
    before = server.metric("paddock_generated_tokens_total")
    server.json(COMPLETIONS, {"prompt": "a", "max_tokens": 7, "ignore_eos": True})
    assert server.metric("paddock_generated_tokens_total") == before + 7
    families = {f.name: f for f in text_string_to_metric_families(server.request("/metrics")[1])}
    blocks = [s.value for s in families["paddock_kv_blocks"].samples if s.labels["worker"] == "0"]
    assert sum(blocks) == worker["kv_cache"]["total_blocks"]
