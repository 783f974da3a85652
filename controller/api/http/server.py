"""Runs the HTTP front end on uvicorn, inside the controller's event loop."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Iterator

import uvicorn

from paddock.contract.errors import PaddockError
from paddock.controller.api.http.app import make_app
from paddock.controller.api.http.connection import MAX_HEAD_BYTES, Connection
from paddock.controller.api.http.gate import gated
from paddock.controller.metrics.status import StatusReporter
from paddock.controller.requests.service import RequestService
from paddock.controller.security.access import Access
from paddock.controller.security.ports import Ports

# Longer than load balancers and client pools keep a connection, so they never reuse a closed one.
_KEEP_ALIVE_SECONDS = 620
_LAST_WRITE_SECONDS = 1


class _QuietServer(uvicorn.Server):
    """Leaves signals to the controller, and does not wake ten times a second when idle."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stop = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self.stop.wait()


@contextlib.asynccontextmanager
async def serving_http(
    ports: Ports, access: Access, service: RequestService, reporter: StatusReporter
) -> AsyncIterator[None]:
    # It would warn of each bad request and each offer of HTTP/2, without limit.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    config = uvicorn.Config(
        gated(
            make_app(service, reporter), access, service.calls, lambda: service.models.sole_digest
        ),
        http=functools.partial(Connection, service.calls),  # type: ignore[arg-type]
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    config.load()
    config.ssl, claimed = ports.tls.http if ports.tls else None, ports.http
    try:
        claimed.listen(config.backlog)
    except OSError:  # a server that started at the same moment got there first
        port = claimed.getsockname()[1]
        raise PaddockError(f"port {port} is already in use; choose another --http-port") from None
    server = _QuietServer(config)
    task = asyncio.create_task(server.serve([claimed]))
    try:
        yield
    finally:
        server.stop.set()
        if not (await asyncio.wait([task], timeout=_LAST_WRITE_SECONDS))[0]:
            for connection in list(server.server_state.connections):
                connection.transport.abort()
        await task
