"""Runs a measurement in a process of its own, so that a crash or a hang loses nothing else."""

import contextlib
import multiprocessing
import os
import resource
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from paddock.affinity import PlacementError
from paddock.contract.errors import PaddockError
from paddock.limits.lifeline import die_with

_Result = TypeVar("_Result")


def isolated(measure: Callable[[], _Result], seconds: float) -> _Result:
    """Raises PaddockError with the cause. The child is forked, so call it with no other threads."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_run, args=(measure, theirs, os.getpid()))
    child.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            raise PaddockError(f"it did not end in {seconds:.0f} s")
        result: _Result | PaddockError = ours.recv()
    except EOFError:
        child.join()
        raise PaddockError(_cause(child.exitcode or 0)) from None
    finally:
        child.kill()
        child.join()
        ours.close()
    if isinstance(result, PaddockError):
        raise result
    return result


def _run(measure: Callable[[], object], parent: Connection, parent_id: int) -> None:
    die_with(parent_id)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, this is the process to lose
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        parent.send(measure())
    except (PaddockError, PlacementError) as error:
        parent.send(PaddockError(str(error)))
    except Exception as error:
        # An OSError's own text may name a path.
        text = error.strerror if isinstance(error, OSError) else error
        parent.send(PaddockError(f"{type(error).__name__}: {text}"))


def _cause(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return f"it crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
