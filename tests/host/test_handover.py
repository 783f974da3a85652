"""A stream takes its KV blocks along to another host."""

import contextlib
import random

import pytest
from hosts import LONG_ANSWER, SECRET, Host, controller, free_port, serving_hosts, tokens_of
from servers import FAULTS, Server, wait_until

from paddock.affinity.notation import format_list

ENV = SECRET | FAULTS


@pytest.fixture
def cores(two_cores):
    return [("--cpuset", format_list(core)) for core in two_cores]


def move(server, source, how, seed):
    """Returns how many tokens the other worker has restored."""

    def workers():
        return sorted(server.workers, key=lambda one: one.host != source)

    prompt = random.Random(seed).choices(range(3, 400), k=100)
    asked = LONG_ANSWER | {"max_tokens": 400}
    leaving, heir = workers()
    server.client.drain(heir.id)
    expected = tokens_of(server.client.stream(prompt, **asked))
    first = next(stream := server.client.stream(prompt, **asked))
    server.client.drain(heir.id, resume=True)
    how(leaving)
    assert tokens_of([first, *stream]) == expected
    assert server.metric("paddock_failovers_total") == 0
    [after] = (one for one in server.workers if one.id == heir.id)
    return after.restored_tokens - heir.restored_tokens


def test_from_a_host_that_is_restarted_or_leaves(slow_model, cores):
    port = free_port()
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(Host(port, "ab"[n], *cores[n], env=ENV)) for n in range(2)]
        server = stack.enter_context(controller(slow_model, port))
        wait_until(lambda: serving_hosts(server) == ["a", "b"], 120)
        assert move(server, "a", lambda worker: server.client.restart(worker.id), 1) >= 96
        assert move(server, "b", lambda _: hosts[1].process.terminate(), 2) >= 96
        assert hosts[1].process.wait(60) == 0


def test_between_the_controllers_own_worker_and_a_joined_one(slow_model, cores):
    port = free_port()
    with (
        Host(port, "a", *cores[0], env=ENV),
        Server(slow_model, "--join-port", port, *cores[1], env=ENV) as server,
    ):
        wait_until(lambda: serving_hosts(server) == ["", "a"], 120)
        for seed, source in enumerate(["", "a"]):
            assert move(server, source, lambda worker: server.client.drain(worker.id), seed) >= 96
            for worker in server.workers:
                server.client.drain(worker.id, resume=True)
