"""Two controllers over the same workers."""

import asyncio
import contextlib
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from changing import ASKED, room_for_one, states, streamed, under_load
from hosts import SECRET, Host, controller, free_port, serving_hosts
from servers import FAULTS, is_gone, wait_until

import paddock
from paddock.controller.deploying.changes import Changes

FLAGS = "--served-model-name", "m", "--max-model-len", 512


@contextlib.contextmanager
def replicas(model, names, *host_flags, workers_each=1, env=FAULTS):
    ports = free_port(), free_port()
    with contextlib.ExitStack() as stack:
        flags, env = ("--join", f"127.0.0.1:{ports[1]}", *host_flags), SECRET | env
        hosts = [stack.enter_context(Host(ports[0], name, *flags, env=env)) for name in names]
        pair = [stack.enter_context(controller(model, port, *FLAGS)) for port in ports]
        expected = sorted(names * workers_each)
        hosts[0].wait_until(lambda: all(serving_hosts(one) == expected for one in pair))
        yield *pair, ports


def pids(server):
    return sorted(one.pid for one in server.workers)


@pytest.mark.usefixtures("free_cores")
def test_admin_changes_reach_both_and_one_that_starts_later(versions, answers):
    with replicas(versions[0], "xy", "--cores", 1) as (first, second, ports):
        assert pids(first) == pids(second)
        first.client.generate(prompt := list(range(5, 105)), max_tokens=1)
        for _ in range(3):  # it has learnt from the workers which of them has that
            assert second.client.generate(prompt, max_tokens=1).usage.cached_tokens == 96

        first.client.drain((drained := first.workers[0]).id)
        wait_until(lambda: [w.pid for w in second.workers if w.state == "drained"] == [drained.pid])
        first.client.drain(drained.id, resume=True)
        wait_until(lambda: serving_hosts(second) == ["x", "y"])

        with under_load(second.client, "m") as seen:
            first.client.load(str(versions[1]), name="m")
            wait_until(lambda: streamed(second.client, "m") == answers[1])
        assert all(one in answers for one in seen)
        wait_until(lambda: len(pids(first)) == 2 and pids(first) == pids(second))

        first.process.kill()
        first.process.wait()
        with controller(versions[0], ports[0], *FLAGS) as later:
            wait_until(lambda: pids(later) == pids(second) and serving_hosts(later) == ["x", "y"])
            assert streamed(later.client, "m") == answers[1]
            later.client.unload("m")
            wait_until(lambda: not states(second) and not second.workers)


def test_the_controller_that_a_new_worker_reaches_last_fails_no_request(versions, answers):
    with replicas(versions[0], "x", env=FAULTS | {"TEST_LATE_CALLS": "1"}) as (first, second, _):
        with under_load(first.client, "m") as one, under_load(second.client, "m") as other:
            first.client.load(str(versions[1]), name="m")
            wait_until(lambda: streamed(second.client, "m") == answers[1])
        assert all(answer in answers for answer in one + other)

        first.client.load(str(versions[0]), name="late", settings={"load-on-demand": True})
        wait_until(lambda: "late" in dict(states(second)))
        assert [streamed(each.client, "late") for each in (first, second)] == [answers[0]] * 2


@pytest.mark.usefixtures("free_cores")
def test_both_let_the_same_host_go_first_whichever_asks_first(versions, answers):
    """Or each host would wait for the controller that has chosen the other."""
    tight = room_for_one(versions[0], *FLAGS)
    with replicas(versions[0], "xy", "--cores", 1, *tight) as (first, second, _):
        old = {one.host: psutil.Process(one.pid) for one in first.workers}
        (late := old["x"].parents()[1]).suspend()
        with ThreadPoolExecutor(1) as thread:
            loading = thread.submit(first.client.load, str(versions[1]), name="m", timeout=120)
            time.sleep(1.5)
            late.resume()
            wait_until(lambda: is_gone(old["y"].pid))
            assert is_gone(old["x"].pid)
            loading.result()
        wait_until(lambda: streamed(second.client, "m") == answers[1])


def test_a_rollout_without_room_and_then_a_controller_dies_in_mid_stream(versions, answers):
    with replicas(versions[0], "x", *room_for_one(versions[0], *FLAGS)) as (first, second, _):
        addresses = [first.address, second.address]
        with paddock.Client(addresses) as client, under_load(client, "m") as seen:
            second.client.load(str(versions[1]), name="m")
            wait_until(lambda: streamed(first.client, "m") == answers[1])
        assert all(one in answers for one in seen)
        pid = wait_until(lambda: pids(first) == pids(second) and pids(first))[0]

        async def read(client, begun):
            tokens = []
            async for piece in client.stream([5, 6, 7], **ASKED):
                tokens += piece.choices[0].token_ids if piece.choices else ()
                if tokens and not begun.done():
                    begun.set_result(None)
            return tokens

        async def cut():
            async with paddock.AsyncClient(addresses) as client:
                begun = [asyncio.Future() for _ in range(8)]
                reading = asyncio.gather(*(read(client, one) for one in begun))
                await asyncio.gather(*begun)
                os.kill(pid, signal.SIGSTOP)
                before = second.metric('paddock_requests_total{outcome="completed"}')
                first.process.kill()
                os.kill(pid, signal.SIGCONT)
                assert await reading == [answers[1]] * 8
                return second.metric('paddock_requests_total{outcome="completed"}') - before

        assert asyncio.run(cut()) > 4
        second.wait_until_idle()
        assert pids(second) == [pid]


@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize("order", ["drain", "restart"])
def test_each_controllers_streams_take_their_blocks_along(slow_model, order):
    def stream(server, seed):
        prompt = random.Random(seed).choices(range(3, 400), k=100)
        pieces = server.client.stream(prompt, **ASKED | {"max_tokens": 400})
        return (token for piece in pieces for one in piece.choices for token in one.token_ids)

    with replicas(slow_model, "x", "--workers", 2, workers_each=2) as (*pair, _):
        leaving, heir = pair[0].workers
        pair[0].client.drain(heir.id)
        wait_until(lambda: "drained" in [one.state for one in pair[1].workers])
        expected = list(map(list, map(stream, pair, range(2))))
        begun = [(next(one), one) for one in map(stream, pair, range(2))]
        pair[0].client.drain(heir.id, resume=True)
        wait_until(lambda: "drained" not in [one.state for one in pair[1].workers])
        getattr(pair[0].client, order)(leaving.id)
        assert [[first, *rest] for first, rest in begun] == expected
        assert wait_until(lambda: pair[0].workers[1].restored_tokens >= 2 * 96)
        assert [one.metric("paddock_failovers_total") for one in pair] == [0, 0]
        assert (pair[0].workers[0].pid != leaving.pid) == (order == "restart")


@pytest.mark.parametrize(("keys", "is_taken"), [(["old", "new"], True), (["other"], False)])
def test_a_change_counts_once_and_only_with_a_known_signature(keys, is_taken):
    change, ours = Changes(["new"]).record("load", "m", {"model": "a"}), Changes(keys)
    forged = type(change).FromString(change.SerializeToString())
    forged.settings["model"] = "b"
    assert ours.take_new([forged]) == []
    assert ours.take_new([change, change]) == [change] * is_taken
    assert ours.take_new([change]) == []
