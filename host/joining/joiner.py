"""A host's side of joining: finds its controllers, serves them, and finds them again."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from paddock.affinity import plan, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.notation import counted
from paddock.affinity.planning.following import follow_limits
from paddock.contract.errors import PaddockError
from paddock.host.agent import observe_all
from paddock.host.joining.calling import Call, Lost, calling
from paddock.host.joining.dialer import Dialer
from paddock.host.joining.hosting import Hosting
from paddock.host.joining.messages import encode_observations
from paddock.host.joining.session import Session
from paddock.host.joining.trust import Invitation
from paddock.host.network.sockets import bind, listen_on
from paddock.host.planning import Machine
from paddock.host.settings import JoinerSettings
from paddock.proto import join_pb2 as join

Invitations = Callable[[], Sequence[Invitation]]

_log = logging.getLogger("paddock")

_RETRY_SECONDS = 0.5
_States = health_pb2.HealthCheckResponse


def run(settings: JoinerSettings, invitations: Invitations) -> None:
    """Serves until SIGINT or SIGTERM. Raises if it is refused, and has no other controller."""
    # A bad flag should not wait for a controller.
    wishes = settings.placement.wishes(settings.device)
    plan(read_topology(), read_limits(), replace(wishes, kv_bytes=None))
    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(_Joiner(settings, invitations).run())


class _Joiner:
    def __init__(self, settings: JoinerSettings, invitations: Invitations) -> None:
        self._settings, self._invitations = settings, invitations
        self._limits, self._claims = read_limits(), Claims()  # before we narrow our own mask
        self._hosting = Hosting(settings, self._read_machine)
        self._hosting.on_change = self._publish_health
        self._calls: dict[str, asyncio.Task[None]] = {}  # by resolved address
        self._addresses: dict[Session, str] = {}
        self._problems: dict[str, str] = {}  # by address as given
        self._health = health.aio.HealthServicer()
        self._is_serving = self._is_leaving = False
        self._failure: PaddockError | None = None

    async def run(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number, task)
        async with self._answering_probes():
            chores = [asyncio.create_task(one) for one in (self._host(), self._keep_in_touch())]
            try:
                done, _ = await asyncio.wait(chores, return_when="FIRST_COMPLETED")
                done.pop().result()
            finally:
                for one in (tasks := [*chores, *self._calls.values()]):
                    one.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
                await self._hosting.stop()

    def _read_machine(self) -> Machine:
        topology, now, settings = read_topology(), read_limits(), self._settings
        limits = follow_limits(self._limits, now, topology)
        limits = replace(limits, free_memory=now.free_memory, memory_groups=now.memory_groups)
        return Machine(topology, limits, settings.placement.wishes(settings.device), self._claims)

    def _stop(self, number: int, task: asyncio.Task[None]) -> None:
        """The first SIGTERM lets controllers move our streams away. All else ends us at once."""
        if number == signal.SIGTERM and self._hosting.sessions and not self._is_leaving:
            self._is_leaving = True
            self._tell_all(join.JoinRequest(leaving=True))
            asyncio.get_running_loop().call_later(self._settings.shutdown_timeout, task.cancel)
        elif not task.cancelling():
            task.cancel()

    def _tell_all(self, message: join.JoinRequest) -> None:
        for session in self._hosting.sessions:
            session.outbox.put_nowait(message)

    async def _host(self) -> None:
        try:
            await self._hosting.run()
        except PaddockError as error:
            self._is_leaving = True
            self._tell_all(join.JoinRequest(failure=str(error)))
            self._failure = error
            await asyncio.sleep(_RETRY_SECONDS)  # until it has arrived
            raise

    async def _keep_in_touch(self) -> None:
        """With every address of every name. It returns when the host has left."""
        sessions, last_contact = self._hosting.sessions, time.monotonic()
        while sessions or not self._is_leaving:
            for target, task in list(self._calls.items()):
                if task.done() and not self._is_leaving:
                    self._calls.pop(target).result()
            if sessions:
                last_contact = time.monotonic()
            elif (
                self._problems
                and 0 < self._settings.joining.join_timeout < time.monotonic() - last_contact
            ):
                raise PaddockError("; ".join(self._problems.values()))
            for invitation in () if self._is_leaving else self._invitations():
                for target in set(await self._resolve(invitation.address)) - self._calls.keys():
                    own = replace(invitation, resolved=target)
                    self._calls[target] = asyncio.create_task(self._call(own))
            await asyncio.sleep(_RETRY_SECONDS)
        if self._failure:
            raise self._failure

    async def _resolve(self, address: str) -> list[str]:
        host, _, port = address.rpartition(":")
        try:
            found = await asyncio.to_thread(
                socket.getaddrinfo, host.strip("[]"), port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError):
            self._complain(address, f"no controller at {address}: the name is not known")
            return []
        hosts = (socket.getnameinfo(one[4][:4], socket.NI_NUMERICHOST)[0] for one in found)
        return [f"[{one}]:{port}" if ":" in one else f"{one}:{port}" for one in hosts]

    def _complain(self, address: str, problem: str) -> None:
        """Not of a name's other addresses, while one of them answers."""
        if address not in self._addresses.values() and problem != self._problems.get(address):
            self._problems[address] = problem
            _log.warning("%s; trying again", problem)

    async def _call(self, invitation: Invitation) -> None:
        address, dialer = invitation.address, Dialer(self._settings.joining, invitation)
        name = self._settings.joining.host_name or socket.gethostname()
        try:
            async with calling(invitation, dialer, name) as call:
                if not (twin := self._session_with(call.instance)) and not self._is_leaving:
                    await self._serve(
                        call, Session(call.instance, dialer, self._publish_health), address
                    )
            while twin in self._hosting.sessions:
                await asyncio.sleep(_RETRY_SECONDS)
        except Lost as lost:
            if not self._is_leaving:
                self._complain(address, f"no controller at {address}: {lost}")
        except PaddockError as error:
            if len(self._calls) > 1:  # another may be about to answer
                await asyncio.sleep(2 * _RETRY_SECONDS)
            if not self._hosting.sessions:
                raise
            if str(error) != self._problems.get(invitation.target):
                self._problems[invitation.target] = str(error)
                _log.warning("%s", error)
            await asyncio.sleep(10 * _RETRY_SECONDS)

    def _session_with(self, instance: str) -> Session | None:
        return next((one for one in self._hosting.sessions if one.instance == instance), None)

    async def _serve(self, call: Call, session: Session, address: str) -> NoReturn:
        async def speak() -> NoReturn:
            while True:
                await call.write(await session.outbox.get())

        async def observe() -> None:
            seen = encode_observations(await observe_all(hosting.agents))
            session.outbox.put_nowait(join.JoinRequest(observations=seen))

        hosting, self._addresses[session] = self._hosting, address
        self._problems.pop(address, None)
        _log.info("joined the controller at %s", address)
        hosting.sessions.append(session)
        speaking, observing = asyncio.create_task(speak()), None
        try:
            hosting.follow()
            while True:
                if (message := await call.read()).HasField("command"):
                    session.take_command(message.version, message.command)
                elif message.HasField("terms"):
                    session.take_terms(message.terms)
                    hosting.follow()
                elif observing is None or observing.done():
                    observing = asyncio.create_task(observe())
        finally:
            speaking.cancel()
            del self._addresses[session]
            hosting.sessions.remove(session)
            session.close()
            if not self._is_leaving:
                hosting.follow()

    def _publish_health(self) -> None:
        if self._hosting.is_serving != self._is_serving:
            self._is_serving = not self._is_serving
            if self._is_serving:
                _log.info("serving %s", counted(len(self._hosting.sessions), "controller"))
            state = _States.SERVING if self._is_serving else _States.NOT_SERVING
            self._publishing = asyncio.create_task(self._health.set("", state))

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
