"""What heavy and careless clients send. Each input is some clients that act at once."""

import base64
import contextlib
import http.client
import io
import json
import socket
import time
from collections.abc import Callable
from functools import partial

import grpc
from PIL import Image

from paddock.own_server import OwnServer
from paddock.proto import inference_pb2 as api

# Each returns how it was answered.
Client = Callable[[], str]

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_SENTENCE = "The river was cold. "
_SECONDS = 600
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def make_inputs(server: OwnServer, scale: int) -> dict[str, list[Client]]:
    """`scale` multiplies an input's size, or where the size is at a limit, its clients."""
    port = int(server.http.rpartition(":")[2])

    def request(path: str, body: object, more: int = 0, header: str = "") -> bytes:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data) + more}\r\n"
        return f"{head}{header or f'X-Api-Key: {server.api_key}'}\r\n\r\n".encode() + data

    def post(path: str, body: object, clients: int = 1, more: int = 0) -> list[Client]:
        return [partial(_send, port, request(path, body, more))] * clients

    def call(method: str, message: bytes, clients: int = 1) -> list[Client]:
        return [partial(_call, server, method, message)] * clients

    short = {"prompt": "a", "max_tokens": 1}
    biases = dict.fromkeys(map(str, range(16384)), 0.5)
    schema = {"enum": ["yes", "no"], "description": "x" * 1_000_000}
    echo = {"prompt": list(range(100, 1100)), "n": 100 * scale, "echo": True, "logprobs": 20}
    text, megabyte = _SENTENCE * 500_000 * scale, _SENTENCE * 50_000
    hanging_up = partial(_hang_up, port, request("/tokenize", {"prompt": megabyte}))
    header = request(_COMPLETIONS, short, header="Cookie: " + "a" * (scale << 26))
    turn = {"role": "user", "content": [{"type": "image_url", "image_url": _large_png()}]}
    turns = api.GenerateRequest(
        chat=api.Chat(messages=[api.ChatMessage()] * 10**6)
    ).SerializeToString()
    scored = api.GenerateRequest(token_ids=api.TokenIds(ids=range(100, 1100)), n=100 * scale)
    scored.prompt_logprobs, scored.max_tokens = 20, 1
    tokenizing = api.TokenizeRequest(text=text).SerializeToString()
    return {
        "`n: 128` with 16,384 biases": post(
            _COMPLETIONS, short | {"n": 128, "logit_bias": biases}, scale
        ),
        "`n: 128` with a schema of 1 MB": post(
            _COMPLETIONS, short | {"n": 128, "guided_json": schema}, scale
        ),
        "1,000 ids, `n: 100`, `echo`, `logprobs: 20`": post(_COMPLETIONS, short | echo),
        "10 MB to `/tokenize`": post("/tokenize", {"prompt": text}),
        "10 MB as a prompt": post(_COMPLETIONS, {"prompt": text}),
        "10 MB to embed": post("/v1/embeddings", {"input": text}),
        "a million empty messages": post(_CHAT, {"messages": [{}] * 10**6 * scale}),
        "10,000 messages to count": post(
            "/v1/messages/count_tokens",
            {"messages": [{"role": "user", "content": _SENTENCE}] * 10_000},
            scale,
        ),
        "24 clients send 1 MB and hang up": [hanging_up for _ in range(24 * scale)],
        "30 requests with `n: 1024`": post(_COMPLETIONS, short | {"n": 1024}, 30 * scale),
        "a header of 64 MiB, with no key": [partial(_send, port, header)],
        "20 uploads that stall at 32 MB": post(_COMPLETIONS, bytes(32 * 10**6), 20 * scale, 1),
        "a PNG of 8000 by 8000 to count": post("/tokenize", {"messages": [turn]}, scale),
        "gRPC: 10 MB to tokenize": call("Tokenize", tokenizing),
        "gRPC: a million empty messages": call("Generate", turns * scale),
        "gRPC: 1,000 ids, `n: 100`, scored": call("Generate", scored.SerializeToString()),
        "gRPC: 20 messages of 30 MB": call(
            "Generate", api.GenerateRequest(text="a " * 15 * 10**6).SerializeToString(), 20 * scale
        ),
        "gRPC: 20 uploads that stall at 32 MB": [
            partial(_stall_grpc, server) for _ in range(20 * scale)
        ],
    }


def _large_png() -> str:
    Image.new("RGB", (8000, 8000), "teal").save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _send(port: int, data: bytes) -> str:
    try:
        with socket.create_connection(("127.0.0.1", port), _SECONDS) as connection:
            connection.sendall(data)
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                while response.read(1 << 20):
                    pass
                return str(response.status)
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__


def _hang_up(port: int, data: bytes) -> str:
    with socket.create_connection(("127.0.0.1", port), _SECONDS) as connection:
        connection.sendall(data)
        time.sleep(0.05)
    return "gone"


def _call(server: OwnServer, method: str, message: bytes) -> str:
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(server.grpc, options) as channel:
        send: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
            f"/paddock.v1.InferenceService/{method}"
        )
        return send.future(message, _SECONDS, (("x-api-key", server.api_key),)).code().name


def _stall_grpc(server: OwnServer) -> str:
    """No gRPC library stops in the middle of a message, so this speaks HTTP/2 itself."""

    def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload

    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/paddock.v1.InferenceService/Generate",
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
        "x-api-key": server.api_key,
    }
    block = b"".join(
        b"\0%c%s%c%s" % (len(name), name.encode(), len(value), value.encode())
        for name, value in headers.items()
    )
    left, windows = 32 * 10**6, [65535 - 5, 65535 - 5]
    opening = (
        frame(4, 0, 0) + frame(1, 4, 1, block) + frame(0, 0, 1, b"\0" + (left + 1).to_bytes(4))
    )
    address = "127.0.0.1", int(server.grpc.rpartition(":")[2])
    with socket.create_connection(address, _SECONDS) as link, link.makefile("rb") as replies:
        with contextlib.suppress(ConnectionError):
            link.sendall(_HTTP2_PREFACE + opening)
            while head := replies.read(9):
                kind, flags, stream = head[3], head[4], int.from_bytes(head[5:])
                payload = replies.read(int.from_bytes(head[:3]))
                if kind == 1 and flags & 1:  # its status, which would take HPACK to read
                    return "refused"
                if kind == 8:
                    windows[stream] += int.from_bytes(payload)
                elif kind in (4, 6) and not flags & 1:  # settings and pings want an answer
                    link.sendall(frame(kind, 1, 0, payload * (kind == 6)))
                while size := min(left, *windows, 16384):
                    link.sendall(frame(0, 0, 1, bytes(size)))
                    left, windows = left - size, [window - size for window in windows]
        return "cut off"
