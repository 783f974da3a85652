"""All of a server's workers, and the socket that they call."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable

import grpc

from paddock.controller.deployment import Deployment
from paddock.controller.fleet.router import Router
from paddock.controller.fleet.supervisor import Stream, Supervisor
from paddock.controller.fleet.worker import Worker
from paddock.controller.metrics import Metrics
from paddock.proto import worker_pb2 as pb
from paddock.proto.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server

# Scores for a long prompt are far above gRPC's default of 4 MiB.
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


class Fleet(WorkerServiceServicer):
    def __init__(self, deployment: Deployment, metrics: Metrics) -> None:
        self.workers = [
            Worker(index, placement, deployment.load_for(placement))
            for index, placement in enumerate(deployment.plan.workers)
        ]
        self.router = Router(self.workers, metrics)
        self.observers: list[Callable[[Worker], None]] = []
        self._supervisors = [
            Supervisor(worker, self.router, metrics, self._notify) for worker in self.workers
        ]
        self._all_started = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for one in self._supervisors for text in one.warnings))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # An abstract socket leaves no file behind, even after SIGKILL. Anyone on the host can
        # connect to one, which is why workers bring a token.
        address = f"unix-abstract:paddock-{secrets.token_hex(8)}"
        server = grpc.aio.server(options=_OPTIONS)
        add_WorkerServiceServicer_to_server(self, server)
        server.add_insecure_port(address)
        await server.start()
        self._tasks = [asyncio.create_task(one.run(address)) for one in self._supervisors]
        await asyncio.sleep(0)  # the processes can boot while the caller goes on
        try:
            yield
        finally:
            await self.stop()
            await server.stop(grace=None)

    async def started(self) -> None:
        """Waits until every worker has been ready. Raises if one cannot start."""
        waiting = asyncio.create_task(self._all_started.wait())
        try:
            done, _ = await asyncio.wait([waiting, *self._tasks], return_when="FIRST_COMPLETED")
        finally:
            waiting.cancel()
        for task in done:
            task.result()

    async def stop(self) -> None:
        """Ends every worker, and fails the requests that are still open."""
        for worker in self.workers:
            worker.state = "stopped"
        self.router.refuse("the server is shutting down")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def Connect(self, request_iterator: object, context: Stream) -> None:  # type: ignore[override]
        first = await context.read()
        hello = first.hello if isinstance(first, pb.ConnectRequest) else pb.Hello()
        if hello.version != pb.PROTOCOL_VERSION_1:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "wrong protocol version")
        for supervisor in self._supervisors:
            expected = supervisor.token.encode()
            if expected and secrets.compare_digest(expected, hello.token.encode()):
                await supervisor.converse(context)
                return
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, "unknown worker")

    def _notify(self, worker: Worker) -> None:
        if all(one.state != "starting" for one in self.workers):
            self._all_started.set()
        for observer in self.observers:
            observer(worker)
