"""Starts Paddock and the peers that install-peers leaves, one at a time, on loopback."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from paddock.bench.report import summarise
from paddock.bench.runner import run_tasks
from paddock.bench.targets import HttpTarget
from paddock.bench.workloads import Task

PEERS = Path(os.environ.get("PEERS", "~/.cache/serving-peers")).expanduser()
CORES = len(os.sched_getaffinity(0))
GGUF = {"bf16": "bf16", "int8": "q8_0", "int4": "q4_0"}
OPENVINO = {"bf16": "fp16", "int8": "int8", "int4": "int4"}

# Runs tasks at a concurrency, and returns output tokens a second.
Measure = Callable[[list[Task], int], float]


def models_folder(model: str) -> Path:
    return PEERS / "models" / model.rpartition("/")[2]


@contextlib.contextmanager
def contender(name: str, model: str, weights: str) -> Iterator[Measure]:
    folder, port = models_folder(model), str(free_port())
    if name == "openvino":
        with _openvino(folder / f"openvino-{OPENVINO[weights]}") as measure:
            yield measure
        return
    commands: dict[str, list[str | Path]] = {
        "paddock": paddock_command(model, port, "--weights", weights),
        "llama.cpp": [
            *(PEERS / "bin/llama-server", "--model", folder / f"{GGUF[weights]}.gguf"),
            *("--host", "127.0.0.1", "--port", port, "--threads", str(CORES)),
            *("--parallel", "16", "--ctx-size", "16384"),
        ],
        "vllm": [PEERS / "bin/vllm-serve", "--model", folder / "original", "--port", port],
    }
    with serving(commands[name], port):
        yield lambda tasks, at_once: asyncio.run(_over_http(port, tasks, at_once))


def paddock_command(model: str, port: str, *flags: str) -> list[str | Path]:
    ports = ["--http-port", port, "--grpc-port", "0"]
    return [sys.executable, "-m", "paddock", "serve", model, *ports, *flags]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(command: list[str | Path], port: str) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(log.read()[-2000:].decode(errors="replace"))
                time.sleep(0.05)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _is_healthy(port: str) -> bool:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False


async def _over_http(port: str, tasks: list[Task], at_once: int) -> float:
    target = HttpTarget(f"http://127.0.0.1:{port}", None, {})
    try:
        await target.connect()
        summary = summarise(await run_tasks(target, tasks, [0.0] * len(tasks), at_once))
    finally:
        await target.close()
    if summary["failed"]:
        print(f"  {summary['failed']} failed: {summary['errors']}", file=sys.stderr)
    return float(summary["output_tokens_per_second"])


@contextlib.contextmanager
def _openvino(folder: Path) -> Iterator[Measure]:
    command = [PEERS / "venv/bin/python", Path(__file__).with_name("openvino_driver.py"), folder]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as driver:

        def measure(tasks: list[Task], at_once: int) -> float:
            assert driver.stdin and driver.stdout
            print(json.dumps([tasks, at_once]), file=driver.stdin, flush=True)
            return float(driver.stdout.readline())

        yield measure
