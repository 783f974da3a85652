"""What outlasts a worker's process, and the server."""

import json
import os
import shutil
import signal
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle

import psutil
import pytest
from changing import SMALL, streamed
from servers import Server, is_gone, wait_until

from paddock.affinity import Wishes, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.contract.engine_config import EngineConfig
from paddock.contract.supervision import ModelAddress
from paddock.host.fitting import Reserve
from paddock.host.planning import Machine, plan_host
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.handover import Handover


def replaced(server, victim):
    old = server.workers[0].pid
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: server.workers[0].pid != old and server.workers[0].state == "ready")
    return psutil.Process(server.workers[0].pid)


def test_a_new_process_takes_over_the_weights_and_reads_no_file(versions, answers, tmp_path):
    weights = shutil.copytree(versions[0], tmp_path / "model") / "model.safetensors"
    with Server(weights.parent, *SMALL, "--workers", 1) as server:
        keeper, saved = psutil.Process(server.workers[0].pid).parent(), weights.read_bytes()
        os.truncate(weights, 0)
        for _ in range(2):
            assert replaced(server, server.workers[0].pid).parent() == keeper
            assert streamed(server.client, None) == answers[0]
        weights.write_bytes(saved)
        assert replaced(server, keeper.pid).parent() != keeper
        assert streamed(server.client, None) == answers[0]
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        wait_until(lambda: all(is_gone(one.pid) for one in family))


@pytest.mark.parametrize("when", ["at once", "while it loads", "between two processes"])
def test_a_keeper_ends_quietly_with_its_agent(tiny_model, when):
    """A dying agent's sockets close a moment before the kernel kills its children."""
    (control, stdin), (line, theirs) = Pipe(), Pipe()
    machine = Machine(read_topology(), read_limits(), Wishes(workers=1), Claims(create=False))
    plan = plan_host([Checkpoint.open(tiny_model)], EngineConfig(), machine, Reserve(0))
    [placement], model = plan.plan.workers, Handover(plan.models[0])
    command = sys.executable, "-P", "-m", "paddock.worker"
    options = {"stdin": stdin.fileno(), "stderr": subprocess.PIPE, "pass_fds": model.descriptors}
    with subprocess.Popen(command, **options) as keeper:
        if when != "at once":
            control.send((os.getpid(), placement))
            send_handle(control, theirs.fileno(), keeper.pid)
            control.send((plan.config_for(placement), [ModelAddress(model.address, model.digest)]))
        theirs.close()
        if when == "between two processes":
            os.kill(next(one.pid for one in iter(line.recv, None) if one.pid), signal.SIGKILL)
            assert control.poll(60)
        line.close()
        control.close()
        assert keeper.stderr.read() == b""


def test_the_disk_outlasts_the_server_and_keeps_keys_apart(versions, tmp_path):
    def ask(server, key):
        body = {"prompt": list(range(5, 405)), "seed": 1, "logprobs": 1, "max_tokens": 9}
        headers = {"authorization": f"Bearer {key}"}
        reply = json.loads(server.request("/v1/completions", body, headers=headers)[1])
        return reply["choices"], reply["timings"]["cached_tokens"]

    flags = *SMALL, "--cache-dir", tmp_path, "--api-key", "first,second"
    with Server(versions[0], *flags) as server:
        expected, cached = ask(server, "first")
        assert cached == 0
        wait_until(lambda: sum(one.is_file() for one in tmp_path.rglob("*")) >= 25)
    with Server(versions[0], *flags, "--workers", 1) as server:
        assert ask(server, "first") == (expected, 384)
        assert ask(server, "second") == (expected, 0)
        assert server.metric("paddock_restored_tokens_total") == 384


def test_a_disk_that_fails_is_a_line_in_the_servers_own_log(versions, tmp_path):
    flags = "--workers", 1, "--cache-dir", tmp_path, "--log-format", "json"
    with Server(versions[0], *flags) as server:
        shutil.rmtree(*tmp_path.glob("kv-v1-*"))
        assert server.client.generate(list(range(5, 105)), max_tokens=1).choices[0].token_ids
        wait_until(lambda: "--cache-dir cannot be written to" in server.log)
        [line] = (one for one in server.log.splitlines() if "cannot be written to" in one)
        assert json.loads(line)["level"].lower() == "warning"
