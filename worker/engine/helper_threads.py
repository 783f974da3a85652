"""For threads that work beside the engine's."""

import contextlib
import os
import threading


def leave_the_engines_core() -> None:
    """A new thread inherits the one core of the engine's. It may use any of the worker's."""
    cpus: set[int] = set()
    for thread in threading.enumerate():
        with contextlib.suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(thread.native_id or 0)
    os.sched_setaffinity(0, cpus)
