"""A worker's stream to one of its controllers."""

import contextlib
import hmac
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import grpc

from paddock.contract import wire
from paddock.contract.outputs import StepOutput
from paddock.contract.requests import CacheQuery, Work
from paddock.contract.supervision import Dial
from paddock.proto import worker_pb2 as pb
from paddock.proto.worker_pb2_grpc import WorkerServiceStub

_HEARTBEAT_SECONDS, _QUIET_SECONDS = 1.0, 0.2
# So that a controller that cannot be reached is not called in a tight loop.
_REDIAL_SECONDS = 0.5
# The controller gives up a silent donor far sooner, but a query may first wait for its turn.
_QUERY_SECONDS = 30
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
_Outgoing = StepOutput | pb.ConnectRequest | Literal["wake", "close"]


class Mail(NamedTuple):
    link: "Link"
    work: Work | Literal["accepted", "closed"]


class Link:
    """gRPC's threads do the sending and receiving, while the engine is in the kernels."""

    def __init__(
        self,
        dial: Dial,
        hello: pb.Hello,
        progress: Callable[[], int],
        deliver: Callable[[Mail], None],
        supply: Callable[[CacheQuery], bytes],
    ) -> None:
        self.token, self.caller = dial.token, dial.caller
        self.is_accepted = self.is_serving = False
        self.sent_at = 0.0  # 0 while it is owed a step
        self._is_busy = False
        self._progress, self._supply = progress, supply
        self._outbox = queue.SimpleQueue[_Outgoing]()
        options = list(dict([*_OPTIONS, *dial.options]).items())
        if dial.tls:
            credentials = grpc.ssl_channel_credentials(*(pem.encode() for pem in dial.tls))
            self._channel = grpc.secure_channel(dial.address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(dial.address, options)
        (own := pb.Hello(version=wire.VERSION, token=dial.token)).MergeFrom(hello)
        self._stub = WorkerServiceStub(self._channel)
        stream = self._stub.Connect(self._outgoing(own))
        arguments = stream, dial.countersign, deliver
        threading.Thread(target=self._read, args=arguments, daemon=True).start()

    @property
    def is_busy(self) -> bool:
        """While it is, heartbeats go through silences. Otherwise nothing wakes up."""
        return self._is_busy

    @is_busy.setter
    def is_busy(self, is_busy: bool) -> None:
        was_busy, self._is_busy = self._is_busy, is_busy
        if is_busy and not was_busy:
            self._outbox.put("wake")

    def send(self, step: StepOutput) -> None:
        """A step without news for this controller only tells of the room, which can wait."""
        has_news = step.outputs or step.admitted or any(step.blocks) or any(step.tails)
        is_due = (now := time.monotonic()) - self.sent_at > _QUIET_SECONDS or not self._is_busy
        if has_news or is_due or step.preemptions or step.drafted_tokens:
            self.sent_at = now
            self._outbox.put(step)

    def ask(self, queries: Sequence[CacheQuery]) -> Iterator[bytes]:
        """All at once, for any thread. The answers end early if the controller has gone."""
        calls = deque[Any]()
        try:
            for query in queries:
                request = pb.ReadCacheRequest(**query._asdict())
                calls.append(self._stub.ReadCache.future(request, _QUERY_SECONDS))
            while calls:
                yield calls.popleft().result().data
        except (grpc.RpcError, grpc.FutureCancelledError, ValueError):  # the last, once closed
            return
        finally:
            for call in calls:
                call.cancel()

    def close(self) -> None:
        self._outbox.put("close")
        self._channel.close()

    def _outgoing(self, hello: pb.Hello) -> Iterator[pb.ConnectRequest]:
        yield pb.ConnectRequest(hello=hello)
        while True:
            try:
                message = self._outbox.get(timeout=_HEARTBEAT_SECONDS if self._is_busy else None)
            except queue.Empty:
                yield pb.ConnectRequest(heartbeat=self._progress())
                continue
            if isinstance(message, StepOutput):
                yield pb.ConnectRequest(step=wire.encode_step(message))
            elif isinstance(message, pb.ConnectRequest):
                yield message
            elif message == "close":
                return

    def _read(self, stream: Any, countersign: str, deliver: Callable[[Mail], None]) -> None:
        with contextlib.suppress(grpc.RpcError):
            given = dict(stream.initial_metadata() or ()).get("countersign", "")
            if hmac.compare_digest(given, countersign):
                deliver(Mail(self, "accepted"))
                for message in stream:
                    if message.HasField("query"):
                        self._answer(message.query)
                    else:
                        deliver(Mail(self, wire.decode_work(message.work)))
                    del message  # it may be large, and the next one far off
        time.sleep(0 if self.is_serving else _REDIAL_SECONDS)
        deliver(Mail(self, "closed"))

    def _answer(self, query: pb.ReadCacheRequest) -> None:
        data = self._supply(CacheQuery(query.ticket, query.keys, query.start, query.size))
        self._outbox.put(pb.ConnectRequest(answer=pb.ReadCacheResponse(id=query.id, data=data)))
