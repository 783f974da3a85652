"""Workers are killed, frozen, cut off, drained and restarted under load. No answer changes."""

import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from mixed_requests import answer, mixed_requests
from servers import FAULTS, Server, assert_one_line_error, run_paddock, wait_until

import paddock

ROUNDS = int(os.environ.get("PADDOCK_TEST_FAULTS", "6"))


@pytest.fixture
def pair(tiny_model, two_cores):
    with Server(tiny_model, "--workers", 2, "--kv-cache-size", "2MiB", env=FAULTS) as server:
        yield server


class Crowd:
    """Repeats its requests for as long as the block runs, and checks every answer."""

    def __init__(self, server):
        requests = mixed_requests(random.Random(1), 16, longest=300)
        self._cases = itertools.cycle([(one, answer(server.client, one)) for one in requests])
        self._server, self._stop, self._pool = server, threading.Event(), ThreadPoolExecutor(8)

    def __enter__(self):
        self._users = [self._pool.submit(self._use) for _ in range(8)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self.answers = sum(user.result() for user in self._users)
        self._server.wait_until_idle()

    def _use(self):
        for count in itertools.count(1):
            request, expected = next(self._cases)
            assert answer(self._server.client, request) == expected
            if self._stop.is_set():
                return count
        raise AssertionError


def all_ready(server):
    return all(worker.state == "ready" for worker in server.workers)


@pytest.mark.timeout(60 + 20 * ROUNDS)
def test_random_faults_cost_no_request_token_block_or_process(pair):
    chance, struck = random.Random(0), set()
    faults = list(
        itertools.islice(itertools.cycle(["KILL", "USR1", "STOP", "USR1", "KILL", "TERM"]), ROUNDS)
    )
    chance.shuffle(faults)

    def standing():
        return [one for one in pair.workers if one.state == "ready" and one.pid not in struck]

    def generated():
        return sum(worker.generated_tokens for worker in pair.workers)

    with Crowd(pair) as crowd:
        for fault in faults:
            # Some faults come in a storm, and the others let answers move on first.
            due = generated() + chance.choice([0, 500])
            wait_until(lambda due=due: generated() >= due)
            time.sleep(chance.random())
            victim = chance.choice(wait_until(standing))
            struck.add(victim.pid)
            os.kill(victim.pid, signal.Signals[f"SIG{fault}"])
        wait_until(lambda: len(standing()) == 2)
    assert pair.metric('paddock_requests_total{outcome="failed"}') == 0
    assert sum(worker.restarts for worker in pair.workers) == ROUNDS
    assert (replays := pair.metric("paddock_failovers_total")) > 0
    children = psutil.Process(pair.process.pid).children(recursive=True)
    children = {child.pid for child in children if "paddock.worker" in child.cmdline()}
    serving = {worker.pid for worker in pair.workers}
    assert children == serving | {psutil.Process(pid).ppid() for pid in serving}
    print(f"{ROUNDS} faults, {crowd.answers} answers, {replays:.0f} replays")


def test_only_the_request_that_kills_workers_fails(pair):
    with Crowd(pair):
        with pytest.raises(paddock.RequestError, match="kills the worker") as raised:
            pair.client.generate("a", cache_salt="poison")
        wait_until(lambda: all_ready(pair))
    assert raised.value.code == "INTERNAL"


def test_draining_and_a_rolling_restart_move_streams(pair):
    def command(*words):
        return run_paddock(*words, "--grpc-port", pair.grpc_port)

    with Crowd(pair):
        assert command("drain", 0).stdout == "Worker 0 is drained.\n"
        wait_until(lambda: not pair.workers[0].running)
        drained, other = pair.workers
        assert_one_line_error(command("drain", 1), "no other is serving")
        assert_one_line_error(command("drain", 7), "there is no worker 7")
        assert pair.workers[1].generated_tokens > other.generated_tokens
        assert (drained.state, pair.workers[0].generated_tokens) == (
            "drained",
            drained.generated_tokens,
        )
        assert command("drain", 0, "--resume").returncode == command("restart").returncode == 0
        assert [(worker.state, worker.restarts) for worker in pair.workers] == [("ready", 1)] * 2
    assert "WARNING" not in pair.log


def test_sigterm_finishes_what_runs_and_refuses_the_rest(tiny_model):
    with Server(tiny_model) as server, ThreadPoolExecutor() as pool:
        with server.frozen():
            running = pool.submit(server.client.generate, "a", max_tokens=500, ignore_eos=True)
            wait_until(lambda: server.metric("vllm:num_requests_waiting"))
            server.process.terminate()
            wait_until(lambda: server.request("/health")[0] == 503)
            assert (server.request("/health/live")[0], server.client.status().draining) == (
                200,
                True,
            )
            assert server.request("/v1/completions", {"prompt": "a"})[0] == 503
        assert running.result().usage.completion_tokens == 500
        assert server.process.wait(30) == 0


def test_a_worker_whose_stream_is_cut_calls_again_with_its_cache(pair):
    prompt = list(range(3, 103))
    pair.client.generate(prompt, max_tokens=1)
    before = [(worker.pid, worker.restarts) for worker in pair.workers]
    calls = pair.log.count("is back")
    for pid, _ in before:
        os.kill(pid, signal.SIGUSR2)
    wait_until(lambda: pair.log.count("is back") == calls + 2)
    assert pair.client.generate(prompt, max_tokens=1).usage.cached_tokens == 96
    assert [(worker.pid, worker.restarts) for worker in pair.workers] == before
