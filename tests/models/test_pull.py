"""`paddock pull`, against a hub on loopback."""

import contextlib
import hashlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from gguf_files import convert, write_gguf
from hosts import SECRET, Host, Program, controller, free_port, serving_hosts, try_to_join
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from servers import assert_one_line_error, run_paddock, wait_until
from tiny_models import VOCAB_SIZE, copy_model

from paddock.models.checkpoint import Checkpoint

COMMIT = "c0ffee00" * 5


class Hub(BaseHTTPRequestHandler):
    """Serves the folders in `server.root` as the repositories owner/NAME."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        name, rest = re.fullmatch(r"(?:/api/models)?/owner/([^/]+)/?(.*)", path).groups()
        folder = self.server.root / name
        files = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        if rest.startswith("resolve/"):
            if (file := rest.split("/", 2)[2]) not in files:
                return self.answer(b"", 404, {"X-Error-Code": "EntryNotFound"})
            self.server.sent += [file] * (self.command == "GET")
            return self.send_file(folder / file)
        if rest.startswith("tree/"):
            listing = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
        else:
            siblings = [{"rfilename": file} for file in files]
            listing = {"id": f"owner/{name}", "sha": COMMIT, "siblings": siblings}
            listing["gguf"] = {"architecture": "falcon" if name == "falcon" else "llama"}
        return self.answer(json.dumps(listing).encode())

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, path):
        """Counts what the client takes. It stalls once `server.allowance` is used."""
        size, first = (
            path.stat().st_size,
            int(self.headers.get("Range", "=0-").partition("=")[2][:-1]),
        )
        self.send_response(206 if first else 200)
        with path.open("rb") as file:
            etag = hashlib.file_digest(file, "sha256").hexdigest() if size < 1 << 27 else "0" * 64
            for key, value in {
                "X-Repo-Commit": COMMIT,
                "ETag": etag,
                "Content-Length": size - first,
            }.items():
                self.send_header(key, value)
            if first:
                self.send_header("Content-Range", f"bytes {first}-{size - 1}/{size}")
            self.end_headers()
            file.seek(first)
            while self.command == "GET" and (piece := file.read(1 << 16)):
                self.server.go_on.wait()
                with contextlib.suppress(OSError):
                    self.server.bytes += self.wfile.write(piece)
                    if self.server.bytes > self.server.allowance:
                        self.server.go_on.clear()
                    continue
                return

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        facts = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for key, value in (facts | {"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.sent, server.asked = tmp_path / "hub", [], []
        server.bytes, server.allowance, server.go_on = 0, math.inf, threading.Event()
        server.go_on.set()
        server.env = env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "HF_TOKEN": "",
        }
        server.run = lambda *words, **more: run_paddock(*words, env=env | more)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_what_is_needed_comes_and_it_can_be_carried_away(hub, tiny_model, tmp_path):
    folder = copy_model(tiny_model, hub.root / "tiny")
    needed = {file.name for file in folder.iterdir()} | {"modules.json", "1_Pooling/config.json"}
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    for name in [*needed, "pytorch_model.bin", "onnx/config.json", "original/model.safetensors"]:
        if not (folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps([name]))
    target = tmp_path / "carried"
    assert hub.run("pull", "owner/tiny", "--to", target).stdout == f"{target}\n"
    assert sorted(hub.sent) == sorted(needed)
    copied = [file for file in target.rglob("*") if file.is_file() and not file.is_symlink()]
    assert {str(file.relative_to(target)) for file in copied} == needed
    assert Checkpoint.open(target).config == Checkpoint.open(tiny_model).config

    (target / "config.json").write_text("{}")
    again = hub.run("pull", "owner/tiny", "--to", target, HF_HUB_OFFLINE="1")
    assert "config.json is there already, and differs" in again.stderr.splitlines()[-1]
    assert (again.returncode, (target / "config.json").read_text()) == (1, "{}")


def test_a_tag_fetches_the_parts_of_one_gguf_model(hub, tmp_path):
    values, tensors = convert(tmp_path / "original", "llama3")
    (hub.root / "many/Q8_0").mkdir(parents=True)
    write_gguf(hub.root / "many/m-Q4_0.gguf", values, tensors, lambda _: "Q4_0")
    write_gguf(hub.root / "many/Q8_0/m-Q8_0.gguf", values, tensors, split_max_tensors=12)
    assert_one_line_error(hub.run("pull", "owner/many"), "owner/many:NAME with one of Q4_0, Q8_0")
    planned = json.loads(hub.run("plan", "owner/many:q8_0", "--json").stdout)["estimate"]
    assert not list(Path(hub.env["HF_HUB_CACHE"]).rglob("*.gguf"))
    hub.sent.clear()
    first = Path(hub.run("pull", "owner/many:q8_0").stdout.strip())
    assert hub.sent == [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert first.read_bytes() == (hub.root / "many" / hub.sent[0]).read_bytes()
    offline = hub.run("plan", "owner/many:Q8_0", "--json", HF_HUB_OFFLINE="1")
    assert json.loads(offline.stdout)["estimate"] == planned


def save_hollow_model(folder, tiny_model, vocab_size):
    """Its tables are a hole in the file."""
    file = copy_model(tiny_model, folder, vocab_size=vocab_size) / "model.safetensors"
    header, end = {}, 0
    for name, tensor in load_file(file).items():
        shape = [vocab_size, 72] if len(tensor) == VOCAB_SIZE else list(tensor.shape)
        places = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": places}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(file, 8 + len(text) + end)
    return file


def test_what_cannot_fit_is_refused_before_it_is_downloaded(hub, tiny_model):
    save_hollow_model(hub.root / "huge", tiny_model, 2**31 - 1)  # 618 GB
    hub.allowance = 64 << 20
    served = hub.run("serve", "owner/huge", "--port", "0", "--http-port", "0")
    assert_one_line_error(served, "of weights")
    if shutil.disk_usage(hub.root).free < 600e9:
        assert_one_line_error(hub.run("pull", "owner/huge"), "more on disk, and")
    assert hub.go_on.is_set()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_download_goes_on_where_it_was_killed(hub, tiny_model, is_damaged):
    file = save_hollow_model(hub.root / "large", tiny_model, 120_000)
    hub.allowance, cache = 25 << 20, Path(hub.env["HF_HUB_CACHE"])
    # The small files come and go meanwhile.
    pattern = f"*/blobs/{hashlib.sha256(file.read_bytes()).hexdigest()}*.incomplete"
    with Program(sys.executable, "-m", "paddock", "pull", "owner/large", env=hub.env) as pulling:
        wait_until(lambda: any(one.stat().st_size >= 20 << 20 for one in cache.glob(pattern)))
        pulling.process.kill()
    [partial] = cache.glob(pattern)
    missing = file.stat().st_size - partial.stat().st_size
    if is_damaged:
        with partial.open("r+b") as opened:
            opened.write(b"wrong")
    hub.allowance = math.inf
    hub.go_on.set()
    hub.bytes = 0
    folder = Path(hub.run("pull", "owner/large").stdout.strip())
    assert (folder / file.name).read_bytes() == file.read_bytes()
    assert (hub.bytes < missing + (8 << 20)) != is_damaged


def test_a_controller_without_workers_fetches_no_weights(hub, tiny_model, tmp_path):
    copy_model(tiny_model, hub.root / "tiny")
    other, port = copy_model(tiny_model, tmp_path / "other"), free_port()
    tensors = load_file(other / "model.safetensors")
    tensors["model.norm.weight"] += 1
    save_file(tensors, other / "model.safetensors")
    with controller("owner/tiny", port, env=SECRET | hub.env) as server:
        assert "but the controller serves owner/tiny" in try_to_join(port, other)
        with Host(port, "copy", tiny_model) as host:
            host.wait_until(lambda: serving_hosts(server))
            assert server.client.generate("The harbour", max_tokens=2).usage.completion_tokens == 2
            assert server.client.status().model_digest == Checkpoint.open(tiny_model).digest
        assert not list(Path(hub.env["HF_HUB_CACHE"]).rglob("*.safetensors"))
        with Host(port, "fetching", env=SECRET | hub.env) as host:
            host.wait_until(lambda: "fetching" in serving_hosts(server))


def test_a_model_that_cannot_run_is_refused_before_its_weights_come(hub, tiny_model):
    copy_model(tiny_model, hub.root / "falcon", architectures=["FalconForCausalLM"])
    (hub.root / "falcon/falcon-Q4_0.gguf").touch()
    assert_one_line_error(hub.run("pull", "owner/falcon"), "'FalconForCausalLM' is not supported")
    assert_one_line_error(hub.run("pull", "owner/falcon:Q4_0"), "'falcon' is not supported in GGUF")
    assert hub.sent == ["config.json"]


def start_with(hub, model, **env):
    """What `serve` would open."""
    script = (
        "import sys; from paddock.models.files.hub.locate import locate as f; print(f(sys.argv[1]))"
    )
    command, env = [sys.executable, "-c", script, model], os.environ | hub.env | env
    return subprocess.run(command, capture_output=True, text=True, env=env)


def fill_as_another_tool(hub, name, *files):
    for file in files:
        cache, url = hub.env["HF_HUB_CACHE"], hub.env["HF_ENDPOINT"]
        found = Path(hf_hub_download(f"owner/{name}", file, cache_dir=cache, endpoint=url))
    hub.sent.clear()
    return found.parent


def test_a_cache_that_another_tool_filled_in_part_is_completed(hub, tiny_model):
    (copy_model(tiny_model, hub.root / "tiny") / "chat_template.jinja").write_text("Hi")
    files = "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
    folder = fill_as_another_tool(hub, "tiny", *files)
    assert start_with(hub, "owner/tiny", HF_HUB_OFFLINE="1").stdout == f"{folder}\n"
    assert start_with(hub, "owner/tiny").stdout == f"{folder}\n"
    assert sorted(hub.sent) == ["chat_template.jinja", "generation_config.json"]

    hub.asked.clear()
    assert (start_with(hub, "owner/tiny").stdout, hub.asked) == (f"{folder}\n", [])
    (folder / "chat_template.jinja").unlink()
    assert "lacks chat_template.jinja" in start_with(hub, "owner/tiny", HF_HUB_OFFLINE="1").stderr


def test_a_tag_is_not_taken_for_a_longer_one_that_is_cached(hub):
    (hub.root / "many").mkdir(parents=True)
    for tag in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL"):
        (hub.root / f"many/m-{tag}.gguf").write_text(tag)
    folder = fill_as_another_tool(hub, "many", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf")
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "hub cannot be reached" in start_with(hub, "owner/many:Q4_K_M", **offline).stderr
    assert start_with(hub, "owner/many:Q4_K_M").stdout == f"{folder}/m-Q4_K_M.gguf\n"
    # Now it is known that the hub has no other.
    only = start_with(hub, "owner/many:Q4_K_XL", **offline)
    assert (only.stdout, hub.sent) == (f"{folder}/m-UD-Q4_K_XL.gguf\n", ["m-Q4_K_M.gguf"])
