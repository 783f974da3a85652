"""What ordinary clients do with a connection."""

import json
import signal
import socket
import time

import grpc
import pytest
from raw_http import connect, head, post, read_all, read_reply
from servers import Server, wait_until

from paddock.proto import inference_pb2 as api
from paddock.proto.inference_pb2_grpc import InferenceServiceStub

BODY = {"prompt": "a", "max_tokens": 30, "seed": 1, "ignore_eos": True}
H2C = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA"]
CANCELLED = 'paddock_requests_total{outcome="cancelled"}'


@pytest.fixture(scope="module")
def expected(server):
    return server.json("/v1/completions", BODY)["choices"][0]["text"]


def text_of(reply):
    status, body = reply
    assert status == 200, body
    return body["choices"][0]["text"]


def test_an_offer_of_http2_is_declined_and_the_request_served(server, expected):
    with connect(server) as connection:
        for _ in range(2):
            connection.sendall(post(BODY, *H2C))
            assert text_of(read_reply(connection)) == expected
    assert "pgrade" not in server.log


def test_an_http10_stream_is_not_chunked(server, expected):
    with connect(server) as connection:
        connection.sendall(post(BODY | {"stream": True}, version="1.0"))
        headers, _, body = read_all(connection).decode().partition("\r\n\r\n")
    *events, done, rest = body.split("\n\n")
    assert ("chunked" in headers.lower(), done, rest) == (False, "data: [DONE]", "")
    pieces = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(piece["text"] for piece in pieces) == expected


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_client_that_half_closes_gets_its_reply(server, expected, version):
    with connect(server) as connection:
        with server.frozen():
            connection.sendall(post(BODY, version=version))
            connection.shutdown(socket.SHUT_WR)
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
        assert text_of(read_reply(connection)) == expected
        assert read_all(connection) == b""


@pytest.mark.parametrize("lines", [[], H2C, ["Connection: close"]])
def test_one_that_has_gone_is_noticed_before_any_token(server, lines):
    before = server.metric(CANCELLED)
    with server.frozen():
        with connect(server) as connection:
            connection.sendall(post(BODY, *lines))
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
        wait_until(lambda: server.metric(CANCELLED) == before + 1, 5)


def test_a_body_in_tiny_chunks_after_100_continue_and_pipelining(server, expected):
    data = json.dumps(BODY | {"user": "u" * 20_000}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in data) + b"0\r\n\r\n"
    with connect(server) as connection:
        url = "http://localhost/v1/completions"
        connection.sendall(head(url, None, "Transfer-Encoding: chunked", "Expect: 100-continue"))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(chunks + post(BODY) + post(BODY, "Connection: close"))
        assert read_all(connection).count(json.dumps(expected, ensure_ascii=False).encode()) == 3


@pytest.mark.parametrize(
    ("data", "status", "cause"),
    [
        pytest.param(post(BODY, "Cookie: " + "a" * (8 << 20)), 431, "64 KiB", id="one header"),
        pytest.param(post(BODY, *["A: b"] * 50_000), 431, "64 KiB", id="many headers"),
        pytest.param(b"\x16\x03\x01 hello\r\n\r\n", 400, "not valid HTTP", id="TLS"),
        pytest.param(
            head("/tokenize", None, "Transfer-Encoding: chunked") + b"zz\r\n",
            400,
            "not valid HTTP",
            id="bad chunk",
        ),
        pytest.param(
            head("/tokenize", 33 << 20, "Connection: close") + bytes(33 << 20),
            413,
            "32 MiB",
            id="large body",
        ),
    ],
)
def test_a_refusal_reaches_a_client_that_is_still_sending(server, data, status, cause):
    with connect(server) as connection:
        connection.sendall(data)
        answered, body = read_reply(connection)
    assert (answered, cause in body["error"]["message"]) == (status, True)


def test_headers_below_the_limit_are_taken(server, expected):
    with connect(server) as connection:
        connection.sendall(post(BODY, "Cookie: " + "a" * 65_000))
        assert text_of(read_reply(connection)) == expected


def test_a_grpc_client_may_ping_often(server):
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(server.address, options) as channel:
        with server.frozen():
            request = api.GenerateRequest(text="a", max_tokens=3, ignore_eos=True)
            call = InferenceServiceStub(channel).Generate.future(request)
            time.sleep(4.5)  # gRPC pings once a second at most, and by default allows three
        assert call.result().usage.completion_tokens == 3


def test_sigterm_lets_an_upload_finish_and_refuses_one_that_does_not(tiny_model, expected):
    data = post(BODY)
    with (
        Server(tiny_model, "--workers", 1, "--shutdown-timeout", "2s") as server,
        connect(server) as finishing,
        connect(server) as stalling,
    ):
        for connection in (finishing, stalling):
            connection.sendall(data[:-5])
        assert server.request("/health")[0] == 200
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "finishing 2 requests" in server.log)
        assert server.request("/v1/completions", BODY)[0] == 503
        finishing.sendall(data[-5:])
        assert text_of(read_reply(finishing)) == expected
        status, body = read_reply(stalling)
        assert (status, body["error"]["message"]) == (503, "the server is shutting down")
        assert server.process.wait(30) == 0
        assert "ERROR" not in server.log
