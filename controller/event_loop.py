"""The controller's event loop: uvloop's, kept fair when it is busy."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

_REST_SECONDS = 0.001
_MOST_WAKINGS = 4096


class _Loop(uvloop.Loop):
    def __init__(self) -> None:
        super().__init__()
        self.turn = asyncio.Lock()

    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:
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


async def rest() -> None:
    """Between two slices of long work. However many rest, all else gets a moment after each.

    A call takes many turns of the loop, so one slice in every turn would hold it up many times.
    """
    loop = asyncio.get_running_loop()
    assert isinstance(loop, _Loop)
    async with loop.turn:
        await asyncio.sleep(_REST_SECONDS)
