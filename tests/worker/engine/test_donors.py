"""A moved stream reads its blocks from the cache of the worker that it has left."""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from engines import make_engine, make_request, run
from tiny_families import save_family

from paddock.worker.cache.block_pool import BlockPool, Entry
from paddock.worker.cache.kv_store import byte_range, gather
from paddock.worker.cache.tiers import donors, relayed, restorer
from paddock.worker.cache.tiers.donors import Donor, offering_cache
from paddock.worker.cache.tiers.tier import entry_buffer

SHORT = {"max_model_len": 256}
REQUEST = make_request(1, random.Random(1).choices(range(3, 400), k=150), 60, 1.0, logprobs=2)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A busy machine may be slow."""
    monkeypatch.setattr(restorer, "_GRACE_SECONDS", 60)
    monkeypatch.setattr(donors, "_SECONDS", 60)


@pytest.fixture
def left_after():
    def moved(engine, tokens):
        """The request that goes on from there."""
        engine.add(REQUEST)
        output = [engine.step().outputs[0].tokens[0] for _ in range(tokens)]
        engine.abort(REQUEST.id)
        offer = offering_cache(engine.scheduler.cache, engine.backend.store)
        return replace(REQUEST, output=output, donor=offers.enter_context(offer))

    with contextlib.ExitStack() as offers:
        yield moved


def relay_to(engine):
    cache, store = engine.scheduler.cache, engine.backend.store
    return lambda queries: [relayed.answer(cache, store, one) for one in queries]


def rest_of(model, moved, teams=1, relay=None):
    """Its tokens and scores must be those of a stream that never moved."""
    whole = run(make_engine(model, **SHORT), [REQUEST])[0][1]
    engine = make_engine(model, teams, **SHORT)
    if relay:
        engine.relays[0], moved = relay, replace(moved, donor="", donor_ticket="a ticket")
    rest, had = run(engine, [moved])[0][1], len(moved.output)
    assert (rest.tokens, rest.scores) == (whole.tokens[had:], whole.scores[had:])
    return engine.stats().restored_tokens


@pytest.mark.parametrize(
    "family", ["llama3", "gemma4-moe", "qwen3.5", "deepseek-v3.2", "nemotron-3"]
)
def test_every_full_block_is_handed_on(tmp_path, left_after, family, monkeypatch):
    model = save_family(tmp_path, family)
    assert rest_of(model, left_after(make_engine(model, **SHORT), 30), [1, 1]) == 176
    monkeypatch.setattr(relayed, "RELAYED_BYTES", 1001)
    moved = left_after(first := make_engine(model, [1, 1], **SHORT), 30)
    assert rest_of(model, moved, relay=relay_to(first)) == 176


@pytest.mark.parametrize("fault", [lambda parts: parts[:-1], lambda parts: [*parts[:-1], b"x"]])
def test_what_has_come_before_a_relay_fails_is_kept(tiny_model, left_after, monkeypatch, fault):
    def relay(queries):
        parts = relay_to(first)(queries)
        return fault(parts) if next(calls) == 4 else parts

    monkeypatch.setattr(relayed, "RELAYED_BYTES", 1001)
    moved, calls = left_after(first := make_engine(tiny_model, **SHORT), 30), itertools.count()
    assert rest_of(tiny_model, moved, relay=relay) == 48
    assert next(calls) == 5
    assert rest_of(tiny_model, moved, relay=lambda _: []) == 0


def test_any_range_of_an_entry_is_that_of_the_whole():
    chance = np.random.default_rng(0)
    memory = chance.integers(0, 256, (3, 2, 5, 40), np.uint8)
    views = [memory[:, :, 1], memory[0, :, 2, 7:20], memory[1, :, 4, :0], memory[2, :1, 0]]
    gather(views, whole := np.empty(sum(one.size for one in views), np.uint8))
    for start, size in chance.integers(0, len(whole) + 9, (500, 2)).tolist():
        assert byte_range(views, start, size) == whole[start : start + size].tobytes()


def test_what_the_donor_has_lost_or_cannot_send_is_computed(tiny_model, left_after, monkeypatch):
    moved = left_after(first := make_engine(tiny_model, **SHORT, blocks=16), 30)
    run(first, [make_request(2, range(3, 153), 1)])
    assert rest_of(tiny_model, moved) == 96
    assert rest_of(tiny_model, replace(moved, donor="paddock-cache-gone")) == 0
    monkeypatch.setattr(donors, "_SECONDS", 0.05)
    with socket.socket(socket.AF_UNIX) as frozen:
        frozen.bind(f"\0{moved.donor}-frozen")
        frozen.listen()
        assert rest_of(tiny_model, replace(moved, donor=f"{moved.donor}-frozen")) == 0


@pytest.mark.parametrize("is_near", [True, False])
def test_a_block_that_is_written_over_is_not_taken(tiny_model, left_after, monkeypatch, is_near):
    moved = left_after(first := make_engine(tiny_model, **SHORT, blocks=16), 1)
    store, pool = first.backend.store, first.scheduler.cache.pool
    keys = [Entry(name).key for name in map(pool.name_of, range(16)) if name]
    donor = Donor(moved.donor) if is_near else relayed.RelayedDonor("", relay_to(first))
    donor.look_up(keys)
    assert donor.read(keys[0], buffer := entry_buffer(store.entry_bytes(False)))
    real = store.entry

    def overtaken(*which):
        for _ in range(16):
            pool.allocate()
        return real(*which)

    monkeypatch.setattr(store, "entry", overtaken)
    assert donor.has(keys[1]) and not donor.read(keys[1], buffer)


def test_a_block_is_not_offered_before_its_step_has_run():
    pool = BlockPool(1)
    for use, name in enumerate([b"a", b"b", b"a"], 1):
        pool.publish(block := pool.allocate(), name)
        assert pool.find_computed(name) is None
        pool.take_events()
        assert pool.find_computed(name) == (block, use)
        pool.release(block)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_neither_reads_blocks_nor_supplies_them(tiny_model, left_after):
    address = left_after(make_engine(tiny_model, **SHORT), 1).donor
    program = f"""
import contextlib, os, socket
for user in (0, 12345):
    os.setuid(user)
    (asking := socket.socket(socket.AF_UNIX)).connect("\\0{address}")
    reply = b""
    with contextlib.suppress(ConnectionError):
        asking.sendall(b"has 00\\n")
        reply = asking.recv(9)
    print(len(reply), flush=True)
(listener := socket.socket(socket.AF_UNIX)).bind("\\0{address}-taken")
listener.listen()
print("listening", flush=True)
with listener.accept()[0] as peer:
    if peer.recv(99):
        peer.sendall(b"\\1\\1")"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        assert [other.stdout.readline().strip() for _ in range(3)] == [b"2", b"0", b"listening"]
        (donor := Donor(f"{address}-taken")).look_up([b"key"])
    assert not donor.has(b"key")
