"""One worker's processes on this host."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path

from paddock.affinity import Placement
from paddock.contract.engine_config import EngineConfig
from paddock.contract.supervision import ModelAddress, Notice
from paddock.models.files.handover import Handover

# Libraries must neither start thread pools beside ours nor pin anything themselves.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_PROC_BIND": "false", "KMP_AFFINITY": "disabled"}
_DROPPED = ("OMP_PLACES", "GOMP_CPU_AFFINITY")
_REAPING_SECONDS = 2


class WorkerProcess:
    """A keeper, which loads the weights, and the process that it has forked to serve with them.

    Create it on the event loop's thread: both die with the thread that started them.
    """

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
        self._control, theirs = Pipe()
        with theirs:
            # A session of its own keeps the terminal's Ctrl-C for the controller, and -P keeps
            # the current folder's files from shadowing our imports.
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "paddock.worker"],
                stdin=theirs.fileno(),
                env=inherited | _ENVIRONMENT,
                start_new_session=True,
                pass_fds=[locks, *(one for model in models for one in model.descriptors)],
            )
        self._on_notice, self._code = on_notice, 0
        self._start((os.getpid(), placement))
        with contextlib.suppress(OSError):
            self._control.send((config, [ModelAddress(one.address, one.digest) for one in models]))

    @property
    def has_weights(self) -> bool:
        return self._keeper.poll() is None

    def revive(self, placement: Placement) -> None:
        """Once it has exited, if it still has its weights."""
        self._start(placement)

    def send(self, message: object) -> None:
        """Messages are small and few, so they fit in the socket even if the worker is stuck."""
        with contextlib.suppress(OSError):  # it has exited
            self._line.send(message)

    def kill(self) -> None:
        """The keeper too, unless there is a process that serves."""
        if self.pid == self._keeper.pid:
            self._keeper.kill()
        elif not self.exited.is_set():
            self._keeper.send_signal(signal.SIGCONT)  # which must tell of its end
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    async def close(self) -> None:
        """The keeper goes last, so that it leaves no zombie to a container's first process."""
        self.kill()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.exited.wait(), _REAPING_SECONDS)
        finally:
            self._keeper.kill()
            await self.exited.wait()
            await asyncio.to_thread(self._keeper.wait)
            self._control.close()

    def is_stopped(self) -> bool:
        """By a signal or a debugger."""
        try:
            after_name = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2]
        except OSError:
            return False
        return after_name[:1] in (b"T", b"t")

    def describe_exit(self) -> str:
        code = self._code
        if code == -signal.SIGBUS:
            return f"was ended by signal {-code} (a bus error, as when a model's file is cut short)"
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    def _start(self, message: object) -> None:
        self.pid, self.exited = self._keeper.pid, asyncio.Event()
        self._line, theirs = Pipe()
        with theirs, contextlib.suppress(OSError):
            self._control.send(message)
            send_handle(self._control, theirs.fileno(), self.pid)
        arguments = asyncio.get_running_loop(), self._line
        threading.Thread(target=self._attend, args=arguments, daemon=True).start()

    def _take_notice(self, notice: Notice) -> None:
        self.pid = notice.pid or self.pid
        self._on_notice(notice)

    def _attend(self, loop: asyncio.AbstractEventLoop, line: "Connection[object, Notice]") -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            with contextlib.suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(self._take_notice, line.recv())
            try:
                self._code = self._control.recv()
            except (EOFError, OSError):
                self._code = self._keeper.wait()
            loop.call_soon_threadsafe(line.close)
            loop.call_soon_threadsafe(self.exited.set)
