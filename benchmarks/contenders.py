"""Starts Paddock and its peers on loopback, each with its best settings."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from peer_files import CORES, PEERS

from paddock.limits.lifeline import die_with

PADDOCK = "Paddock"
# For each peer that reads GGUF, its program and flags. Huge pages need weights that are not mapped.
GGUF_PEERS = {
    "ik_llama.cpp": ("ik-server", "--no-mmap"),
    "ik_llama.cpp-rtr": ("ik-server", "--run-time-repack"),
    "llama.cpp": ("llama-server", "--load-mode", "none"),
}
# Paddock asks for them by itself.
_HUGE_PAGES = "env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"

Command = list[str | Path]


class Launch(NamedTuple):
    command: Command
    port: str


def paddock_command(model: str, port: str, *flags: str) -> Command:
    """Without prompt lookup, which would guess the answers to random prompts."""
    fixed = ["--http-port", port, "--grpc-port", "0", "--no-prompt-lookup"]
    return [sys.executable, "-m", "paddock", "serve", model, *fixed, *flags]


def paddock(model: str | Path, context: int, *flags: str) -> Launch:
    port, sizes = str(free_port()), f"--workers 1 --max-model-len {context} --kv-cache-size 1GiB"
    return Launch(paddock_command(str(model), port, *sizes.split(), *flags), port)


def gguf_peer(name: str, file: Path, context: int, slots: int) -> Launch:
    """Each slot holds one sequence of `context` tokens."""
    port, (program, *own) = str(free_port()), GGUF_PEERS[name]
    # ik_llama.cpp aborts in flash attention with several slots.
    flash = "off" if program == "ik-server" and slots > 1 else "on"
    flags = f"--host 127.0.0.1 --port {port} --threads {CORES} --flash-attn {flash}"
    # Old prompts never come back here, so saving them would only cost the peer time.
    flags += f" --parallel {slots} --ctx-size {slots * context} --cache-ram 0"
    return Launch([*_HUGE_PAGES, PEERS / "bin" / program, "-m", file, *flags.split(), *own], port)


def vllm(folder: Path) -> Launch:
    port = str(free_port())
    return Launch([PEERS / "bin/vllm-serve", "--model", folder, "--port", port], port)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(command: Command, port: str) -> Iterator[subprocess.Popen[bytes]]:
    with serving_all([Launch(command, port)]) as [server]:
        yield server


@contextlib.contextmanager
def serving_all(launches: Sequence[Launch]) -> Iterator[list[subprocess.Popen[bytes]]]:
    """They load side by side. One that has no request uses no CPU, so all stay up between turns."""
    with contextlib.ExitStack() as stack:
        parent, servers = os.getpid(), []
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in launches]
        for launch, log in zip(launches, logs, strict=True):
            server = subprocess.Popen(
                launch.command,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: die_with(parent),
            )
            stack.callback(_end, server)
            servers.append(server)

        def explain_deaths() -> None:
            for launch, server, log in zip(launches, servers, logs, strict=True):
                if server.poll() is not None:
                    log.seek(0)
                    last = log.read()[-2000:].decode(errors="replace")
                    raise RuntimeError(f"{' '.join(map(str, launch.command))} ended:\n{last}")

        while not all(_is_healthy(launch.port) for launch in launches):
            explain_deaths()
            time.sleep(0.05)
        try:
            yield servers
        except Exception:
            explain_deaths()
            raise


def _end(server: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()


def _is_healthy(port: str) -> bool:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False
