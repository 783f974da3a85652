"""A host's side of joining: finds the controller, follows its orders, and finds it again."""

import asyncio
import contextlib
import logging
import secrets
import signal
import socket
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, cast

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from paddock.affinity import PlacementError, plan, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.pinning import confine
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import Command, WorkerReport
from paddock.contract.wire import VERSION
from paddock.host.agent import Agent
from paddock.host.joining.diagnosis import diagnose, not_a_join_port
from paddock.host.joining.dialer import Dialer
from paddock.host.joining.messages import encode_observations, encode_report
from paddock.host.joining.terms import meet
from paddock.host.joining.trust import Invitation, printable
from paddock.host.network.sockets import bind, listen_on
from paddock.host.settings import JoinerSettings
from paddock.limits.threads import in_thread
from paddock.proto import join_pb2 as join
from paddock.proto.join_pb2_grpc import HostServiceStub

Stream = grpc.aio.StreamStreamCall[join.JoinRequest, join.JoinResponse]

_log = logging.getLogger("paddock")

_RETRY_SECONDS = 0.5
_HANDSHAKE_SECONDS = 10
_States = health_pb2.HealthCheckResponse


class _Lost(Exception):
    """The controller cannot be reached, or has gone."""


def run(settings: JoinerSettings, invitation: Invitation) -> None:
    """Serves the controller until SIGINT or SIGTERM. Raises if it refuses this host."""
    # A bad flag should not wait for a controller.
    plan(
        read_topology(),
        read_limits(),
        replace(settings.placement.wishes(settings.device), kv_bytes=None),
    )
    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(_Joiner(settings, invitation).run())


