"""The controller's side of joining: gives each host its terms, and hears its reports."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator
from typing import NoReturn
from urllib.parse import unquote

import grpc

from paddock.affinity.notation import format_list
from paddock.contract.errors import PaddockError
from paddock.contract.wire import VERSION
from paddock.controller.deploying.admin import ModelAdmin
from paddock.controller.deploying.deployment import Deployment
from paddock.controller.deploying.manager import ModelManager
from paddock.controller.fleet.connection import Stream
from paddock.controller.fleet.fleet import connect
from paddock.controller.fleet.joined_host import JoinedAgent, JoinedHost
from paddock.controller.fleet.relay import Call, read_cache
from paddock.controller.joining.join_port import JoinPort
from paddock.controller.routing.worker import Worker
from paddock.host.joining.messages import decode_observations, decode_report
from paddock.host.joining.trust import OPTIONS, printable
from paddock.host.network.sockets import listen_on
from paddock.proto import join_pb2 as join
from paddock.proto import join_pb2_grpc, worker_pb2_grpc
from paddock.proto import worker_pb2 as pb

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
    def __init__(self, port: JoinPort, manager: ModelManager, admin: ModelAdmin) -> None:
        self._port, self._manager, self._admin = port, manager, admin
        self._instance = f"{time.time_ns():020}-{secrets.token_hex(8)}"
        self._warned = {warning for fleet in manager.fleets for warning in fleet.warnings}
        self._deserted: asyncio.TimerHandle | None = None
        self._is_closing, self.logs_refusals = False, True
        manager.observers.append(self._notice)

    def ready_hosts(self) -> set[str]:
        """Those that have started all that they can."""
        needed = [one for one in self._manager.versions.values() if one.state == "serving"]
        return {
            host.name
            for host in self._manager.hosts
            if not any(one.fleet.awaits_calls_from(host.agents[one.id]) for one in needed)
            for states in [{host.agents[one.id].progress.state for one in needed}]
            if not needed or ("serving" in states and states <= {"serving", "failed", "full"})
        }

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        server = grpc.aio.server(options=_SERVER_OPTIONS)
        join_pb2_grpc.add_HostServiceServicer_to_server(self, server)
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(self, server)
        listen_on(server, self._port.socket, self._port.credentials, "--join-port")
        await server.start()
        try:
            yield
        finally:
            self._is_closing = True
            for host in list(self._manager.hosts):
                self._dismiss(host)
            await server.stop(grace=None)

    async def Connect(self, request_iterator: object, context: Stream) -> None:  # type: ignore[override]
        countersign = self._port.invitation.keys.countersign
        await connect(context, lambda: self._manager.fleets, countersign)

    async def ReadCache(self, request: pb.ReadCacheRequest, context: Call) -> pb.ReadCacheResponse:
        return await read_cache(request, context, (one.relays for one in self._manager.fleets))

    async def Join(self, request_iterator: object, context: JoinStream) -> None:  # type: ignore[override]
        name = unquote(context.peer()).partition(":")[2]
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                greeting = await self._shake_hands(context)
                name = printable(greeting.name, 100) or name
                heard = (await _read(context)).changes.changes
            # First, or the host would start models that the other controllers have replaced.
            await asyncio.shield(self._admin.follow(heard))
            await self._keep(JoinedHost(name, greeting, self._port.authorities), context)
        except (EOFError, TimeoutError):
            pass
        except PaddockError as error:
            if self.logs_refusals:
                _log.warning("host %s is refused: %s", name, error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def _shake_hands(self, stream: JoinStream) -> join.Greeting:
        """TLS has already shown that the host knows the secret."""
        greeting = (await _read(stream)).greeting
        if greeting.version != VERSION:
            raise PaddockError(
                f"the host speaks protocol version {greeting.version}, and the controller "
                f"{VERSION}; run the same Paddock on both"
            )
        countersign = self._port.invitation.keys.countersign(greeting.token)
        welcome = join.Welcome(countersign=countersign, instance=self._instance)
        await stream.write(join.JoinResponse(welcome=welcome))
        return greeting

    async def _keep(self, host: JoinedHost, stream: JoinStream) -> None:
        """Until the host goes."""
        if self._is_closing:
            return
        self._manager.add_host(host)
        talking = [self._listen(host, stream), _speak(host, stream), self._see_off(host)]
        tasks = list(map(asyncio.create_task, talking))
        try:
            done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
            [error, *_] = [task.exception() for task in done]
            if error:
                raise error
        finally:
            for task in tasks:
                task.cancel()
            if not self._is_closing:
                self._part_with(host)

    def _part_with(self, host: JoinedHost) -> None:
        if host.is_leaving:
            _log.info("host %s has left", host.name)
        elif any(agent.announced for agent in host.agents.values()):
            _log.warning("host %s is lost; its requests go on elsewhere", host.name)
        self._dismiss(host)
        if self._deserted:
            self._deserted.cancel()
        self._deserted = asyncio.get_running_loop().call_later(_DESERTED_SECONDS, self._give_up)

    def _dismiss(self, host: JoinedHost) -> None:
        self._manager.remove_host(host)
        for one, agent in self._agents_of(host):
            one.fleet.dismiss(agent)

    def _give_up(self) -> None:
        """On the models that no host is about to serve."""
        for one in self._manager.versions.values():
            states = {host.agents[one.id].progress.state for host in self._manager.hosts}
            if not one.fleet.workers and states <= {"failed", "full"}:
                one.router.refuse("all hosts have gone")

    def _agents_of(self, host: JoinedHost) -> list[tuple[Deployment, JoinedAgent]]:
        versions = self._manager.versions
        return [(versions[n], agent) for n, agent in host.agents.items() if n in versions]

    async def _listen(self, host: JoinedHost, stream: JoinStream) -> NoReturn:
        while True:
            message = await _read(stream)
            one = self._manager.versions.get(message.version)
            agent = host.agents.get(message.version)
            match message.WhichOneof("message"):
                case "report" if one and agent and one.state != "resting" and not self._is_closing:
                    if not host.has_reported:
                        host.has_reported = True
                        _log.info("host %s joins", host.name)
                    one.fleet.take_report(agent, decode_report(message.report))
                case "progress" if one and agent:
                    self._take_progress(one, agent, message.progress)
                case "observations":
                    host.take_observations(decode_observations(message.observations))
                case "changes":
                    self._admin.follow(message.changes.changes)
                case "leaving":
                    host.wants_to_leave.set()

    def _take_progress(self, one: Deployment, agent: JoinedAgent, progress: join.Progress) -> None:
        agent.progress = progress
        one.plan.models[0].content.adopt(printable(progress.digest, 64))
        if progress.state == "serving":  # though perhaps only another controller so far
            one.router.stop_refusing()
        elif progress.state in ("failed", "full") and one.state in ("serving", "leaving"):
            if len(self._manager.versions) > 1:  # or else the host is about to give up
                cause = printable(progress.cause, 1000)
                _log.warning("%s cannot run on %s: %s", one.name, agent.name, cause)
            if self._deserted and self._deserted.when() < asyncio.get_running_loop().time():
                self._give_up()

    async def _see_off(self, host: JoinedHost) -> None:
        """Its streams move to other workers. While there are none, they finish where they are."""
        await host.wants_to_leave.wait()
        while True:
            is_needed = False
            for one, agent in self._agents_of(host):
                for worker in (workers := one.fleet.workers_of(agent)):
                    if not worker.is_drained:
                        worker.is_drained = True
                        one.fleet.notify(worker)
                for worker in workers if one.router.can_serve else ():
                    one.router.evacuate(worker)
                is_needed |= any(worker.jobs or worker.is_donating for worker in workers)
            if not is_needed:
                return
            await asyncio.sleep(0.05)

    def _notice(self, worker: Worker | None) -> None:
        if not (
            worker and worker.state == "ready" and isinstance(agent := worker.host, JoinedAgent)
        ):
            return
        if worker.id not in agent.announced:
            agent.announced.add(worker.id)
            cpus, kernels = format_list(worker.placement.cpus), printable(worker.instruction_set)
            _log.info("worker %d is ready on %s: CPUs %s, %s", worker.id, agent.name, cpus, kernels)
            for warning in set(self._manager.fleet_with(worker.id).warnings) - self._warned:
                self._warned.add(warning)
                _log.warning("on %s: %s", agent.name, printable(warning, 400))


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
