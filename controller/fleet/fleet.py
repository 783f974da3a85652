"""A model's workers, as their agents report them, and the socket that local ones call."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import grpc

from paddock.contract import wire
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import RequestError
from paddock.contract.supervision import Dial, WorkerReport
from paddock.controller.fleet.connection import Connection, Stream
from paddock.controller.fleet.host import Host
from paddock.controller.fleet.relay import Call, Relays, read_cache
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.routing.router import Router
from paddock.controller.routing.worker import Worker
from paddock.models.graph.cache import CacheSpec
from paddock.proto import worker_pb2 as pb
from paddock.proto.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server

# Scores for a long prompt are far above gRPC's default of 4 MiB.
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


class Fleet(WorkerServiceServicer):
    """It keeps the router's list of workers. Starting and replacing them is for their agents."""

    def __init__(
        self,
        router: Router,
        config: EngineConfig,
        spec: CacheSpec,
        metrics: Metrics,
        ids: Iterator[int] | None = None,
    ) -> None:
        """All the fleets of a server take their workers' `ids` from one source."""
        self.router, self.workers = router, router.workers
        self.relays = Relays()
        self.observers: list[Callable[[Worker], None]] = []
        self._config, self._spec, self._metrics = config, spec, metrics
        # An abstract socket leaves no file behind, even after SIGKILL. Anyone on the host can
        # connect to one, which is why workers bring a token.
        self._address = f"unix-abstract:paddock-{secrets.token_hex(8)}"
        self._ids = ids or itertools.count()
        self._connections: dict[tuple[Host, int], Connection] = {}
        self._rolling = asyncio.Lock()
        self._has_stopped = False

    @property
    def warnings(self) -> list[str]:
        connections = self._connections.values()
        return list(dict.fromkeys(text for one in connections for text in one.warnings))

    def local_dial(self, token: str) -> Dial:
        return Dial(self._address, token)

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        server = grpc.aio.server(options=_OPTIONS)
        add_WorkerServiceServicer_to_server(self, server)
        server.add_insecure_port(self._address)
        await server.start()
        try:
            yield
        finally:
            self.stop()
            await server.stop(grace=None)

    def workers_of(self, host: Host) -> list[Worker]:
        return [worker for worker in self.workers if worker.host is host]

    def awaits_calls_from(self, host: Host) -> bool:
        """Workers that serve another controller may not have reached this one yet."""
        return any(worker.state == "starting" for worker in self.workers_of(host))

    def take_report(self, host: Host, report: WorkerReport) -> None:
        place = host, report.slot
        if report.state == "retired":
            if connection := self._connections.get(place):
                self._remove([place], self.router.evacuate)
                connection.let_go()
        elif not self._has_stopped:
            if place not in self._connections:
                config = replace(
                    self._config, blocks=report.blocks, max_num_batched_tokens=report.token_budget
                )
                worker = Worker(next(self._ids), report.placement, config, self._spec, host)
                self.workers.append(worker)
                self._connections[place] = Connection(
                    worker, host, report, self.router, self._metrics, self.relays, self.notify
                )
            self._connections[place].take_report(report)

    def dismiss(self, host: Host) -> None:
        """Forgets a host that has gone, and replays its requests. Its workers are not ended, so
        that their caches stay warm.
        """
        places = [one for one in self._connections if one[0] is host]
        for connection in self._remove(places, self.router.worker_lost):
            connection.hang_up()

    def stop(self) -> None:
        """Fails the requests that are still open."""
        self._has_stopped = True
        for worker in self.workers:
            worker.state = "stopped"
        self.router.refuse("the server is shutting down")
        for connection in self._remove(list(self._connections), self.router.evacuate):
            connection.hang_up()

    def drain(self, worker_id: int, resume: bool = False) -> None:
        """Moves a worker's streams to the others, and sends it no more until it is resumed."""
        worker = (connection := self._find(worker_id)).worker
        if not resume and not any(one.serves for one in self.workers if one is not worker):
            raise RequestError(
                f"worker {worker_id} cannot be drained: no other is serving", "FAILED_PRECONDITION"
            )
        connection.command("resume" if resume else "drain")
        connection.set_drained(not resume)

    def at(self, host: Host, slot: int) -> Connection | None:
        return self._connections.get((host, slot))

    def expecting(self, token: str) -> Connection | None:
        for connection in self._connections.values():
            if connection.token and secrets.compare_digest(
                connection.token.encode(), token.encode()
            ):
                return connection
        return None

    async def restart(self, worker_ids: Sequence[int]) -> None:
        """Replaces these workers' processes, or all, one at a time. It stops at a failure."""
        async with self._rolling:
            for connection in list(map(self._find, worker_ids)) or list(self._connections.values()):
                if connection.worker.state == "ready":  # else it is getting a new process anyway
                    await connection.restart()

    async def Connect(self, request_iterator: object, context: Stream) -> None:  # type: ignore[override]
        await connect(context, lambda: [self], lambda _: "")

    async def ReadCache(self, request: pb.ReadCacheRequest, context: Call) -> pb.ReadCacheResponse:
        return await read_cache(request, context, [self.relays])

    def notify(self, worker: Worker) -> None:
        for observer in self.observers:
            observer(worker)

    def _find(self, worker_id: int) -> Connection:
        for connection in self._connections.values():
            if connection.worker.id == worker_id:
                return connection
        known = ", ".join(str(worker.id) for worker in self.workers)
        raise RequestError(f"there is no worker {worker_id}; there are {known}", "NOT_FOUND")

    def _remove(
        self, places: list[tuple[Host, int]], move_jobs: Callable[[Worker], None]
    ) -> list[Connection]:
        connections = list(map(self._connections.pop, places))
        for connection in connections:
            connection.worker.state = "stopped"
            connection.close()
        for worker in (connection.worker for connection in connections):
            self.workers.remove(worker)
            move_jobs(worker)
            self._metrics.forget_worker(worker.id)
            self.notify(worker)
        return connections


async def connect(
    context: Stream, fleets: Callable[[], Iterable[Fleet]], countersign: Callable[[str], str]
) -> None:
    """Takes a worker's call, for whichever of the fleets has asked for it."""
    first = await context.read()
    hello = first.hello if isinstance(first, pb.ConnectRequest) else pb.Hello()
    if hello.version != wire.VERSION:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "wrong protocol version")
    for fleet in fleets():
        if connection := fleet.expecting(hello.token):
            await connection.converse(context, hello, countersign(hello.token))
            return
    await context.abort(grpc.StatusCode.PERMISSION_DENIED, "unknown worker")
