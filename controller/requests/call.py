"""One call to either port, from its first byte to its last."""

import asyncio
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING

from paddock.contract.errors import RequestError
from paddock.controller.security.accounts import ANYONE
from paddock.limits.budget import Charge

if TYPE_CHECKING:
    from paddock.controller.served_model import ServedModel

current_call = ContextVar["Call"]("call")


class Call:
    def __init__(self, name: str, route: str, charge: Charge, is_late: bool) -> None:
        self.id = name
        self.route = route
        self.charge = charge
        self.is_late = is_late  # it came while the server was shutting down
        self.client = b""  # a hash of its key or certificate, if it has one
        self.account = ANYONE
        self.model: ServedModel | None = None  # the version that it keeps, once it has one
        self.arrived = time.monotonic()
        self.body_bytes = 0
        self.trace_headers: dict[str, str] = {}
        self.interruption: RequestError | None = None
        self._task = asyncio.current_task()

    def interrupt(self, error: RequestError) -> None:
        """Ends it with this error, wherever it is waiting."""
        if self._task and not self.interruption and not self.charge.is_closed:
            self.interruption = error
            self._task.cancel()

    def evict(self) -> None:
        cause = "the server is short of memory, and this client has kept it waiting"
        self.interrupt(RequestError(cause, "RESOURCE_EXHAUSTED", retry_after=1))


def shutting_down() -> RequestError:
    return RequestError("the server is shutting down", "UNAVAILABLE", retry_after=1)
