"""Real hosts that join a real controller, on loopback."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys

import grpc
import pytest
from hosts import (
    LONG_ANSWER,
    SECRET,
    Host,
    controller,
    free_port,
    serving_hosts,
    tokens_of,
    try_to_join,
)
from safetensors.torch import load_file, save_file
from servers import ANY_PORTS, Server, assert_one_line_error, is_gone, run_paddock, wait_until
from tiny_models import copy_model, save_tiny_model

import paddock
from paddock.affinity.notation import format_list
from paddock.contract.wire import VERSION
from paddock.host.joining.authority import Authority
from paddock.host.joining.dialer import Dialer
from paddock.host.joining.identity import identify
from paddock.host.joining.trust import Invitation, read_secret
from paddock.host.ray.node import cores_for
from paddock.host.settings import JoinSettings
from paddock.models.checkpoint import Checkpoint
from paddock.proto import join_pb2 as join
from paddock.proto import join_pb2_grpc

ONE_GPU = """
from types import SimpleNamespace
NVMLError = LookupError
ANSWERS = {"Count": 1, "UUID": "GPU-0", "Name": "A GPU", "PciInfo": SimpleNamespace(busId="0")}
ANSWERS["MemoryInfo"] = SimpleNamespace(free=8 << 30)
def __getattr__(name):
    return lambda *_: ANSWERS.get(name.removeprefix("nvmlDeviceGet"))
