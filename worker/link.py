"""A worker's one stream to its controller."""

import contextlib
import hmac
import json
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from paddock.proto import worker_pb2 as pb
from paddock.proto.worker_pb2_grpc import WorkerServiceStub

_VERSION = max(pb.ProtocolVersion.values())
_HEARTBEAT_SECONDS = 1.0
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]


class LinkClosed(Exception):
    """The controller has gone, or has sent this worker away."""


class Link:
    """gRPC's threads do the sending and receiving, while the engine is in the kernels."""

    def __init__(
        self,
        address: str,
        token: str,
        options: Sequence[tuple[str, int | str]] = (),
        tls: Sequence[str] = (),
        countersign: str | None = None,
    ) -> None:
        """The last two are for a joined host.

        `tls` has the authorities to trust, our key and our certificate, in PEM. The controller must
        know the `countersign`.
        """
        self._countersign = countersign
        self._outbox = queue.SimpleQueue[pb.ConnectRequest | None]()
        self._inbox = queue.SimpleQueue[pb.ConnectResponse | None]()
        self._progress: Callable[[], int] | None = None
        self.send(pb.ConnectRequest(hello=pb.Hello(version=_VERSION, token=token)))
        options = list(dict([*_OPTIONS, *options]).items())
        if tls:
            credentials = grpc.ssl_channel_credentials(*(pem.encode() for pem in tls))
            self._channel = grpc.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        stream = WorkerServiceStub(self._channel).Connect(self._outgoing())
        self._reader = threading.Thread(target=self._read, args=[stream], daemon=True)
        self._reader.start()

    def send(self, message: pb.ConnectRequest) -> None:
        self._outbox.put(message)

    def receive(self) -> pb.ConnectResponse:
        message = self._inbox.get()
        if message is None:
            raise LinkClosed
        return message

    def successor(self) -> "Link":
        """Waits until the joined host that started us has found its next controller."""
        if self._countersign is None or not (line := sys.stdin.readline()):
            raise LinkClosed
        self._channel.close()
        return Link(**json.loads(line))

    def has_mail(self) -> bool:
        return not self._inbox.empty()

    @contextlib.contextmanager
    def beating(self, progress: Callable[[], int]) -> Iterator[None]:
        """Sends heartbeats through silences. Outside it, nothing wakes up."""
        self._progress = progress
        self.send(_heartbeat(progress))
        try:
            yield
        finally:
            self._progress = None

    def fail(self, reason: str) -> int:
        """Tells the controller why this worker is leaving, and returns an exit status."""
        self.send(pb.ConnectRequest(failed=pb.Failed(reason=reason)))
        self._reader.join(timeout=5)
        return 1

    def _outgoing(self) -> Iterator[pb.ConnectRequest]:
        while True:
            try:
                message = self._outbox.get(timeout=_HEARTBEAT_SECONDS if self._progress else None)
                if message is None:
                    return
                yield message
            except queue.Empty:
                if progress := self._progress:
                    yield _heartbeat(progress)

    def _read(self, stream: Any) -> None:
        with contextlib.suppress(grpc.RpcError):
            given = dict(stream.initial_metadata() or ()).get("countersign", "")
            if hmac.compare_digest(given, self._countersign or ""):
                for message in stream:
                    self._inbox.put(message)
        self._inbox.put(None)
        self._outbox.put(None)


def _heartbeat(progress: Callable[[], int]) -> pb.ConnectRequest:
    return pb.ConnectRequest(heartbeat=pb.Heartbeat(progress=progress()))
