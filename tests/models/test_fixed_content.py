"""A served model is one content, whatever becomes of its files."""

import json
import os
import shutil
from pathlib import Path

import engines
import numpy as np
import pytest
from engines import make_engine, prompt_logprobs
from gguf_files import convert, write_gguf
from hosts import SECRET, Host, free_port, serving_hosts
from servers import Server, kill_with_weights, run_paddock, wait_until
from tiny_models import copy_model, save_tiny_model

from paddock.affinity import Placement
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import ModelAddress
from paddock.models.checkpoint import Checkpoint
from paddock.models.files import hashing
from paddock.models.files.handover import Handover
from paddock.worker.loading import load_engine

TOKENS = list(range(3, 40))
SMALL = ["--workers", "1", "--kv-cache-size", "16MiB"]


def flip(file, place=-999):
    """Changes one bit in place, and hides it as well as a writer can."""
    before, data = file.stat(), bytearray(file.read_bytes())
    data[place] ^= 1
    with file.open("r+b") as opened:
        opened.write(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def tune(file):
    """Renames other weights over the file."""
    data = np.fromfile(file, np.uint8)
    data[len(data) // 2 // 4 * 4 + 2 :: 4] ^= 0x40
    data.tofile(file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)


def engine_of(handover):
    return make_engine(ModelAddress(handover.address, handover.digest))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return copy_model(tiny_model, tmp_path / "model")


@pytest.fixture
def hashed(monkeypatch):
    """The files that have been hashed, once for each piece."""
    files, real = [], hashing._hash_piece
    monkeypatch.setattr(hashing, "_hash_piece", lambda *a: files.append(a[0].file.path) or real(*a))
    return files


def test_the_digest_is_of_the_content_alone(tiny_model, folder, tmp_path):
    (folder / "README.md").write_text("Of no consequence.")
    sharded = save_tiny_model(tmp_path / "sharded", shard_size="100KB")
    assert len({Checkpoint.open(one).digest for one in (tiny_model, folder, sharded)}) == 1


def test_everything_that_decides_an_answer_is_in_the_digest(folder, monkeypatch):
    monkeypatch.setattr(hashing, "_PIECE_BYTES", 5000)
    monkeypatch.setattr(hashing, "_BUFFER_BYTES", 700)
    file, seen = folder / "model.safetensors", [Checkpoint.open(folder).digest]
    for place in [*np.random.default_rng(0).integers(4000, file.stat().st_size, 20), -1]:
        flip(file, place)
        seen.append(Checkpoint.open(folder).digest)
    (folder / "p").mkdir()
    for name, value in {
        "generation_config.json": {},
        "tokenizer_config.json": {},
        "tokenizer.json": {},
        "chat_template.jinja": "Hi",
        "modules.json": [{"type": "Pooling", "path": "p"}],
        "p/config.json": {"pooling_mode": "mean"},
    }.items():
        (folder / name).write_text(json.dumps(value))
        seen.append(Checkpoint.open(folder).digest)
    assert len(set(seen)) == len(seen)


def test_a_gguf_file_is_held_and_its_header_is_in_its_digest(tmp_path):
    values, tensors = convert(tmp_path / "original", "llama3")
    file = write_gguf(tmp_path / "model.gguf", values, tensors)
    handover, expected = Handover(Checkpoint.open(file)), prompt_logprobs(make_engine(file), TOKENS)
    other = write_gguf(tmp_path / "other.gguf", values | {"tokenizer.chat_template": "a"}, tensors)
    assert Checkpoint.open(other).digest != handover.digest
    for fault in (Path.touch, tune, Path.unlink):
        fault(file)
        assert prompt_logprobs(engine_of(handover), TOKENS) == expected


def test_only_a_file_that_may_have_changed_is_hashed_again(tmp_path, hashed):
    handover = Handover(Checkpoint.open(save_tiny_model(tmp_path, shard_size="100KB")))
    hashed.clear()
    engine_of(handover)
    assert not hashed
    (shard := max(tmp_path.glob("*.safetensors"))).touch()
    engine_of(handover)
    assert set(hashed) == {shard}


@pytest.mark.parametrize("fault", [flip, lambda file: os.truncate(file, 9000)])
def test_a_file_that_was_overwritten_is_refused_until_it_is_back(tiny_model, folder, fault):
    file, handover = folder / "model.safetensors", Handover(Checkpoint.open(folder))
    fault(file)
    with pytest.raises(PaddockError, match=f"{file} has been overwritten"):
        engine_of(handover)
    Path(shutil.copy(tiny_model / file.name, folder / "backup")).replace(file)
    expected = prompt_logprobs(make_engine(tiny_model), TOKENS)
    assert prompt_logprobs(engine_of(handover), TOKENS) == expected


def test_a_path_must_hold_the_model_that_is_asked_for(tiny_model, folder):
    flip(folder / "model.safetensors")
    digest = Checkpoint.open(tiny_model).digest
    with pytest.raises(PaddockError, match=f"but {digest[:12]} is served"):
        make_engine(ModelAddress(str(folder), digest))
    with pytest.raises(PaddockError, match=f"{folder} holds the model"):
        make_engine(tiny_model, draft=ModelAddress(str(folder), digest))


def test_what_is_written_during_a_load_is_never_served(tiny_model, folder):
    file, handover = folder / "model.safetensors", Handover(Checkpoint.open(folder))
    good = file.read_bytes()
    wrong = good[:9000] + bytes(len(good) - 9000)

    def load(*writes):
        """Each report of progress is followed by the next of these."""
        waiting = list(writes)
        models = [ModelAddress(handover.address, handover.digest)]
        place = Placement.of_threads([()])
        return load_engine(
            engines.SMALL, models, place, lambda _: waiting and file.write_bytes(waiting.pop(0))
        )

    expected = prompt_logprobs(make_engine(tiny_model), TOKENS)
    assert prompt_logprobs(load(wrong, wrong, wrong, good), TOKENS) == expected
    with pytest.raises(PaddockError, match="keeps changing"):
        load(*[good] * 999)
    with pytest.raises(PaddockError, match="has been overwritten"):
        load(wrong)


def test_a_checkpoint_that_is_dropped_lets_go_of_its_files(folder):
    before = set(os.listdir("/proc/self/fd"))  # noqa: PTH208
    engine_of(Handover(Checkpoint.open(folder)))
    assert set(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208


def test_a_restarted_worker_serves_the_model_that_the_server_started_with(folder, tmp_path):
    link, draft = tmp_path / "current", copy_model(folder, tmp_path / "draft")
    link.symlink_to(folder)
    digest, tuned = Checkpoint.open(folder).digest, copy_model(folder, tmp_path / "tuned")
    tune(tuned / "model.safetensors")
    os.link(folder / "model.safetensors", same_file := tmp_path / "same")

    def answer():
        reply = server.client.generate("a", max_tokens=30, seed=1, ignore_eos=True, logprobs=0)
        return list(reply.choices)

    with Server(link, *SMALL, "--draft-model", draft) as server:
        expected = answer()
        link.unlink()
        link.symlink_to(tuned)
        for gone in (folder, draft):
            shutil.rmtree(gone)
        kill_with_weights(server.workers[0].pid)
        assert answer() == expected and server.workers[0].restarts == 1
        assert digest in run_paddock("status", "--grpc-port", server.grpc_port).stdout

        flip(same_file)
        kill_with_weights(server.workers[0].pid)
        wait_until(lambda: f"{link}/model.safetensors has been overwritten" in server.log)
        flip(same_file)
        wait_until(lambda: server.workers[0].state == "ready")
        assert answer() == expected


def test_a_joined_host_holds_its_own_copy(tiny_model, folder):
    port, question = free_port(), {"max_tokens": 30, "seed": 1, "ignore_eos": True}
    with (
        Server(tiny_model, "--workers", 0, "--join-port", port, env=SECRET) as server,
        Host(port, "a", folder, "--workers", 1) as host,
    ):
        host.wait_until(lambda: serving_hosts(server))
        expected = server.client.generate("a", **question).choices
        tune(folder / "model.safetensors")
        (folder / "config.json").unlink()
        kill_with_weights(server.workers[0].pid)
        assert server.client.generate("a", **question).choices == expected
        assert server.workers[0].restarts == 1
