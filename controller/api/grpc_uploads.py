"""Charges the messages that gRPC is still receiving.

gRPC hands a message over only when it is whole, tells nothing of one that is not, and has no
memory quota in Python. So while any is arriving, we charge whatever the process has grown by.
"""

import asyncio
import time
from typing import Any

import grpc

from paddock.budget import Charge
from paddock.controller import heap
from paddock.controller.generation.call import Call
from paddock.controller.generation.calls import Calls
from paddock.errors import RequestError

UPLOAD_SECONDS = 60
_LOOK_SECONDS = 0.01
# A whole message is copied out in pieces, and those are joined.
_COPIES = 3
_WORTH_TRIMMING = 4 << 20
# Messages go on arriving between two looks. So after a shortage, only one may be slow for a while.
_WARY_SECONDS = 1


class Uploads:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._budget = calls.budget
        self._charge = Charge(calls.budget)
        self._arriving: dict[Call, float] = {}
        self._least = self._before = heap.resident_bytes()
        self._wary_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def read(self, call: Call, context: grpc.aio.ServicerContext[Any, Any]) -> bytes | None:
        """None if the client has no more."""
        if self._timer is None:
            self._before = max(self._least, heap.resident_bytes() - self._budget.used)
            self._look_soon()
        self._arriving[call] = time.monotonic()
        try:
            # gRPC never frees a message that arrives for a read that was cancelled.
            data = await asyncio.shield(context.read())
        finally:
            del self._arriving[call]
        if not isinstance(data, bytes):
            return None
        # From here on the call is charged for it.
        self._charge.remove(_COPIES * len(data) if self._arriving else self._charge.size)
        return data

    def _look_soon(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        if not self._arriving:
            # What refused messages took would otherwise count as the process's own next time.
            if self._charge.size > _WORTH_TRIMMING:
                self._calls.trim_soon()
            self._timer = None
            self._charge.resize(0)
            return
        self._look_soon()
        now = time.monotonic()
        slow = [call for call, since in self._arriving.items() if now - since > _LOOK_SECONDS]
        if slow and now - self._arriving[slow[0]] > UPLOAD_SECONDS:
            cause = f"the message has not arrived within {UPLOAD_SECONDS} s"
            slow[0].interrupt(RequestError(cause, "DEADLINE_EXCEEDED"))
        is_short = not self._can_charge()
        # The oldest goes last, since it is likely the nearest to its end.
        if len(slow) > 1 and (is_short or now < self._wary_until):
            if is_short:
                self._wary_until = now + _WARY_SECONDS
            self._turn_away(slow[1:])
        elif is_short and now >= self._wary_until:
            self._turn_away(slow)

    def _can_charge(self) -> bool:
        def wanted() -> int:
            others = self._budget.used - self._charge.size
            return _COPIES * max(0, heap.resident_bytes() - self._before - others)

        try:
            self._charge.resize(wanted())
        except RequestError:
            heap.trim()
            return wanted() <= self._charge.size
        return True

    def _turn_away(self, slow: list[Call]) -> None:
        cause = "the server is overloaded: too many large messages are arriving at once"
        for call in slow:
            call.interrupt(RequestError(cause, "RESOURCE_EXHAUSTED", retry_after=1))
        self._calls.trim_soon()
