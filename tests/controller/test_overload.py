"""A full queue, deadlines, keep-alives, slow readers, and the metrics that tell of them."""

import json
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers import Server, wait_until

import paddock

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 5, "seed": 1}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def narrow(tiny_model):
    flags = ["--workers", 1, "--max-num-seqs", 1, "--max-queued", 2, "--stream-keep-alive", "100ms"]
    with Server(tiny_model, *flags, "--served-model-name", 'a"b\\') as server:
        yield server


def test_a_full_queue_refuses_with_a_hint_and_makes_room_for_the_urgent(narrow):
    with ThreadPoolExecutor() as pool:
        with narrow.frozen():
            accepted = []
            for count in range(1, 4):
                accepted.append(pool.submit(narrow.request, COMPLETIONS, SHORT))
                wait_until(lambda count=count: narrow.metric("vllm:num_requests_waiting") == count)
            with narrow.open(COMPLETIONS, SHORT | {"stream": True}) as response:
                assert (response.status, int(response.headers["retry-after"]) > 0) == (429, True)
                assert json.load(response)["error"]["type"] == "rate_limit_error"
            with pytest.raises(paddock.RequestError) as raised:
                narrow.client.generate(**SHORT)
            assert (raised.value.code, raised.value.retry_after > 0) == ("RESOURCE_EXHAUSTED", True)
            urgent = pool.submit(narrow.request, COMPLETIONS, SHORT | {"priority": -1})
            assert accepted.pop().result()[0] == 429
        assert [one.result()[0] for one in (*accepted, urgent)] == [200] * 3
    assert narrow.metric("paddock_rejected_requests_total") == 3


def test_a_deadline_ends_a_request_wherever_it_waits(narrow):
    with narrow.frozen():
        error = narrow.json(COMPLETIONS, SHORT | {"timeout": 0.05}, expect=504)["error"]
        *_, last = narrow.events(COMPLETIONS, SHORT | {"timeout": 1})
    assert error["code"] == last["error"]["code"] == "timeout"
    narrow.wait_until_idle()


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        (COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 1}, b'"text":""'),
        ("/v1/chat/completions", {"messages": HELLO}, b'"content":""'),
        ("/v1/responses", {"input": HELLO}, b"event: response.in_progress"),
        ("/v1/messages", {"messages": HELLO}, b"event: ping"),
    ],
)
def test_a_waiting_stream_gets_real_events(narrow, path, body, sign):
    body = body | {"seed": 1, "max_tokens": 5, "max_output_tokens": 5, "stream": True}
    with narrow.frozen():
        response, seen = narrow.open(path, body), 0
        while seen < 3:
            seen += sign in response.readline()
    with response:
        rest = response.read().decode()
    assert rest.endswith(("[DONE]\n\n", 'message_stop"}\n\n')) or '"usage"' in rest
    assert path != COMPLETIONS or '"token_logprobs":[null,' in rest


def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing(narrow):
    body = SHORT | {"max_tokens": 700, "ignore_eos": True, "logprobs": 20, "stream": True}
    data = json.dumps(body | {"n": 12}).encode()
    head = f"POST {COMPLETIONS} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode()
    generated = narrow.workers[0].generated_tokens
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(("127.0.0.1", int(narrow.url.rpartition(":")[2])))
        slow.sendall(head + data)
        wait_until(lambda: narrow.workers[0].generated_tokens > generated)
        wait_until(lambda: not sum(v for k, v in read_metrics(narrow).items() if "vllm:" in k))
        assert narrow.workers[0].generated_tokens - generated < 12 * 700
        assert narrow.client.generate(**SHORT).usage.completion_tokens == 5
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        lines = [line for line in slow.makefile() if line.startswith("data: {")]
    pieces = [json.loads(line[6:])["choices"][0] for line in lines]
    for whole in narrow.client.generate("a", seed=1, n=12, max_tokens=700, ignore_eos=True).choices:
        assert "".join(one["text"] for one in pieces if one["index"] == whole.index) == whole.text
    assert sum(len(piece["logprobs"]["tokens"]) for piece in pieces) == 12 * 700


def read_metrics(server):
    families = text_string_to_metric_families(server.request("/metrics")[1])
    return {one.name: one.value for family in families for one in family.samples}


def test_metrics_count_what_happened(narrow):
    before = read_metrics(narrow)
    for _ in range(2):
        narrow.client.generate([3] * 40, max_tokens=6, ignore_eos=True)
    gains = {name: value - before[name] for name, value in read_metrics(narrow).items()}
    expected = {
        "time_to_first_token_seconds_count": 2,
        "queue_time_seconds_count": 2,
        "request_duration_seconds_count": 2,
        "token_gap_seconds_count": 10,
        "worker_generated_tokens_total": 12,
        "worker_prompt_tokens_total": 80,
        "prefix_hit_tokens_total": 32,
    }
    assert {name: gains[f"paddock_{name}"] for name in expected} == expected


def test_gauges_show_a_running_request(real_server):
    stream = real_server.client.stream("a", max_tokens=2000, ignore_eos=True)
    next(stream)
    with real_server.frozen():
        wait_until(lambda: read_metrics(real_server) == read_metrics(real_server))
        now, cache = read_metrics(real_server), real_server.workers[0].kv_cache
    stream.close()
    assert (now["vllm:num_requests_running"], now["vllm:num_requests_waiting"]) == (1, 0)
    share = cache.used_blocks / cache.total_blocks
    assert now["vllm:kv_cache_usage_perc"] == now["paddock_kv_usage_ratio"] == share > 0
    assert now["paddock_kv_waste_ratio"] == cache.empty_slots / (16 * cache.used_blocks)
    real_server.wait_until_idle()


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_objects_only_to_the_colons_that_gateways_demand(narrow):
    text = narrow.request("/metrics")[1]

    def complaints(text):
        command = ["promtool", "check", "metrics"]
        result = subprocess.run(command, input=text, capture_output=True, text=True)
        return (result.stdout + result.stderr).splitlines()

    assert len(complaints(text)) == 3
    assert complaints(text.replace("vllm:", "vllm_")) == []
