"""Real `paddock serve` processes on loopback."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

import paddock

PADDOCK = str(Path(sys.executable).with_name("paddock"))
FAULTS = {"PYTHONPATH": str(Path(__file__).with_name("faults"))}
ANY_PORTS = ["--grpc-port", "0", "--http-port", "0"]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_with_weights(pid):
    """The worker's keeper, so that its replacement loads the files again."""
    psutil.Process(pid).parent().kill()


def thread_masks(pid):
    """What the kernel says about each thread of a process."""
    masks = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            mask = re.search(r"Cpus_allowed:\s*(\S+)", (thread / "status").read_text())[1]
            bits = int(mask.replace(",", ""), 16)
            masks.append({cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1})
    return masks


def run_paddock(*arguments, prefix=(), env=None, **options):
    command = [*prefix, PADDOCK, *map(str, arguments)]
    env = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=env, **options)


def assert_one_line_error(result, *phrases):
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert line.startswith("paddock: error: ")
    for phrase in phrases:
        assert phrase in line


class Server:
    def __init__(
        self, model, *arguments, prefix=(), command=PADDOCK, env=None, cwd=None, plain=True
    ):
        """A `plain` one makes a token a step, so that a test can count on an answer's chunks."""
        arguments = ["--no-prompt-lookup"] * plain + list(arguments)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, command, "serve", str(model), *ANY_PORTS, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
        )

    def __enter__(self):
        try:
            self.address, self.url = wait_until(self._addresses, 300).groups()
        except BaseException:
            self.process.kill()
            raise
        self.grpc_port = self.address.rpartition(":")[2]
        self.client = paddock.Client(self.address)
        return self

    def __exit__(self, failure, *_):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        log = self.log
        self._log.close()
        assert failure or "Traceback" not in log, log

    def _addresses(self):
        assert self.process.poll() is None, self.log
        as_json = re.search(r'"grpc": "(\S+)", "http": "(\S+)"', self.log)
        return as_json or re.search(r"gRPC on (\S+), HTTP on (\S+)\n(?=Try it:\n.*\n)", self.log)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    @property
    def workers(self):
        return self.client.status().workers

    def open(self, path, body=None, headers=None, method=None, context=None):
        """Like `curl -d`, it does not say that a body is JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
        try:
            return urllib.request.urlopen(request, timeout=300, context=context)
        except urllib.error.HTTPError as error:
            return error

    def request(self, path, body=None, **options):
        """Returns the status and the text."""
        with self.open(path, body, **options) as response:
            return response.status, response.read().decode()

    def json(self, path, body=None, expect=200):
        status, text = self.request(path, body)
        assert status == expect, text
        return json.loads(text)

    def events(self, path, body):
        status, text = self.request(path, body | {"stream": True})
        assert status == 200, text
        *events, done, rest = text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def metric(self, series):
        """The one line that has this name, and these labels among others."""
        name, _, labels = series.strip().rstrip("}").partition("{")
        [line] = [
            one
            for one in self.request("/metrics")[1].splitlines()
            if one.startswith(name) and all(label in one for label in labels.split(","))
        ]
        return float(line.split()[-1])

    @contextlib.contextmanager
    def frozen(self):
        """Nothing is generated meanwhile. After 8 s the controller would replace the workers."""
        pids = [worker.pid for worker in self.workers]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    def wait_until_idle(self):
        wait_until(
            lambda: not any(w.running + w.waiting + w.kv_cache.used_blocks for w in self.workers)
        )
