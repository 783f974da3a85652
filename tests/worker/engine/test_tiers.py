"""The KV cache's tiers: whatever becomes of them, they change no bit."""

import errno
import os
import random
import stat
import threading
from dataclasses import replace

import pytest
from engines import SMALL, make_engine, make_request, run
from tiny_families import save_family

from paddock.affinity import Placement
from paddock.affinity.placement import Extent
from paddock.contract.cache_dir import open_private_folder
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import ModelAddress
from paddock.worker.cache.tiers import restorer
from paddock.worker.cache.tiers.disk import DiskTier
from paddock.worker.cache.tiers.tier import entry_buffer
from paddock.worker.loading import load_engine

SHORT = {"max_model_len": 256}


@pytest.fixture(autouse=True)
def always_worth_reading(monkeypatch):
    """A tiny model computes faster than any disk reads, and a busy machine may be slow."""
    monkeypatch.setattr(restorer, "_MEMORY_SECONDS", 0)
    monkeypatch.setattr(restorer, "_GRACE_SECONDS", 60)


def chat(number, length=150, **more):
    prompt = random.Random(number).choices(range(3, 400), k=length)
    return make_request(number, prompt, 20, 1.0, logprobs=2, **more)


def ask(engine, *requests):
    outcomes = run(engine, requests)[0]
    if engine.saver:
        engine.saver.flush()
    return [outcomes[one.id] for one in requests]


def files_in(folder):
    return sorted(one for one in folder.rglob("*") if one.is_file())


@pytest.mark.parametrize(
    "family", ["llama3", "gemma4-moe", "qwen3.5", "deepseek-v3.2", "nemotron-3"]
)
def test_another_worker_goes_on_from_the_disk(tmp_path, family):
    model, disk = save_family(tmp_path / "model", family), {"cache_dir": str(tmp_path / "kv")}
    [first] = ask(make_engine(model, **SHORT, **disk), request := chat(1))
    turn = replace(request, id=2, prompt=[*request.prompt, *first.tokens, 5, 6])
    expected = ask(make_engine(model, **SHORT), request, turn)
    for asked, wanted, cached in zip((request, turn), expected, (144, 160), strict=True):
        engine = make_engine(model, [1, 1], **SHORT, **disk)
        [found] = ask(engine, asked)
        assert (found, found.cached_tokens, engine.stats().restored_tokens) == (
            wanted,
            cached,
            cached,
        )
    modes = {stat.S_IMODE(one.stat().st_mode) for one in (tmp_path / "kv").rglob("*")}
    assert modes == {0o600, 0o700}


def test_nothing_else_is_taken_for_its_blocks(tiny_model, versions, tmp_path):
    disk = SHORT | {"cache_dir": str(tmp_path)}
    ask(make_engine(tiny_model, **disk), chat(1))
    others = [{"weights": "int8"}, {"kv_cache_dtype": "f32"}, {"instruction_set": "portable"}]
    for engine in [
        make_engine(versions[0], **disk),
        *(make_engine(tiny_model, **disk, **n) for n in others),
    ]:
        assert ask(engine, chat(1))[0].cached_tokens == 0
    engine = make_engine(tiny_model, **disk)
    assert [ask(engine, chat(1, cache_salt=s))[0].cached_tokens for s in (b"key", b"")] == [0, 144]


@pytest.mark.parametrize("family", ["llama3", "gemma3", "qwen3.5"])
def test_slower_memory_holds_more_chats_than_the_cache(tmp_path, family):
    model, requests = save_family(tmp_path, family), [chat(n, 90 + n) for n in range(12)]
    expected = ask(make_engine(model, **SHORT), *requests)
    for size, is_enough in [(64 << 20, True), (100_000, False)]:
        place = replace(Placement.of_threads([(), ()]), spill=Extent((0,), size))
        engine = load_engine(replace(SMALL, blocks=20, **SHORT), [ModelAddress(str(model))], place)
        assert [ask(engine, one)[0] for one in requests] == expected
        assert (again := ask(engine, *requests)) == expected
        assert (sum(one.cached_tokens >= 80 for one in again) > 8) == is_enough


