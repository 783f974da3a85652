"""The calls that are open, the memory that they hold, and a record of those that are refused."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from paddock.contract.errors import RequestError
from paddock.controller import heap
from paddock.controller.footprint import request_memory
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.requests.call import Call, current_call, shutting_down
from paddock.controller.requests.request import request_id
from paddock.controller.settings import ServiceSettings
from paddock.limits.budget import Budget, Charge, current_charge

_log = logging.getLogger("paddock")

# For each reason. A flood is counted, and cannot fill the disk.
_LINES_A_SECOND = 5
_WORTH_TRIMMING = 4 << 20
_TRIM_SECONDS = 0.1
_REASONS = {
    "INVALID_ARGUMENT": "invalid",
    "FAILED_PRECONDITION": "invalid",
    "OUT_OF_RANGE": "too_long",
    "UNAUTHENTICATED": "unauthenticated",
    "PERMISSION_DENIED": "forbidden",
    "NOT_FOUND": "not_found",
    "RESOURCE_EXHAUSTED": "too_large",
    "UNAVAILABLE": "unavailable",
    "DEADLINE_EXCEEDED": "timeout",
}
_TRACE_HEADERS = "traceparent", "tracestate"


class Calls:
    def __init__(
        self, settings: ServiceSettings, metrics: Metrics, workers: Callable[[], int]
    ) -> None:
        self.budget = Budget(request_memory(settings, workers()))
        self._settings, self._workers = settings, workers
        self.is_closed = False
        self._open: dict[Call, bool] = {}  # with whether a shutdown waits for it
        self._refused = metrics.refused
        self._logs_prompts = settings.log_prompts
        self._second, self._logged, self._unlogged = 0, Counter[str](), Counter[str]()
        self._trimming: asyncio.TimerHandle | None = None
        for reason in (*_REASONS.values(), "overloaded"):
            metrics.refused.labels(reason)
        metrics.request_memory.set_function(lambda: self.budget.used)

    def __len__(self) -> int:
        return sum(self._open.values())

    @contextlib.contextmanager
    def opening(self, route: str, headers: Mapping[str, str], is_probe: bool) -> Iterator[Call]:
        """An interruption comes out of it as its error. A shutdown does not wait for probes."""
        # It never shrinks, so that the loss of a host fails no request.
        self.budget.total = max(self.budget.total, request_memory(self._settings, self._workers()))
        name = request_id(headers.get("x-request-id"))
        call = Call(name, route, Charge(self.budget), self.is_closed)
        call.trace_headers = {one: headers[one][:512] for one in _TRACE_HEADERS if one in headers}
        current_call.set(call)
        current_charge.set(call.charge)
        self._open[call] = not (is_probe or call.is_late)
        try:
            try:
                yield call
            except asyncio.CancelledError:
                if call.interruption and (task := asyncio.current_task()):
                    task.uncancel()
                    raise call.interruption from None
                raise
        except BaseException as error:
            if isinstance(error, RequestError):
                self.note_refusal(error, route, call.id, was_accepted=call.charge.is_under_way)
            _let_go(error)
            raise
        finally:
            del self._open[call]
            if call.model:
                call.model.traffic.release()
            call.model = None
            if call.charge.kept + call.body_bytes > _WORTH_TRIMMING:
                self.trim_soon()
            call.charge.close()

    async def emptied(self) -> None:
        while len(self):
            await asyncio.sleep(0.02)

    def end_the_unaccepted(self) -> None:
        """Those that are still being uploaded or prepared. The fleet ends the others."""
        self.is_closed = True
        for call, is_awaited in self._open.items():
            if not call.charge.is_under_way and (is_awaited or call.is_late):
                call.interrupt(shutting_down())

    def note_refusal(
        self, error: RequestError, route: str = "", name: str = "", was_accepted: bool = False
    ) -> None:
        reason = _REASONS.get(error.code)
        if reason == "too_large" and error.retry_after:
            reason = "overloaded"
        if reason is None or (was_accepted and reason in ("timeout", "unavailable")):
            return
        self._refused.labels(reason).inc()
        if (second := int(time.monotonic())) != self._second:
            self._second, self._logged = second, Counter()
        self._logged[reason] += 1
        if self._logged[reason] > _LINES_A_SECOND:
            self._unlogged[reason] += 1
            return
        details = {"request_id": name, "route": route[:100], "reason": reason, "field": error.field}
        if reason != "invalid" or self._logs_prompts:  # it may quote the request
            details["cause"] = str(error)[:300]
        given = {key: one for key, one in details.items() if one}
        more = {"not_logged": count} if (count := self._unlogged.pop(reason, 0)) else {}
        _log.info("request refused", extra={"details": given | more})

    def trim_soon(self) -> None:
        def trim() -> None:
            self._trimming = None
            heap.trim()

        self._trimming = self._trimming or asyncio.get_running_loop().call_later(
            _TRIM_SECONDS, trim
        )


def _let_go(error: BaseException | None) -> None:
    """Its frames hold the request, in cycles that would last until the next full collection."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
