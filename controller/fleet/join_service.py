"""The controller's side of joining: gives each host its terms, and hears its reports."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from paddock.affinity.notation import counted, format_list
from paddock.contract.errors import PaddockError
from paddock.contract.wire import VERSION
from paddock.controller.fleet.connection import Stream
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.fleet.join_port import JoinPort
from paddock.controller.fleet.joined_host import JoinedHost
from paddock.controller.routing.worker import Worker
from paddock.host.joining.messages import decode_observations, decode_report
from paddock.host.joining.trust import OPTIONS, printable
from paddock.host.network.sockets import listen_on
from paddock.proto import join_pb2 as join
from paddock.proto import join_pb2_grpc, worker_pb2_grpc

JoinStream = grpc.aio.ServicerContext[join.JoinRequest, join.JoinResponse]

_log = logging.getLogger("paddock")

_HANDSHAKE_SECONDS = 10
# With no worker left, requests wait this long for a host, which is enough for a pod's restart.
_DESERTED_SECONDS = 120
_SERVER_OPTIONS = [
    *OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.server_handshake_timeout_ms", _HANDSHAKE_SECONDS * 1000),
    # Far above the scores of the longest prompt.
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.max_send_message_length", -1),
]


class JoinService(join_pb2_grpc.HostServiceServicer, worker_pb2_grpc.WorkerServiceServicer):
    def __init__(
        self, port: JoinPort, terms: join.Terms, fleet: Fleet, learn_digest: Callable[[str], None]
    ) -> None:
        # Each with the event that ends its stream.
        self.hosts: dict[JoinedHost, asyncio.Future[None]] = {}
        self._port = port
        self._terms, self._learn_digest = terms, learn_digest
        self._fleet = fleet
        self._warned = set(fleet.warnings)
        self._deserted: asyncio.TimerHandle | None = None
        self._is_closing, self.logs_refusals = False, True
        fleet.observers.append(self._notice)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        server = grpc.aio.server(options=_SERVER_OPTIONS)
        join_pb2_grpc.add_HostServiceServicer_to_server(self, server)
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(self, server)
        listen_on(server, self._port.socket, self._port.credentials, "--join-port")
        await server.start()
        if not self._fleet.workers:
            self._fleet.router.refuse("no worker has joined yet")
        try:
            yield
        finally:
            self._is_closing = True
            for host in list(self.hosts):
                self._fleet.dismiss(host)
            await server.stop(grace=None)

    async def Connect(self, request_iterator: object, context: Stream) -> None:  # type: ignore[override]
        await self._fleet.connect(context, self._port.invitation.keys.countersign)

    async def Join(self, request_iterator: object, context: JoinStream) -> None:  # type: ignore[override]
        name = unquote(context.peer()).partition(":")[2]
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                name = await self._shake_hands(context) or name
            planned = await _read(context)  # it may have a model to download first
            self._learn_digest(printable(planned.digest, 64))
            await self._keep(JoinedHost(name, self._port.authorities), planned.workers, context)
        except (EOFError, TimeoutError):
            pass
        except PaddockError as error:
            if self.logs_refusals:
                _log.warning("host %s is refused: %s", name, error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def _shake_hands(self, stream: JoinStream) -> str:
        """Returns the host's name. TLS has already shown that it knows the secret."""
        greeting = (await _read(stream)).greeting
        if greeting.version != VERSION:
            raise PaddockError(
                f"the host speaks protocol version {greeting.version}, and the controller "
                f"{VERSION}; run the same Paddock on both"
            )
        terms = join.Terms(countersign=self._port.invitation.keys.countersign(greeting.token))
        terms.MergeFrom(self._terms)
        await stream.write(join.JoinResponse(terms=terms))
        return printable(greeting.name, 100)

    async def _keep(self, host: JoinedHost, workers: int, stream: JoinStream) -> None:
        """Until the host goes."""
        if self._is_closing:
            return
        ending = self.hosts[host] = asyncio.get_running_loop().create_future()

        def end_with(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and (error := task.exception()) and not ending.done():
                ending.set_exception(error)

        _log.info("host %s joins with %s", host.name, counted(workers, "worker"))
        if self._deserted:
            self._deserted.cancel()
        talking = [asyncio.create_task(one(host, stream)) for one in (self._listen, _speak)]
        for task in talking:
            task.add_done_callback(end_with)
        try:
            await ending
        finally:
            del self.hosts[host]
            for task in talking:
                task.cancel()
            if not self._is_closing:
                self._part_with(host)
            self._fleet.dismiss(host)

    def _part_with(self, host: JoinedHost) -> None:
        if host.is_leaving:
            _log.info("host %s has left", host.name)
        elif host.is_ready:
            _log.warning("host %s is lost; its requests go on elsewhere", host.name)
        if all(worker.host is host for worker in self._fleet.workers):
            self._deserted = asyncio.get_running_loop().call_later(
                _DESERTED_SECONDS, self._fleet.router.refuse, "all hosts have gone"
            )

    async def _listen(self, host: JoinedHost, stream: JoinStream) -> NoReturn:
        seeing_off = None
        try:
            while True:
                message = await _read(stream)
                match message.WhichOneof("message"):
                    case "report" if not self._is_closing:
                        self._fleet.take_report(host, decode_report(message.report))
                    case "observations":
                        host.take_observations(decode_observations(message.observations))
                    case "leaving":
                        seeing_off = seeing_off or asyncio.create_task(self._see_off(host))
        finally:
            if seeing_off:
                seeing_off.cancel()

    async def _see_off(self, host: JoinedHost) -> None:
        """Its streams move to other workers. While there are none, they finish where they are."""
        host.is_leaving, fleet = True, self._fleet
        workers = fleet.workers_of(host)
        for worker in workers:
            worker.is_drained = True
            fleet.notify(worker)
        while any(worker.jobs for worker in workers) and not fleet.router.can_serve:
            await asyncio.sleep(0.05)
        for worker in workers:
            fleet.router.evacuate(worker)
        if not self.hosts[host].done():
            self.hosts[host].set_result(None)

    def _notice(self, worker: Worker) -> None:
        if not isinstance(host := worker.host, JoinedHost) or host not in self.hosts:
            return
        workers = self._fleet.workers_of(host)
        host.is_ready = bool(workers) and all(one.state == "ready" for one in workers)
        if worker.state == "ready" and worker.id not in host.announced:
            host.announced.add(worker.id)
            cpus, kernels = format_list(worker.placement.cpus), printable(worker.instruction_set)
            _log.info("worker %d is ready on %s: CPUs %s, %s", worker.id, host.name, cpus, kernels)
            for warning in set(self._fleet.warnings) - self._warned:
                self._warned.add(warning)
                _log.warning("on %s: %s", host.name, printable(warning, 400))


async def _speak(host: JoinedHost, stream: JoinStream) -> NoReturn:
    while True:
        message = await host.outbox.get()
        try:
            await stream.write(message)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise EOFError from None


async def _read(stream: JoinStream) -> join.JoinRequest:
    if not isinstance(message := await stream.read(), join.JoinRequest):
        raise EOFError
    if message.failure:
        raise PaddockError(printable(message.failure, 1000))
    return message