"""


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def lonely(tiny_model, port):
    """A controller that no host has managed to join."""
    with controller(tiny_model, port) as running:
        yield running


def start_streams(server, count=4):
    streams = [server.client.stream(f"stream {n}", **LONG_ANSWER) for n in range(count)]
    return [(next(stream), stream) for stream in streams]


def finish(streams):
    return [tokens_of([head, *rest]) for head, rest in streams]


def test_hosts_die_freeze_and_leave_without_changing_an_answer(slow_model, two_cores):
    port = free_port()
    one, other = (["--cpuset", format_list(core)] for core in two_cores)
    with contextlib.ExitStack() as stack:
        hosts = {"a": stack.enter_context(Host(port, "a", *one))}  # before there is a controller
        main = stack.enter_context(controller(slow_model, port, "--routing", "round-robin"))
        hosts["a"].wait_until(lambda: serving_hosts(main))
        expected = finish(start_streams(main))
        for name, fault in [("b", signal.SIGKILL), ("c", signal.SIGSTOP), ("d", signal.SIGTERM)]:
            host = hosts[name] = stack.enter_context(Host(port, name, *other))
            host.wait_until(lambda: serving_hosts(main) == ["a", name])  # noqa: B023
            workers = {worker.host: worker for worker in main.workers}
            assert workers[name].cpus == workers[name].actual_cpus == list(two_cores[1])
            assert workers[name].resident_memory

            replayed, streams = main.metric("paddock_failovers_total"), start_streams(main)
            if fault == signal.SIGSTOP:  # as a host that loses its power, it closes nothing
                os.kill(workers[name].pid, fault)
            host.process.send_signal(fault)
            assert finish(streams) == expected
            wait_until(lambda: [worker.host for worker in main.workers] == ["a"])
            if fault == signal.SIGTERM:
                assert host.process.wait(30) == 0
                assert main.metric("paddock_failovers_total") == replayed
            else:
                assert main.metric("paddock_failovers_total") > replayed
                host.process.kill()
            wait_until(lambda: is_gone(workers[name].pid))  # noqa: B023
        metrics = main.request("/metrics")[1]
        assert 'paddock_worker_info{host="a"' in metrics
        assert f'worker="{workers["d"].id}"' not in metrics

        # With nowhere to move them to, the last host finishes its streams before it goes.
        streams = start_streams(main)
        hosts["a"].process.terminate()
        assert finish(streams) == expected
        assert hosts["a"].process.wait(30) == 0
        assert main.request("/health")[0] == 503


def test_workers_outlive_their_controllers_with_warm_caches(slow_model, tmp_path):
    port, prompt = free_port(), [3 + n % 400 for n in range(330)]
    with Host(port, "a", "--workers", 1) as host:
        with controller(slow_model, port) as first:
            host.wait_until(lambda: serving_hosts(first))
            [worker], cold = first.workers, first.client.generate(prompt, seed=1, max_tokens=9)
            streams = start_streams(first, 1)
            first.process.kill()
            with pytest.raises(paddock.RequestError):
                finish(streams)

        for _ in ("after a crash", "after an orderly stop"):
            with controller(slow_model, port) as later:
                host.wait_until(lambda: serving_hosts(later))
                [same] = later.workers
                assert (same.pid, same.running, same.kv_cache.used_blocks) == (worker.pid, 0, 0)
                warm = later.client.generate(prompt, seed=1, max_tokens=9)
                assert (warm.choices, warm.usage.cached_tokens) == (cold.choices, 320)

        other = save_tiny_model(tmp_path, num_hidden_layers=1)
        with controller(other, port) as last:
            host.wait_until(lambda: serving_hosts(last))
            assert is_gone(worker.pid)
            assert last.client.generate(prompt, seed=1, max_tokens=9).choices != cold.choices

            [before] = last.workers
            last.client.restart()
            os.kill(last.workers[0].pid, signal.SIGKILL)
            wait_until(lambda: last.workers[0].restarts == 2 and serving_hosts(last))
            assert is_gone(before.pid)
            assert "was ended by signal 9" in last.log


def test_a_host_joins_beside_the_controllers_own_worker(tiny_model, tmp_path):
    port, own_copy = free_port(), copy_model(tiny_model, tmp_path / "copy")
    flags = ["--workers", 1, "--join-port", port]
    flags += ["--draft-model", tiny_model]  # which the host must load too
    with (
        Server(tiny_model, *flags, env=SECRET) as main,
        Host(port, "a", own_copy, address="localhost") as host,
    ):
        host.wait_until(lambda: serving_hosts(main) == ["", "a"])
        expected = main.client.generate("a", seed=1, max_tokens=20).choices
        main.client.drain(0)
        assert main.client.generate("a", seed=1, max_tokens=20).choices == expected
        assert main.workers[1].generated_tokens

        # The host holds on to its files, whatever becomes of their names.
        before = main.workers[1].pid
        shutil.rmtree(own_copy)
        main.client.restart(1)
        assert main.workers[1].pid != before
        assert main.client.generate("a", seed=1, max_tokens=20).choices == expected


def test_without_a_host_it_is_alive_but_not_ready(lonely):
    assert [lonely.request(path)[0] for path in ("/health", "/health/live")] == [503, 200]
    with pytest.raises(paddock.RequestError, match="no worker has joined yet"):
        lonely.client.generate("a")


def test_a_host_is_refused_by_name(lonely, port, tiny_model, tmp_path):
    tuned = copy_model(tiny_model, tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] *= 1.01
    save_file(tensors, tuned / "model.safetensors")
    for flags, env, phrases in [
        ([tuned], SECRET, [f"the host has {tuned} (", f"the controller serves {tiny_model} ("]),
        (["--kv-cache-size", "1MiB"], SECRET, ["8192 tokens need 4 MiB", "on the host"]),
        (["--instruction-set", "mmx"], SECRET, ["mmx"]),
    ]:
        line = try_to_join(port, *flags, env=env)
        assert all(phrase in line and phrase in lonely.log for phrase in phrases), line
    assert not lonely.workers
    assert "the join secrets differ" in try_to_join(port, env={"PADDOCK_JOIN_SECRET": "x" * 16})
    for other in (lonely.grpc_port, lonely.url.rpartition(":")[2]):
        assert try_to_join(other).endswith("is not a controller's --join-port")
    assert "the connection is refused" in try_to_join(free_port(), "--join-timeout", "1ms")


def test_a_controller_for_gpus_takes_only_a_host_with_one(tiny_model, tmp_path):
    """The driver is a stand-in, with a GPU that no PyTorch can find."""
    (tmp_path / "pynvml.py").write_text(ONE_GPU)
    env = SECRET | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    with controller(tiny_model, port := free_port(), "--device", "cuda"):
        assert "the controller has --device cuda" in try_to_join(port)
        assert "cannot use this GPU" in try_to_join(port, "--device", "cuda", env=env)


def test_another_protocol_version_is_refused(lonely, port):
    greeting = join.JoinRequest(greeting=join.Greeting(version=VERSION - 1))
    keys = Authority(*SECRET.values()).issue_to_host()

    async def greet():
        dialer = Dialer(JoinSettings(), Invitation(f"127.0.0.1:{port}", keys))
        async with dialer.open_channel() as channel:
            await join_pb2_grpc.HostServiceStub(channel).Join(iter([greeting])).read()

    with pytest.raises(grpc.RpcError, match=f"version {VERSION - 1}, and the controller"):
        asyncio.run(greet())


@pytest.mark.parametrize(
    ("arguments", "env", "phrase"),
    [
        (["worker"], SECRET, "--join"),
        (["worker", "--join", "head"], SECRET, "not a host and a port"),
        (["worker", "--join", "127.0.0.1:1"], {}, "PADDOCK_JOIN_SECRET"),
        (["serve", "m", "--join-port", 0], {"PADDOCK_JOIN_SECRET": "short"}, "16 characters"),
        (["serve", "m", "--workers", 0], {}, "needs --join-port"),
        (["serve", "m", "--ray-cpus", 2], {}, "need --ray"),
        (["serve", "m", "--ray", "ray://head:10001"], {}, "on a node of the cluster"),
    ],
)
def test_a_mistake_gets_one_line(arguments, env, phrase):
    ports = ANY_PORTS if arguments[0] == "serve" else []
    assert_one_line_error(run_paddock(*arguments, *ports, env=env), phrase)


def test_without_ray_it_says_what_to_install():
    script = "import sys, paddock.cli; sys.modules['ray'] = None; paddock.cli.main()"
    command = [sys.executable, "-c", script, "serve", "m", "--ray", "auto", *ANY_PORTS]
    assert_one_line_error(subprocess.run(command, capture_output=True, text=True), "`ray` extra")


@pytest.mark.parametrize(
    ("cpus", "all_cpus", "cores", "expected"),
    [
        (96, 96, 48, 48),
        (48, 96, 48, 24),
        (24, 48, 48, 24),
        (96, 96, 4, 4),
        (8, 8, 64, 8),
        (1, 96, 48, 1),
    ],
)
def test_rays_cpus_become_a_share_of_the_cores(cpus, all_cpus, cores, expected):
    assert cores_for(cpus, all_cpus, cores) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_file_may_be_saved_in_any_way(tmp_path, encoding):
    (file := tmp_path / "secret").write_text("# ours\r\n 0123456789abcdef \r\n\r\n", encoding)
    assert read_secret(JoinSettings(join_secret_file=file)) == "0123456789abcdef"


def test_a_model_is_known_by_its_contents_and_on_the_hub_by_its_commit(
    tiny_model, real_model, tmp_path
):
    def fingerprint(folder):
        return identify(str(folder), None, Checkpoint.open(folder)).digest

    sharded = save_tiny_model(tmp_path / "sharded", shard_size="100KB")
    assert fingerprint(sharded) == fingerprint(tiny_model)
    changed = copy_model(tiny_model, tmp_path / "changed", rms_norm_eps=1e-3)
    assert fingerprint(changed) != fingerprint(tiny_model)
    assert identify("owner/name", None, Checkpoint.open(real_model)).revision == real_model.name
