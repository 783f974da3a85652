"""Real workers: where they run, and what happens when they or the controller die."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from servers import Server, is_gone, kill_with_weights, thread_masks, wait_until
from tiny_models import REAL_MODEL, copy_model

import paddock
from paddock.affinity.notation import format_list


def taskset(*cores):
    return ["taskset", "-c", format_list(cpu for core in cores for cpu in core)]


def digest(responses):
    choices = [response.choices[0] for response in responses]
    return [(c.text, list(c.token_ids), list(c.logprobs), list(c.prompt_logprobs)) for c in choices]


@pytest.mark.parametrize("way", ["taskset", "--cpuset", "torch"])
def test_every_thread_stays_inside_the_mask(tiny_model, two_cores, way):
    core = two_cores[1]
    flags = {"--cpuset": ["--cpuset", format_list(core)], "torch": ["--backend", "torch"]}
    prefix = [] if way == "--cpuset" else taskset(core)
    meddling = {"OMP_PROC_BIND": "true", "GOMP_CPU_AFFINITY": str(two_cores[0][0])}
    with Server(tiny_model, *flags.get(way, []), prefix=prefix, env=meddling) as server:
        server.client.generate("word " * 500, max_tokens=5)
        controller = psutil.Process(server.process.pid)
        for process in (controller, *controller.children(recursive=True)):
            assert all(mask == set(core) for mask in thread_masks(process.pid))


def test_two_workers_share_no_core_and_both_get_work(tiny_model, two_cores):
    with Server(tiny_model, "--workers", 2, prefix=taskset(*two_cores)) as server:
        server.client.generate("word " * 20, n=8, max_tokens=20)
        for worker, core in zip(server.workers, two_cores, strict=True):
            assert all(mask == set(core) for mask in thread_masks(worker.pid))
            assert worker.kv_cache.cached_blocks > 0


def test_each_compute_thread_has_its_own_core(tiny_model, two_cores):
    with Server(tiny_model, "--workers", 1, prefix=taskset(*two_cores)) as server:
        [worker] = server.workers
        masks = thread_masks(worker.pid)
        assert [masks.count(set(core)) for core in two_cores] == [1, 1]


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="this kernel has no NUMA")
def test_a_worker_prefers_its_nodes_memory(tiny_model, two_cores):
    with Server(tiny_model, prefix=taskset(two_cores[0])) as server:
        [worker] = server.workers
        policy = Path(f"/proc/{worker.pid}/numa_maps").read_text().split()[1]
        # Where a sandbox denies the call, the operator must have been told.
        is_denied = "CAP_SYS_NICE" in server.log
        assert policy == ("default" if is_denied else f"prefer:{worker.memory_nodes[0]}")


@pytest.mark.parametrize(("workers", "fault"), [(1, "KILL"), (2, "KILL"), (2, "STOP")])
def test_a_worker_lost_in_mid_stream_changes_no_answer(real_model, two_cores, workers, fault):
    flags = ["--workers", workers, "--kv-cache-size", "64MiB"]
    with Server(REAL_MODEL, *flags, prefix=taskset(*two_cores)) as server:
        options = {"max_tokens": 60, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 1}

        def start():
            streams = [server.client.stream("Once upon a", seed=s, **options) for s in range(4)]
            return streams, [[next(stream)] for stream in streams]

        def finish(streams, heads):
            return [digest([*head, *rest]) for head, rest in zip(heads, streams, strict=True)]

        expected = finish(*start())
        begun, victim = start(), server.workers[0]
        os.kill(victim.pid, signal.Signals[f"SIG{fault}"])
        assert finish(*begun) == expected
        assert server.metric("paddock_failovers_total") > 0

        wait_until(lambda: server.workers[0].state == "ready")
        replacement = server.workers[0]
        assert (replacement.restarts, replacement.cpus) == (1, victim.cpus)
        assert is_gone(victim.pid)
        server.wait_until_idle()


def test_health_follows_the_workers_and_a_hopeless_wait_ends(tiny_model, tmp_path):
    weights = copy_model(tiny_model, tmp_path) / "model.safetensors"
    with Server(tmp_path, "--workers", 1) as server:
        whole = weights.read_bytes()
        weights.write_bytes(whole[:-2] + b"??")
        kill_with_weights(server.workers[0].pid)
        wait_until(lambda: server.request("/health")[0] == 503)
        with pytest.raises(paddock.RequestError, match=r"model\.safetensors has been overwritten"):
            server.client.generate("a")
        weights.write_bytes(whole)
        wait_until(lambda: server.request("/health")[0] == 200)
        assert server.client.generate("a", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_worker_outlives_the_controller(tiny_model, number):
    with Server(tiny_model, "--shutdown-timeout", "0.2") as server, ThreadPoolExecutor() as pool:
        pids = [worker.pid for worker in server.workers]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)  # so that it cannot leave of its own accord
        open_request = pool.submit(server.client.generate, "a")
        wait_until(lambda: open_request.running())
        server.process.send_signal(number)
        assert server.process.wait(30) == (-number if number == signal.SIGKILL else 0)
        wait_until(lambda: all(map(is_gone, pids)))
        assert isinstance(open_request.exception(30), paddock.RequestError)


def test_compute_threads_sleep_when_idle(server):
    server.client.generate("word " * 100, max_tokens=5)
    threads = [psutil.Process(t.id) for t in psutil.Process(server.workers[0].pid).threads()]
    assert wait_until(lambda: all(t.status() == psutil.STATUS_SLEEPING for t in threads))
