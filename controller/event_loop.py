"""The controller's event loop: uvloop's, kept fair when it is busy."""

import asyncio
import contextlib
import contextvars
import socket
import time
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

import uvloop

_Result = TypeVar("_Result")
_Given = TypeVarTuple("_Given")

_WORK_SECONDS, _REST_SECONDS = 0.004, 0.001
_MOST_WAKINGS = 4096


class _Loop(uvloop.Loop):
    def __init__(self) -> None:
        super().__init__()
        self._slices = deque[Callable[[], object]]()
        self._is_serving = False
        self._worked = 0.0

    def add_slice(self, work: Callable[[], object]) -> None:
        self._slices.append(partial(contextvars.copy_context().run, work))
        if not self._is_serving:
            self._is_serving = True
            self.call_soon(self._serve, context=contextvars.Context())

    def _serve(self) -> None:
        try:
            while self._slices and self._worked < _WORK_SECONDS:
                began = time.monotonic()
                self._slices.popleft()()
                self._worked += time.monotonic() - began
        finally:
            self._is_serving = bool(self._slices) or self._worked >= _WORK_SECONDS
            if self._is_serving:
                self._worked = 0
                self.call_later(_REST_SECONDS, self._serve)

    def add_reader(self, fd: Any, callback: Callable[[*_Given], Any], *args: *_Given) -> None:
        """gRPC wakes us with a byte for each event, and reads back one for each turn of the loop.

        Once that socket was full, no call would go on for some 200 turns.
        """
        if "PollerCompletionQueue" not in repr(callback):
            return super().add_reader(fd, callback, *args)

        def catch_up() -> None:
            with contextlib.suppress(BlockingIOError):
                if (behind := len(fd.recv(_MOST_WAKINGS, socket.MSG_PEEK))) > 1:
                    fd.recv(behind - 1)
            callback(*args)

        return super().add_reader(fd, catch_up)


def run(main: Coroutine[Any, Any, None]) -> None:
    uvloop.run(main, loop_factory=_Loop)


def call_in_turn(work: Callable[[], object]) -> None:
    """For a slice of long work. All slices share one queue, and the loop rests between them.

    A call takes many turns of the loop, so a slice in every turn would hold it up many times.
    """
    loop = asyncio.get_running_loop()
    assert isinstance(loop, _Loop)
    loop.add_slice(work)


async def in_turn(work: Callable[[], _Result]) -> _Result:
    outcome: asyncio.Future[_Result] = asyncio.get_running_loop().create_future()

    def run() -> None:
        if not outcome.cancelled():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    call_in_turn(run)
    return await outcome
