"""A stream that is cut anywhere goes on from what its client has."""

import copy
import re

import pytest
from hosts import free_port

import paddock
from paddock.clients.failover import Transcript
from paddock.clients.requests import generate_request
from paddock.contract.errors import RequestError

ASKED = {"seed": 3, "temperature": 1.0, "max_tokens": 24, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hello"}]


def joined(pieces, count):
    """Each choice's text, tokens and reasons for ending."""
    own = [[c for piece in pieces for c in piece.choices if c.index == n] for n in range(count)]
    return [
        (
            "".join(one.text for one in parts),
            [token for one in parts for token in one.token_ids],
            {one.finish_reason for one in parts} - {0},
        )
        for parts in own
    ]


@pytest.mark.parametrize("kind", ["plain", "stop", "penalty", "regex", "choices"])
def test_over_grpc_nothing_is_lost_or_said_twice(server, kind):
    text = server.client.generate(CHAT, **ASKED).choices[0].text
    more = {
        "stop": {"stop": [text[12:19], text[2:6] + "\1"]},
        "penalty": {"frequency_penalty": 1.5, "repetition_penalty": 1.3},
        "regex": {"regex": "[é-ÿ]{9}", "ignore_eos": False},
        "choices": {"n": 3, "max_tokens": 6},
    }
    asked = ASKED | more.get(kind, {})
    whole, count = list(server.client.stream(CHAT, **asked)), asked.get("n", 1)
    request = generate_request(CHAT, asked)
    stub = server.client._connections[0]
    for cut in range(1, len(whole)):
        transcript = Transcript(copy.deepcopy(request))
        for piece in whole[:cut]:
            transcript.add(piece)
        rest = list(stub.call("GenerateStream", transcript.request, None))
        assert joined(whole[:cut] + rest, count) == joined(whole, count), cut
        assert rest[-1].usage.completion_tokens == whole[-1].usage.completion_tokens


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_over_http(server, route):
    def words(chunks):
        choices = [chunk["choices"][0] for chunk in chunks]
        return "".join(
            one.get("text") or one.get("delta", {}).get("content") or "" for one in choices
        )

    prompt = {"messages": CHAT} if "chat" in route else {"prompt": "Hello"}
    body, path = ASKED | prompt | {"return_token_ids": True}, f"/v1/{route}"
    whole = server.events(path, body)
    for cut in range(1, len(whole), 3):
        had = [token for chunk in whole[:cut] for token in chunk["choices"][0]["token_ids"]]
        resume = {"token_ids": [had], "digest": whole[0]["system_fingerprint"]}
        rest = server.events(path, body | {"resume": resume})
        assert words(whole[:cut] + rest) == words(whole)
        assert rest[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": None}, "needs the seed"),
        ({"n": 2}, "for each choice"),
        ({"max_tokens": 1}, "past the end"),
        ({"resume": {"token_ids": [[10**6]]}}, "resume"),
        ({"resume": {"token_ids": [[5]], "digest": "0" * 64}}, "digest|version|another"),
    ],
)
def test_what_cannot_be_the_same_stream_is_refused(server, change, cause):
    body = ASKED | {"prompt": "a", "resume": {"token_ids": [[5, 6]]}} | change
    status, text = server.request("/v1/completions", body)
    assert status == 400 and re.search(cause, text), text


def test_a_client_with_a_list_passes_over_the_dead_and_keeps_its_deadline(server):
    dead = f"127.0.0.1:{free_port()}"
    with paddock.Client([dead, server.address]) as client:
        assert len({client.generate("a", **ASKED).choices[0].text for _ in range(3)}) == 1
        with pytest.raises(RequestError, match="temperature"):
            client.generate("a", temperature=-1)
    with paddock.Client([dead]) as client, pytest.raises(RequestError) as raised:
        client.generate("a", timeout=0.3)
    assert raised.value.code == "DEADLINE_EXCEEDED"
