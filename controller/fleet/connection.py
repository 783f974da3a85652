"""The controller's end of one worker's stream, across the processes that its agent starts."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable

import grpc

from paddock.contract import wire
from paddock.contract.errors import RequestError
from paddock.contract.outputs import StepOutput
from paddock.contract.supervision import STUCK_SECONDS, Command, CommandKind, WorkerReport
from paddock.controller.fleet.host import Host
from paddock.controller.fleet.relay import Relays, Write
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.routing.router import Router
from paddock.controller.routing.worker import Worker
from paddock.host.joining.trust import printable
from paddock.proto import worker_pb2 as pb

Stream = grpc.aio.ServicerContext[pb.ConnectRequest, pb.ConnectResponse]

_log = logging.getLogger("paddock")

_PING_SECONDS = 3
_HANDOVER_POLL_SECONDS = 0.02
# A worker may first have to finish a long step for an earlier controller.
_CALL_SECONDS = 120
_MOST_CALLS = 5
_FAILED_STARTS_BEFORE_REFUSING = 5


class Connection:
    def __init__(
        self,
        worker: Worker,
        host: Host,
        first: WorkerReport,
        router: Router,
        metrics: Metrics,
        relays: Relays,
        changed: Callable[[Worker], None],
    ) -> None:
        self.worker, self.host, self.token = worker, host, ""
        self.warnings: list[str] = []
        self._relays = relays
        self._report, self._router, self._changed = first, router, changed
        self._restarts = metrics.restarts.labels(worker.id)
        self._preemptions = metrics.preemptions.labels(worker.id)
        self._drafted = metrics.drafted.labels(worker.id)
        self._accepted = metrics.accepted.labels(worker.id)
        self._signs_of_life = self._failed_calls = 0
        self._conversation: asyncio.Task[None] | None = None
        self._health_check: asyncio.Task[None] | None = None
        self._outcome: asyncio.Future[str] | None = None

    def command(self, kind: CommandKind, text: str = "") -> None:
        self.host.command(Command(self._report.slot, self._report.pid, kind, text))

    def take_report(self, report: WorkerReport) -> None:
        worker, earlier, self._report = self.worker, self._report, report
        worker.placement, worker.pid = report.placement, report.pid
        worker.loaded_fraction = report.fraction
        worker.restarts += report.restarts - earlier.restarts
        self._restarts.inc(report.restarts - earlier.restarts)
        if report.is_drained != (report is not earlier and earlier.is_drained):
            self.set_drained(report.is_drained)
        if report.is_restarting and (report is earlier or not earlier.is_restarting):
            worker.state = "restarting"
            self._router.evacuate(worker)
            self.let_go()
        elif (report.placement, report.is_drained) != (earlier.placement, earlier.is_drained):
            pass  # nothing else has changed
        elif report.state == "loaded":
            self._call()
        elif report.state == "exited":
            self._note_exit(report.cause, report.failed_starts)
        self._changed(worker)

    @property
    def slot(self) -> int:
        return self._report.slot

    def set_drained(self, is_drained: bool) -> None:
        self.worker.is_drained = is_drained
        if is_drained:
            self._router.evacuate(self.worker)
        else:
            self._router.dispatch()
        self._changed(self.worker)

    def let_go(self) -> None:
        """Tells its agent, once the jobs that have left it have taken their blocks along."""
        if self.worker.is_donating:
            asyncio.get_running_loop().call_later(_HANDOVER_POLL_SECONDS, self.let_go)
            return
        if self.worker.state == "stopped":
            self.hang_up()
        self.command("vacated")

    async def restart(self) -> None:
        """Has a ready worker's process replaced, once its jobs have moved. Raises if that fails."""
        self._outcome = asyncio.get_running_loop().create_future()
        self.command("restart")
        if cause := await self._outcome:
            raise RequestError(f"worker {self.worker.id} {cause}", "INTERNAL")

    def close(self) -> None:
        """Its stream stays open for its donees, until it is hung up."""
        self._stop_checking()
        self._settle("was retired")

    async def converse(self, stream: Stream, hello: pb.Hello, countersign: str) -> None:
        self.token, self._failed_calls = "", 0
        # If a hang-up cancelled this, gRPC would send it again with the status, and fail.
        greeting = asyncio.create_task(stream.send_initial_metadata([("countersign", countersign)]))
        conversation = asyncio.create_task(self._listen(stream, hello, greeting))
        self._conversation = conversation
        try:
            await asyncio.gather(greeting, conversation, return_exceptions=True)
            if not conversation.cancelled():
                conversation.result()
        finally:
            if conversation is self._conversation:
                self._lose()

    def _call(self) -> None:
        self._lose()
        self._health_check = self._health_check or asyncio.create_task(self._check_health())
        self._failed_calls += 1
        if self._failed_calls > _MOST_CALLS:
            self.command("kill", "it cannot reach the controller")
        else:
            self.token = secrets.token_hex(16)
            self.command("call", self.token)

    def _note_exit(self, cause: str, failed_starts: int) -> None:
        worker, self._failed_calls = self.worker, 0
        worker.state = "restarting"
        self._stop_checking()
        self._lose()
        if cause:
            _log.warning("worker %d %s; restarting it", worker.id, cause)
            self._settle(cause)
        if failed_starts >= _FAILED_STARTS_BEFORE_REFUSING:
            self._router.refuse(f"no worker can start: worker {worker.id} {cause}")

    def _lose(self) -> None:
        self.hang_up()
        if self.worker.state == "ready":
            self.worker.state = "restarting"
        self._router.worker_lost(self.worker)
        self._changed(self.worker)

    def hang_up(self) -> None:
        if self._conversation:
            self._conversation.cancel()
        self._conversation, self.token = None, ""

    def _stop_checking(self) -> None:
        if self._health_check:
            self._health_check.cancel()
        self._health_check = None

    def _settle(self, cause: str) -> None:
        if self._outcome and not self._outcome.done():
            self._outcome.set_result(cause)

    async def _listen(self, stream: Stream, hello: pb.Hello, greeting: asyncio.Task[None]) -> None:
        self.worker.learn_tiers(hello.tier_blocks, hello.shares_tiers, self._router.workers)
        await asyncio.wait([greeting])  # if it has failed, the stream has ended
        writing, progress, is_first = asyncio.Lock(), 0, True

        async def write(message: pb.ConnectResponse) -> None:
            async with writing:
                # If it fails, the reader sees the stream end too.
                with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
                    await stream.write(message)

        with self._relays.to(self.worker, write) as relay, contextlib.ExitStack() as stack:
            stack.callback(asyncio.create_task(self._send(write)).cancel)
            while isinstance(message := await stream.read(), pb.ConnectRequest):
                if message.HasField("step"):
                    self._take_step(wire.decode_step(message.step))
                    if is_first:  # which has told what its cache holds
                        is_first = False
                        self._welcome(hello)
                elif message.HasField("answer"):
                    relay.take_answer(message.answer)
                else:
                    self._signs_of_life += message.heartbeat != progress
                    progress = message.heartbeat

    async def _send(self, write: Write) -> None:
        while True:
            await self.worker.has_work.wait()
            await write(pb.ConnectResponse(work=wire.encode_work(self.worker.take_work())))

    def _take_step(self, step: StepOutput) -> None:
        self._signs_of_life += 1
        self._router.take_step(self.worker, step)
        if step.preemptions:
            self._preemptions.inc(step.preemptions)
        if step.drafted_tokens:
            self._drafted.inc(step.drafted_tokens)
            self._accepted.inc(step.accepted_tokens)

    def _welcome(self, hello: pb.Hello) -> None:
        worker = self.worker
        if worker.state == "restarting":
            _log.info("worker %d is back, as process %d", worker.id, worker.pid)
            for warning in hello.warnings:
                if warning not in self.warnings:
                    _log.warning("worker %d: %s", worker.id, printable(warning, 400))
        worker.state, worker.ready_at, worker.age_at_last_step = "ready", time.monotonic(), 0
        worker.cache_format, worker.cache_address = hello.cache_format, hello.cache_address
        worker.instruction_set, self.warnings = hello.instruction_set, list(hello.warnings)
        worker.has_work.set()  # from which it learns that it serves
        self._settle("")
        self._router.stop_refusing()
        self._changed(worker)

    async def _check_health(self) -> None:
        """Has a worker replaced that gets nothing done. A long prefill does get things done.

        It counts ticks and not time, so that a pause of the whole machine condemns nobody.
        """
        worker, quiet_ticks = self.worker, 0
        while quiet_ticks < (most := STUCK_SECONDS if worker.state == "ready" else _CALL_SECONDS):
            seen = self._signs_of_life
            if worker.state == "ready" and not worker.jobs and quiet_ticks >= _PING_SECONDS:
                worker.has_work.set()
            await asyncio.sleep(1)
            quiet_ticks = quiet_ticks + 1 if self._signs_of_life == seen else 0
        self.command("kill", f"it made no progress for {most} s")