def damage(chance, file, others):
    data = bytearray(file.read_bytes())
    match chance.randrange(5):
        case 0:
            data[chance.choice([chance.randrange(1000), -chance.randint(1, 64)])] ^= (
                1 << chance.randrange(8)
            )
        case 1:
            del data[chance.randrange(len(data)) :]
        case 2:
            data = chance.choice([one for one in others if one != file]).read_bytes()
        case 3:
            data = bytes(len(data))
        case 4:  # its writer was killed
            return file.rename(f"{file}.1234abcd").touch()
    return file.write_bytes(data)


def test_damaged_files_cost_only_time_and_are_written_again(tiny_model, tmp_path):
    def fresh():
        return make_engine(tiny_model, **SHORT, cache_dir=str(tmp_path))

    expected, chance = ask(fresh(), chat(1)), random.Random(0)
    for _ in range(12):
        whole = [one for one in files_in(tmp_path) if "." not in one.name]
        for file in chance.sample(whole, 2):
            damage(chance, file, [one for one in whole if one.exists()])
        assert (found := ask(fresh(), chat(1))) == expected
        assert found[0].cached_tokens < 144
    for _ in range(3):  # a file after a missing one is read only once that is back
        [found] = ask(fresh(), chat(1))
    assert found.cached_tokens == 144


def test_a_full_disk_or_a_stuck_one_fails_no_request(tiny_model, tmp_path, monkeypatch, caplog):
    def fresh():
        return make_engine(tiny_model, **SHORT, blocks=16, cache_dir=str(tmp_path))

    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", no_room)
        expected = ask(fresh(), chat(1), chat(2))
    assert not files_in(tmp_path) and caplog.text.count("No space left") == 1
    ask(fresh(), chat(1))
    monkeypatch.setattr(restorer, "_GRACE_SECONDS", 0.05)
    for method in ("has", "read"):
        back, real, engine = threading.Event(), getattr(DiskTier, method), fresh()
        ask(engine, chat(3, 20))  # from which it knows its own speed
        with monkeypatch.context() as patch:
            patch.setattr(DiskTier, method, lambda *given: back.wait() and real(*given))  # noqa: B023
            assert ask(engine, chat(1), chat(2)) == expected
            engine.add(chat(1))
            engine.step()
            back.set()  # what comes late must not be written over blocks that others now hold
            assert ask(engine, chat(1), chat(2)) == expected


def test_an_abort_gives_back_what_was_being_read(tiny_model, tmp_path):
    ask(make_engine(tiny_model, cache_dir=str(tmp_path)), chat(1))
    for steps in range(3):
        (engine := make_engine(tiny_model, cache_dir=str(tmp_path))).add(chat(1))
        for _ in range(steps):
            engine.step()
        engine.abort(1)
        engine.scheduler.audit()
        assert engine.is_idle() and not engine.stats().used_blocks


@pytest.mark.parametrize("count", [20, 600])
def test_writers_keep_to_one_size_and_drop_the_oldest(tmp_path, count):
    random.seed(0)
    data, folder = entry_buffer(4090), open_private_folder(str(tmp_path))
    tiers = [DiskTier(folder, count * 8192, bytes([n]) * 32) for n in range(2)]
    for number in range(3 * count):
        tiers[number % 2].write(b"%d" % number, data)
    assert 0.8 * count <= len(files_in(tmp_path)) <= count
    assert not tiers[0].has(b"0") and tiers[1].read(b"%d" % (3 * count - 1), data)


def test_the_folder_must_be_our_own(tmp_path):
    (tmp_path / f"kv-v1-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(PaddockError, match="cannot use"):
        open_private_folder(str(tmp_path))
