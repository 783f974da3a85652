"""A host's stream to the controller at one address."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator

import grpc

from paddock.affinity import read_topology
from paddock.contract.errors import PaddockError
from paddock.contract.wire import VERSION
from paddock.host.joining.diagnosis import diagnose, not_a_join_port
from paddock.host.joining.dialer import Dialer
from paddock.host.joining.messages import encode_nodes
from paddock.host.joining.trust import Invitation, printable
from paddock.proto import join_pb2 as join
from paddock.proto.join_pb2_grpc import HostServiceStub

_HANDSHAKE_SECONDS = 10
_INSTANCE = secrets.token_hex(8)


class Lost(Exception):
    """The controller cannot be reached, or has gone."""


class Call:
    def __init__(self, invitation: Invitation, channel: grpc.aio.Channel) -> None:
        self.instance = ""  # of the controller
        self._invitation, self._stream = invitation, HostServiceStub(channel).Join()

    async def shake_hands(self, name: str) -> None:
        token = secrets.token_hex(16)
        greeting = join.Greeting(version=VERSION, name=name, token=token, instance=_INSTANCE)
        greeting.nodes.extend(encode_nodes(read_topology()))
        await self.write(join.JoinRequest(greeting=greeting))
        welcome = (await self.read()).welcome
        expected = self._invitation.keys.countersign(token)
        if not secrets.compare_digest(welcome.countersign.encode(), expected.encode()):
            raise PaddockError(f"what answers at {self._invitation.address} lacks the join secret")
        self.instance = welcome.instance

    async def write(self, message: join.JoinRequest) -> None:
        """If the stream has ended, the next read says why."""
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self._stream.write(message)

    async def read(self) -> join.JoinResponse:
        try:
            message = await self._stream.read()
        except grpc.aio.AioRpcError as error:
            details, address = printable(error.details() or "", 1000), self._invitation.address
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise PaddockError(
                    f"the controller at {address} refuses this host: {details}"
                ) from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise not_a_join_port(self._invitation) from None
            raise Lost(details) from None
        if not isinstance(message, join.JoinResponse):
            raise Lost("it has stopped")
        return message


@contextlib.asynccontextmanager
async def calling(invitation: Invitation, dialer: Dialer, name: str) -> AsyncIterator[Call]:
    """Raises Lost, or if trying again would not help, PaddockError."""
    async with dialer.open_channel() as channel:
        call = Call(invitation, channel)
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await call.shake_hands(name)
        except TimeoutError:
            raise Lost("it does not answer") from None
        except Lost as lost:
            raise Lost(await diagnose(invitation, bool(dialer.authorities), str(lost))) from None
        yield call
