"""One worker process on this host."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from pathlib import Path

from paddock.affinity import Placement
from paddock.contract.engine_config import EngineConfig
from paddock.contract.supervision import ModelAddress, Notice
from paddock.models.files.handover import Handover

# Libraries must neither start thread pools beside ours nor pin anything themselves.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_PROC_BIND": "false", "KMP_AFFINITY": "disabled"}
_DROPPED = ("OMP_PLACES", "GOMP_CPU_AFFINITY")


class WorkerProcess:
    """Create it on the event loop's thread: the worker dies with the thread that started it."""

    def __init__(
        self,
        placement: Placement,
        config: EngineConfig,
        models: Sequence[Handover],
        on_notice: Callable[[Notice], None],
        locks: int,
    ) -> None:
        inherited = {key: value for key, value in os.environ.items() if key not in _DROPPED}
        # On standard input, since anyone can read a command line.
        self._pipe, theirs = Pipe()
        with theirs:
            # A session of its own keeps the terminal's Ctrl-C for the controller, and -P keeps
            # the current folder's files from shadowing our imports.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "paddock.worker"],
                stdin=theirs.fileno(),
                env=inherited | _ENVIRONMENT,
                start_new_session=True,
                pass_fds=[locks, *(one for model in models for one in model.descriptors)],
            )
        self.pid = self._process.pid
        self.exited = asyncio.Event()
        self.send((os.getpid(), placement))
        self.send((config, [ModelAddress(model.address, model.digest) for model in models]))
        arguments = asyncio.get_running_loop(), on_notice
        threading.Thread(target=self._attend, args=arguments, daemon=True).start()

    def send(self, message: object) -> None:
        """Messages are small and few, so they fit in the socket even if the worker is stuck."""
        with contextlib.suppress(OSError):  # it has exited
            self._pipe.send(message)

    def kill(self) -> None:
        self._process.kill()

    def is_stopped(self) -> bool:
        """By a signal or a debugger."""
        try:
            after_name = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2]
        except OSError:
            return False
        return after_name[:1] in (b"T", b"t")

    def describe_exit(self) -> str:
        code = self._process.returncode
        if code == -signal.SIGBUS:
            return f"was ended by signal {-code} (a bus error, as when a model's file is cut short)"
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    def _attend(self, loop: asyncio.AbstractEventLoop, on_notice: Callable[[Notice], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            with contextlib.suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(on_notice, self._pipe.recv())
            self._process.wait()
            loop.call_soon_threadsafe(self._pipe.close)
            loop.call_soon_threadsafe(self.exited.set)
