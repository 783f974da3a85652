"""One worker process on this host."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from paddock.affinity import Placement

# Libraries must neither start thread pools beside ours nor pin anything themselves.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_PROC_BIND": "false", "KMP_AFFINITY": "disabled"}
_DROPPED = ("OMP_PLACES", "GOMP_CPU_AFFINITY")


class WorkerProcess:
    """Create it on the event loop's thread: the worker dies with the thread that started it."""

    def __init__(self, placement: Placement, address: str, token: str) -> None:
        inherited = {key: value for key, value in os.environ.items() if key not in _DROPPED}
        # A session of its own keeps the terminal's Ctrl-C for the controller, and -P keeps the
        # current folder's files from shadowing our imports.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "paddock.worker"],
            stdin=subprocess.PIPE,
            env=inherited | _ENVIRONMENT,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self.exited = asyncio.Event()
        # On standard input, since anyone can read a command line.
        orders = {
            "parent": os.getpid(),
            "placement": placement.to_json(),
            "address": address,
            "token": token,
        }
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._attend, args=[json.dumps(orders), loop], daemon=True).start()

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
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    def _attend(self, orders: str, loop: asyncio.AbstractEventLoop) -> None:
        self._process.communicate(orders.encode())
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self.exited.set)