class _Joiner:
    def __init__(self, settings: JoinerSettings, invitation: Invitation) -> None:
        self._settings = settings
        self._invitation = invitation
        self._dialer = Dialer(settings.joining, invitation)
        self._limits, self._claims = read_limits(), Claims()  # before we narrow our own mask
        self._terms = join.Terms()
        self._agent: Agent | None = None
        self._supervising: asyncio.Task[None] | None = None
        self._outbox: asyncio.Queue[join.JoinRequest] | None = None  # to the current controller
        self._is_serving = False
        self._health = health.aio.HealthServicer()
        self._is_leaving = False
        self._last_contact = time.monotonic()
        self._last_complaint = ""

    async def run(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number, task)
        async with self._answering_probes():
            try:
                while not self._is_leaving:
                    try:
                        await self._serve_one_controller()
                    except _Lost as lost:
                        await self._wait(str(lost))
            finally:
                await self._stop_agent()

    def _stop(self, number: int, task: asyncio.Task[None]) -> None:
        """The first SIGTERM lets the controller move our streams away. All else ends us at once."""
        if number == signal.SIGTERM and self._outbox and not self._is_leaving:
            self._is_leaving = True
            self._outbox.put_nowait(join.JoinRequest(leaving=True))
            asyncio.get_running_loop().call_later(self._settings.shutdown_timeout, task.cancel)
        elif not task.cancelling():
            task.cancel()

    async def _wait(self, cause: str) -> None:
        if self._is_leaving:
            return
        problem = f"no controller at {self._invitation.address}: {cause}"
        if 0 < self._settings.joining.join_timeout < time.monotonic() - self._last_contact:
            raise PaddockError(problem)
        if problem != self._last_complaint:
            _log.warning("%s; trying again", problem)
        self._last_complaint = problem
        await asyncio.sleep(_RETRY_SECONDS)

    async def _serve_one_controller(self) -> None:
        async with self._dialer.open_channel() as channel:
            stream: Stream = HostServiceStub(channel).Join()
            try:
                async with asyncio.timeout(_HANDSHAKE_SECONDS):
                    terms = await self._shake_hands(stream)
            except TimeoutError:
                raise _Lost("it does not answer") from None
            except _Lost as lost:
                has_authorities = bool(self._dialer.authorities)
                raise _Lost(await diagnose(self._invitation, has_authorities, str(lost))) from None
            self._last_complaint = ""
            try:
                await self._serve(stream, terms)
            finally:
                self._last_contact = time.monotonic()

    async def _serve(self, stream: Stream, terms: join.Terms) -> None:
        """The same terms keep the same workers, with their caches."""
        terms.ClearField("countersign")
        if terms != self._terms:
            await self._stop_agent()
            try:
                chosen = await in_thread(
                    lambda: meet(terms, self._settings, self._limits, self._claims)
                )
            except (PaddockError, PlacementError) as error:
                await _write(stream, join.JoinRequest(failure=str(error)))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stream.code(), _RETRY_SECONDS)  # until it has arrived
                raise
            confine(chosen.plan.controller_cpus)
            self._terms, self._agent = terms, Agent(chosen, self._dialer.dial)
            self._supervising = asyncio.create_task(_supervise(self._agent))
        assert self._agent and self._supervising
        agent, outbox = self._agent, asyncio.Queue[join.JoinRequest]()
        outbox.put_nowait(
            join.JoinRequest(workers=len(agent.supervisors), digest=agent.model_digest)
        )
        talking = [
            asyncio.create_task(one)
            for one in (self._obey(stream, agent, outbox), _speak(stream, outbox))
        ]
        self._outbox = outbox
        agent.attach(self._report)
        try:
            done, _ = await asyncio.wait(
                [*talking, self._supervising], return_when="FIRST_COMPLETED"
            )
            if self._supervising in done:
                outbox.put_nowait(join.JoinRequest(failure=str(self._supervising.exception())))
                await asyncio.wait(talking[:1], timeout=_RETRY_SECONDS)  # until it has arrived
                self._supervising.result()
            done.pop().result()
        finally:
            for task in talking:
                task.cancel()
            self._outbox, self._is_serving = None, False
            agent.attach(None)
            await asyncio.gather(*talking, return_exceptions=True)
            await self._health.set("", _States.NOT_SERVING)

    def _report(self, report: WorkerReport) -> None:
        assert self._agent and self._outbox
        self._outbox.put_nowait(join.JoinRequest(report=encode_report(report)))
        states = {one.report.state for one in self._agent.supervisors}
        if (is_serving := states == {"serving"}) != self._is_serving:
            self._is_serving = is_serving
            if is_serving:
                _log.info("serving the controller at %s", self._invitation.address)
            state = _States.SERVING if is_serving else _States.NOT_SERVING
            self._publishing = asyncio.create_task(self._health.set("", state))

    async def _stop_agent(self) -> None:
        if self._agent and self._supervising:
            self._supervising.cancel()
            await self._agent.stop()
        self._terms, self._agent = join.Terms(), None

    async def _shake_hands(self, stream: Stream) -> join.Terms:
        name = self._settings.joining.host_name or socket.gethostname()
        greeting = join.Greeting(version=VERSION, name=name, token=secrets.token_hex(16))
        await _write(stream, join.JoinRequest(greeting=greeting))
        terms = (await self._read(stream)).terms
        expected = self._invitation.keys.countersign(greeting.token)
        if not secrets.compare_digest(terms.countersign.encode(), expected.encode()):
            raise PaddockError(f"what answers at {self._invitation.address} lacks the join secret")
        return terms

    async def _obey(
        self, stream: Stream, agent: Agent, outbox: asyncio.Queue[join.JoinRequest]
    ) -> None:
        async def observe() -> None:
            seen = encode_observations(await agent.observe())
            outbox.put_nowait(join.JoinRequest(observations=seen))

        observing = None  # the controller asks for one at a time
        while True:
            if (message := await self._read(stream)).HasField("command"):
                sent = message.command
                self._dialer.renew(sent.authorities)
                agent.command(Command(sent.slot, sent.pid, cast(Any, sent.kind), sent.text))
            elif observing is None or observing.done():
                observing = asyncio.create_task(observe())

    async def _read(self, stream: Stream) -> join.JoinResponse:
        address = self._invitation.address
        try:
            message = await stream.read()
        except grpc.aio.AioRpcError as error:
            details = printable(error.details() or "", 1000)
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise PaddockError(
                    f"the controller at {address} refuses this host: {details}"
                ) from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise not_a_join_port(self._invitation) from None
            raise _Lost(details) from None
        if not isinstance(message, join.JoinResponse):
            raise _Lost("it has stopped")
        return message

    @contextlib.asynccontextmanager
    async def _answering_probes(self) -> AsyncIterator[None]:
        await self._health.set("", _States.NOT_SERVING)
        await self._health.set("liveness", _States.SERVING)
        if (port := self._settings.joining.health_port) is None:
            yield
            return
        server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        listen_on(
            server, bind(self._settings.health_host, port, "--health-port"), None, "--health-port"
        )
        await server.start()
        try:
            yield
        finally:
            await server.stop(grace=None)


async def _supervise(agent: Agent) -> None:
    await agent.started()
    await agent.follow_limits()


async def _speak(stream: Stream, news: asyncio.Queue[join.JoinRequest]) -> None:
    while True:
        await _write(stream, await news.get())


async def _write(stream: Stream, message: join.JoinRequest) -> None:
    """If the stream has ended, the next read says why."""
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await stream.write(message)
