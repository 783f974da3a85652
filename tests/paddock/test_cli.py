import http.server
import json
import re
import shlex
import socket
import subprocess
import threading

import pytest
from servers import ANY_PORTS, PADDOCK, Server, assert_one_line_error, run_paddock
from tiny_models import REAL_MODEL, copy_model


@pytest.fixture
def empty_hub():
    """A hub on loopback that has no models, and remembers what it was asked."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.server.asked.append(self.path)
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.asked = []
        hub.env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def test_a_wrong_model_name(empty_hub):
    result = run_paddock("serve", "nobody/no-model", *ANY_PORTS, env=empty_hub.env)
    assert_one_line_error(result, "'nobody/no-model' was not found")
    result = run_paddock("serve", "nobody/no-model", *ANY_PORTS, env={"HF_HUB_OFFLINE": "1"})
    assert_one_line_error(result, "not found on disk")
    result = run_paddock("serve", "not a name", *ANY_PORTS, env=empty_hub.env)
    assert_one_line_error(result, "neither a folder nor a hub name")


def test_a_model_on_disk_needs_no_hub(real_model, empty_hub):
    with Server(REAL_MODEL, "--workers", "1", env=empty_hub.env) as server:
        assert server.client.status().ready
    assert empty_hub.asked == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["BloomForCausalLM"]}, "'BloomForCausalLM' is not supported"),
        ({"intermediate_size": 64}, "config.json calls for [64, 72]"),
    ],
)
def test_a_model_that_cannot_run(tiny_model, tmp_path, changes, cause):
    folder = copy_model(tiny_model, tmp_path, **changes)
    assert_one_line_error(run_paddock("serve", folder, *ANY_PORTS), cause)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.safetensors", "model.safetensors is truncated"),
        ("config.json", "config.json is not valid JSON"),
        ("tokenizer.json", "tokenizer.json is broken"),
    ],
)
def test_a_truncated_checkpoint(tiny_model, tmp_path, name, cause):
    file = copy_model(tiny_model, tmp_path) / name
    file.write_bytes(file.read_bytes()[:-50])
    assert_one_line_error(run_paddock("serve", tmp_path, *ANY_PORTS), cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--workers 9999", "cannot start 9999 workers"),
        ("--workers 0", "--workers"),
        ("--cpuset 9999", "not allowed (9999)"),
        ("--cpuset 1-x", "cannot read '1-x'"),
        ("--kv-cache-size 900TiB", "not enough memory"),
        ("--kv-cache-size 1KiB", "raise --kv-cache-size"),
        ("--kv-cache-size 64KiB --max-model-len 4096", "4096 tokens need 2 MiB"),
        ("--kv-cache-size lots", "not a size"),
        ("--max-model-len 9000", "more than the model's context of 8192"),
        ("--block-size 24", "multiple of 16"),
        ("--weights int3", "--weights"),
        ("--instruction-set z80", "cannot run the instruction set 'z80'"),
        ("--revision main", "is a folder"),
        ("--grpc-port 4000 --http-port 4000", "both 4000"),
    ],
)
def test_a_wish_that_cannot_be_met(tiny_model, flags, cause):
    assert_one_line_error(run_paddock("serve", tiny_model, *ANY_PORTS, *flags.split()), cause)


def test_a_port_in_use_leaves_its_owner_serving(server, tiny_model):
    for flag, address in [("--grpc-port", server.address), ("--http-port", server.url)]:
        port = address.rpartition(":")[2]
        result = run_paddock("serve", tiny_model, *ANY_PORTS, flag, port)
        assert_one_line_error(result, f"port {port}", "in use", flag)
    assert server.client.generate("a", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("command", [["status"], ["chat"], ["chat", "hello"]])
def test_no_server(command):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        result = run_paddock(*command, "--grpc-port", silent.getsockname()[1], input="")
    assert_one_line_error(result, "is `paddock serve` running?")


def test_status(server):
    server.wait_until_idle()
    printed = json.loads(run_paddock("status", "--json", "--grpc-port", server.grpc_port).stdout)
    served = server.json("/status")
    for status in (printed, served):  # these two move by themselves
        del status["cpu_throttled_seconds"]
        for worker in status["workers"]:
            del worker["resident_memory"]
    assert printed == served
    table = run_paddock("status", "--grpc-port", server.grpc_port).stdout
    assert re.search(rf"^0 +{server.workers[0].pid} +ready ", table, re.MULTILINE)


def test_status_shows_teams(tiny_model, two_cores):
    cpus = ",".join(map(str, two_cores[0] + two_cores[1]))
    with Server(tiny_model, "--cpuset", cpus, "--tensor-parallel-size", 2) as server:
        [worker] = server.workers
        assert "2 threads in 2 teams" in server.log
        table = run_paddock("status", "--grpc-port", server.grpc_port).stdout
    assert [(tuple(team.cpus), team.threads) for team in worker.teams] == [
        (c, 1) for c in two_cores
    ]
    assert re.search(rf"^ +team 1, 50% +{two_cores[1][0]}", table, re.MULTILINE)


def test_status_watch_shows_speed(server):
    command = [PADDOCK, "status", "--watch", "--interval", "50ms", "--grpc-port", server.grpc_port]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:
        try:
            assert "ready" in watching.stdout.readline()
            server.client.generate("a", max_tokens=50, ignore_eos=True)
            rows = (line.split() for line in watching.stdout if re.match(r"\d+ +ready", line))
            assert any(row[-1] not in ("-", "0.0") for row in rows)
        finally:
            watching.terminate()


def test_the_line_that_start_up_offers_works(real_server):
    assert f"Instruction set: {real_server.workers[0].instruction_set}\n" in real_server.log
    line = real_server.log.partition("Try it:\n")[2].splitlines()[0]
    command = [*shlex.split(line), "--temperature", "0", "--max-tokens", "20"]
    assert "blue" in subprocess.check_output(command, text=True)


def test_a_conversation_remembers_until_it_is_cleared(real_server):
    flags = ["--grpc-port", real_server.grpc_port, "--temperature", "0", "--max-tokens", "12"]
    turns = "My name is Zelda.\n\nWhat is my name?\n/clear\nWhat is my name?\n/exit\nHello\n"
    answers = run_paddock("chat", *flags, input=turns).stdout.splitlines()
    assert ["Zelda" in answer for answer in answers[1:]] == [True, False]
