"""Real `paddock worker` processes, and other programs that a test starts."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile

from servers import PADDOCK, Server, is_gone, run_paddock, wait_until

SECRET = {"PADDOCK_JOIN_SECRET": "a secret of the tests"}
# Too short to be paused for a slow reader, which would take it off its worker.
LONG_ANSWER = {"seed": 1, "max_tokens": 500, "ignore_eos": True}
_port_claims = []


def free_port():
    """Below those that the kernel hands out, and claimed against the tests that run beside ours."""
    _port_claims.append(claim := socket.socket(socket.AF_UNIX))
    for port in range(21000, 29000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            claim.bind(f"\0paddock-test-port-{port}")
            return port
    raise AssertionError("no port is free")


class Program:
    """Runs in a process group of its own, which ends with the `with` block."""

    def __init__(self, *command, env=None, **options):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            start_new_session=True,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        is_reused = self.process.returncode is not None and not is_gone(self.process.pid)
        if not is_reused:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        if failure:
            print(self.process.args, self.log[-6000:], sep="\n")
        self._log.close()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_until(self, condition, seconds=120):
        """Fails at once if the program ends."""

        def check():
            assert self.process.poll() is None, self.log[-6000:]
            return condition()

        return wait_until(check, seconds)


class Host(Program):
    def __init__(self, port, name, *arguments, address="127.0.0.1", env=SECRET, prefix=()):
        flags = ["--join", f"{address}:{port}", "--host-name", name, "--kv-cache-size", "16MiB"]
        super().__init__(*prefix, PADDOCK, "worker", *flags, *arguments, env=env)

    def __exit__(self, failure, *rest):
        log = self.log
        super().__exit__(failure, *rest)
        assert failure or "Traceback" not in log, log


def controller(model, port, *flags, env=SECRET):
    return Server(model, "--workers", 0, "--join-port", port, *flags, env=env)


def try_to_join(port, *flags, env=SECRET, address="127.0.0.1"):
    """Returns the line that says why it could not."""
    result = run_paddock("worker", "--join", f"{address}:{port}", *flags, env=env)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def serving_hosts(server):
    return sorted(worker.host for worker in server.workers if worker.state == "ready")


def tokens_of(stream):
    return [token for piece in stream for choice in piece.choices for token in choice.token_ids]
