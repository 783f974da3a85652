"""Images, embeddings and drafts through every door of a real server."""

import base64
import contextlib
import http.server
import threading
from urllib.parse import parse_qs, quote, urlsplit

import anthropic
import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from seeing_families import IDS, save_seeing_family
from servers import ANY_PORTS, FAULTS, Server, assert_one_line_error, run_paddock
from tiny_vision import TILE_TOKENS, as_file, noise
from yarl import URL

import paddock
from paddock.controller.requests.inputs.fetching import Fetcher
from paddock.controller.setting_definitions import DEFINITIONS, parse
from paddock.models.images.decoding import decode

CAT, DOG = noise(1), noise(2, 40, 100)
GREEDY = {"max_tokens": 12, "temperature": 0}


@contextlib.contextmanager
def image_host():
    """On loopback. It remembers what it was asked."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            url = urlsplit(self.path)
            target = {"/go": parse_qs(url.query).get("to", [""])[0], "/loop": "/loop"}.get(url.path)
            body = {"/cat": CAT, "/page": b"<html>", "/huge": bytes(1000)}.get(url.path, b"")
            self.send_response(302 if target else 200 if body else 404)
            self.send_header("Location", target or "")
            self.send_header("Content-Length", 1 << 30 if url.path == "/huge" else len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as host:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def listed():
    with image_host() as host:
        yield host


@pytest.fixture(scope="module")
def seeing(tiny_vision_model, listed):
    flags = ["--allowed-media-domains", listed.name, "--served-model-name", "m", "--workers", 1]
    with Server(tiny_vision_model, *flags, plain=False) as running:
        yield running


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def asking(*urls, **more):
    parts = [{"type": "image_url", "image_url": {"url": url, **more}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def chat(server, messages, expect=200):
    reply = server.json("/v1/chat/completions", {"messages": messages, **GREEDY}, expect)
    return reply["choices"][0]["message"]["content"] if expect == 200 else reply["error"]["message"]


def test_a_conversation_with_images_is_tokenized_as_transformers_does(seeing, tiny_vision_model):
    def turns(image):
        def say(role, *parts):
            content = [
                {"type": "text", "text": part} if isinstance(part, str) else image(part)
                for part in parts
            ]
            return {"role": role, "content": content}

        return [
            say("system", "Be brief."),
            say("user", "Compare ", CAT, " with ", DOG, CAT),
            say("assistant", "They differ."),
            say("user", DOG, "And this?"),
        ]

    processor = transformers.AutoProcessor.from_pretrained(tiny_vision_model)
    theirs = turns(lambda file: {"type": "image", "image": decode(file)})
    [expected] = processor.apply_chat_template(theirs, add_generation_prompt=True, tokenize=True)
    assert seeing.client.tokenize(theirs) == expected
    ours = turns(lambda file: {"type": "image_url", "image_url": {"url": data_url(file)}})
    assert seeing.json("/tokenize", {"messages": ours})["tokens"] == expected


@pytest.mark.parametrize(
    ("family", "tokens"), [("qwen3.5", 77), ("gemma3", 36), ("gemma4-moe", 60)]
)
def test_each_family_sees_through_a_server(tmp_path, family, tokens):
    folder = save_seeing_family(tmp_path, family)
    with Server(folder, "--workers", 1, "--max-num-batched-tokens", 32, plain=False) as server:
        prompt = server.json("/tokenize", {"messages": asking(data_url(CAT))})["tokens"]
        assert sum(token in (IDS["<pad>"], IDS["<|image_pad|>"]) for token in prompt) == tokens
        bodies = [
            {"messages": asking(data_url(file)), "logprobs": True} for file in (CAT, DOG, CAT)
        ]
        answers = [server.json("/v1/chat/completions", one | GREEDY)["choices"] for one in bodies]
        assert answers[0] == answers[2] != answers[1]


def test_a_model_that_sees_can_serve_text_alone(tmp_path):
    folder, question = save_seeing_family(tmp_path, "qwen3-vl"), [{"role": "user", "content": "Hi"}]
    with Server(folder, "--workers", 1, "--max-image-megapixels", 0, plain=False) as server:
        assert "images are not supported" in chat(server, asking(data_url(CAT)), 400)
        assert chat(server, question)


def test_every_door_gives_the_same_answer(seeing, listed, tmp_path):
    (path := tmp_path / "a cat.png").write_bytes(CAT)
    question, encoded = [{"role": "user", "content": "What is it?"}], base64.b64encode(CAT).decode()
    expected = seeing.client.generate(question, images=CAT, **GREEDY).choices[0].text
    assert expected != seeing.client.generate(question, images=DOG, **GREEDY).choices[0].text

    raw = "<|im_start|>user\n<image>What is it?<|im_end|>\n<|im_start|>assistant\n"
    for image in (path, str(path), Image.open(path), data_url(CAT)):
        assert seeing.client.generate(raw, images=[image], **GREEDY).choices[0].text == expected
    for url in (
        data_url(CAT),
        f"data:image/jpeg;base64,{base64.encodebytes(CAT).decode()}",
        f"DATA:;base64,{base64.urlsafe_b64encode(CAT).decode().rstrip('=')}",
        f"data:image/png,{quote(CAT)}",
        f"http://{listed.name}/cat",
        f"http://{listed.name}/go?to=/cat",
    ):
        assert chat(seeing, asking(url)) == expected

    parts = [
        {"type": "input_image", "image_url": data_url(CAT), "detail": "auto"},
        {"type": "input_text", "text": "What is it?"},
    ]
    response = openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="-").responses.create(
        model="m", input=[{"role": "user", "content": parts}], max_output_tokens=12, temperature=0
    )
    assert response.output_text == expected
    blocks = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
        {"type": "text", "text": "What is it?"},
    ]
    message = anthropic.Anthropic(base_url=seeing.url, api_key="-").messages.create(
        model="m",
        messages=[{"role": "user", "content": blocks}],
        max_tokens=12,
        extra_body={"temperature": 0},
    )
    assert message.content[0].text == expected

    flags = ["--grpc-port", seeing.grpc_port, "--max-tokens", 12, "--temperature", 0]
    printed = run_paddock("chat", *flags, input=f"/image {path}\nWhat is it?\n").stdout
    assert printed == run_paddock("chat", *flags, "--image", path, "What is it?").stdout
    assert printed.splitlines() == expected.splitlines()


def test_a_tools_result_may_have_an_image(seeing):
    def tokens(*result):
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        messages = [
            {"role": "user", "content": "Look."},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [{"type": "tool_result", "content": list(result)}]},
        ]
        return seeing.json("/v1/messages/count_tokens", {"messages": messages})["input_tokens"]

    image = {"type": "image", "source": {"type": "url", "url": data_url(CAT)}}
    assert tokens(image) >= tokens() + 7 * TILE_TOKENS


def test_low_detail_is_one_tile_and_a_typed_placeholder_is_text(seeing):
    placeholder = seeing.client.tokenize("<image>")[0]
    messages = [{"role": "user", "content": "<image>"}, *asking(data_url(CAT), detail="low")]
    assert seeing.client.tokenize(messages).count(placeholder) == TILE_TOKENS


def test_a_file_above_grpcs_usual_limit_reaches_the_worker(seeing):
    large = as_file(decode(noise(3, 1500, 1200)), "BMP")
    assert len(large) > 5 << 20
    assert len(seeing.client.generate("<image>", images=large, n=2, **GREEDY).choices) == 2


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([data_url(CAT), data_url(CAT[:999])], "image 2: the image is corrupt"),
        (["data:image/png;base64,@@@"], "not valid base64"),
        (["data:"], "not a sound PNG"),
        (["cat.png"], "must start with data:"),
        (["http://[broken"], "cannot be fetched"),
        (["http://{}/missing"], "status 404"),
        (["http://{}/page"], "not a sound PNG"),
        (["http://{}/huge"], "larger than"),
        (["http://{}/loop"], "redirects more than"),
        ([data_url(CAT)] * 65, "at most 64 images"),
        ([data_url(CAT)] * 9, "maximum context length"),
        ([None], "needs a URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(seeing, listed, urls, cause):
    assert cause in chat(seeing, asking(*(url and url.format(listed.name) for url in urls)), 400)


def test_only_listed_hosts_are_asked_even_after_a_redirect(seeing, listed, tmp_path):
    with image_host() as other:
        for url in (
            f"http://{other.name}/cat",
            f"http://{listed.name}@{other.name}/cat",
            f"http://{listed.name}/go?to=http://{other.name}/cat",
        ):
            assert "--allowed-media-domains" in chat(seeing, asking(url), 400)
        assert other.asked == []
    (path := tmp_path / "cat.png").write_bytes(CAT)
    for url in (path.as_uri(), f"http://{listed.name}/go?to={path.as_uri()}"):
        assert "must start with" in chat(seeing, asking(url), 400)


def test_the_list_of_hosts_is_matched_exactly():
    """Nothing is fetched here."""
    fetcher = Fetcher(
        parse(DEFINITIONS["allowed_media_domains"].type, "[::1]:81, Pics.Example,*.cdn.example")
    )

    def is_allowed(url):
        with contextlib.suppress(paddock.RequestError):
            return fetcher.check(URL(url)) is None

    assert all(
        map(is_allowed, ["https://PICS.example/a", "http://a.b.cdn.example", "http://[::1]:81"])
    )
    refused = ["pics.example:81", "xpics.example", "pics.example.other", "xcdn.example", "[::1]"]
    assert not any(is_allowed(f"http://{host}") for host in refused)
    for entry in ("https://pics.example", "pics.example/a", "*", "a:b"):
        with pytest.raises(ValueError, match="is not a host"):
            parse(DEFINITIONS["allowed_media_domains"].type, entry)


def test_images_need_a_model_that_sees_and_their_placeholders(server, seeing):
    assert "not supported by this model" in chat(server, asking(data_url(CAT)), 400)
    with pytest.raises(paddock.RequestError, match="once for each image, but has 0 for 1"):
        seeing.client.generate("What is it?", images=CAT)


def test_an_image_outlives_its_worker_and_no_url_is_fetched_unasked(
    tiny_vision_model, two_cores, listed
):
    asked = {"images": [CAT, DOG], "max_tokens": 300, "seed": 5, "ignore_eos": True, "logprobs": 1}
    with Server(tiny_vision_model, "--workers", 2, env=FAULTS) as server:
        expected = server.client.generate("<image> or <image>?", **asked)
        replayed = server.client.generate("<image> or <image>?", cache_salt="half-way", **asked)
        assert server.metric("paddock_failovers_total") == 1
        assert replayed.choices == expected.choices

        listed.asked.clear()
        assert "fetches no URLs" in chat(server, asking(f"http://{listed.name}/cat"), 400)
        assert listed.asked == []


def test_accepted_drafts_are_counted_and_cut_at_a_stop_string(seeing):
    [token] = seeing.client.tokenize("a")
    [answer] = seeing.client.generate("a", logit_bias={token: 100}, stop="a" * 200).choices
    assert (answer.text, list(answer.token_ids)) == ("", [token] * 200)
    accepted = seeing.metric("paddock_accepted_draft_tokens_total")
    assert seeing.metric("paddock_draft_tokens_total") >= accepted > 0


def test_a_draft_model_needs_the_same_tokens(tiny_model, real_model):
    refused = run_paddock("serve", tiny_model, "--draft-model", real_model, *ANY_PORTS)
    assert_one_line_error(refused, "--draft-model", "does not have the served model's tokens")


def array(rows, dtype="float32", **changes):
    data = rows.to(getattr(torch, dtype)).view(torch.uint8).numpy().tobytes()
    return {"dtype": dtype, "shape": rows.shape, "data": base64.b64encode(data).decode()} | changes


def test_embeddings_answer_as_their_tokens_do(server, tiny_model):
    tokens = server.client.tokenize("The harbour at the mouth of the river was built in stages.")
    rows = load_file(tiny_model / "model.safetensors")["model.embed_tokens.weight"][tokens]
    options = {"seed": 3, "max_tokens": 20, "logprobs": 2}
    [expected] = server.client.generate(tokens, **options).choices
    first, second = (server.client.generate(one, **options) for one in (rows, rows.float().numpy()))
    assert first.choices[0] == second.choices[0] == expected
    assert (second.usage.prompt_tokens, second.usage.cached_tokens) == (len(tokens), 16)
    arrays = [array(rows), array(rows[None], "bfloat16")]
    reply = server.json("/v1/completions", {"prompt_embeds": arrays, **options})
    assert [choice["text"] for choice in reply["choices"]] == [expected.text] * 2


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (array(torch.zeros(2, 71)), "have 72 values, not 71"),
        (array(torch.zeros(2, 72), shape=[3, 72]), "calls for 864 bytes"),
        (array(torch.zeros(144)), "must be [tokens, hidden size]"),
        (array(torch.zeros(2, 72), shape=[-2, -72]), "must be [tokens, hidden size]"),
        (array(torch.zeros(2, 72), "float64"), "their dtype must be"),
        (array(torch.full((2, 72), np.inf), "float16"), "a NaN or an infinity"),
        (array(torch.zeros(0, 72)), "the prompt is empty"),
        (array(torch.zeros(9000, 72)), "maximum context length"),
        ("UEsDBAAACAg=", "a saved tensor is not read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_embeddings_are_refused_with_their_cause(server, given, cause):
    assert (
        cause in server.json("/v1/completions", {"prompt_embeds": given}, 400)["error"]["message"]
    )
