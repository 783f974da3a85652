"""A worker's one stream to its controller."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

import grpc

from paddock.proto import worker_pb2 as pb
from paddock.proto.worker_pb2_grpc import WorkerServiceStub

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

    def __init__(self, address: str, token: str) -> None:
        self._outbox = queue.SimpleQueue[pb.ConnectRequest]()
        self._inbox = queue.SimpleQueue[pb.ConnectResponse | None]()
        self._progress: Callable[[], int] | None = None
        self.send(pb.ConnectRequest(hello=pb.Hello(version=pb.PROTOCOL_VERSION_2, token=token)))
        self._channel = grpc.insecure_channel(address, _OPTIONS)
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
                yield self._outbox.get(timeout=_HEARTBEAT_SECONDS if self._progress else None)
            except queue.Empty:
                if progress := self._progress:
                    yield _heartbeat(progress)

    def _read(self, stream: Iterator[pb.ConnectResponse]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for message in stream:
                self._inbox.put(message)
        self._inbox.put(None)


def _heartbeat(progress: Callable[[], int]) -> pb.ConnectRequest:
    return pb.ConnectRequest(heartbeat=pb.Heartbeat(progress=progress()))
