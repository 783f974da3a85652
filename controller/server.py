"""A server's life, from its settings to its last worker's exit."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Coroutine
from dataclasses import replace
from typing import Protocol

import uvloop

from paddock.affinity import plan, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.pinning import confine
from paddock.checkpoint import Checkpoint
from paddock.checkpoint.locate import locate
from paddock.controller.deployment import Deployment, fit
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.fleet.worker import Worker
from paddock.controller.generation.service import GenerationService
from paddock.controller.metrics import Metrics
from paddock.controller.ports import address_of, claim_ports
from paddock.controller.replanner import Replanner
from paddock.controller.settings import Settings
from paddock.controller.status import StatusReporter


class Onlooker(Protocol):
    """Whoever shows the start-up to the operator."""

    def say(self, line: str) -> None: ...

    def warn(self, line: str) -> None: ...

    def loading(self, workers: list[Worker]) -> None: ...

    def ready(
        self, deployment: Deployment, workers: list[Worker], grpc: str, http: str, chats: bool
    ) -> None: ...


def serve(settings: Settings, onlooker: Onlooker) -> None:
    """Serves until SIGINT or SIGTERM."""
    # A bad flag or a busy port should not cost a download.
    plan(read_topology(), read_limits(), replace(settings.wishes, kv_bytes=None))
    grpc_socket, http_socket = claim_ports(settings)
    with grpc_socket, http_socket:
        checkpoint = Checkpoint.open(locate(settings.model, settings.revision, onlooker.say))
        # Read again, since a download takes long enough for the free memory to change.
        claims = Claims()
        deployment = fit(settings, checkpoint, read_topology(), read_limits(), claims)
        onlooker.say(f"Loading {deployment.model_name}")
        confine(deployment.plan.controller_cpus)
        uvloop.run(_until_signalled(_run(deployment, claims, grpc_socket, http_socket, onlooker)))


async def _until_signalled(run: Coroutine[None, None, None]) -> None:
    serving = asyncio.create_task(run)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: serving.cancelling() or serving.cancel()
        )
    with contextlib.suppress(asyncio.CancelledError):
        await serving


async def _run(
    deployment: Deployment,
    claims: Claims,
    grpc_socket: socket.socket,
    http_socket: socket.socket,
    onlooker: Onlooker,
) -> None:
    addresses = address_of(grpc_socket, for_client=True), address_of(http_socket, for_client=True)
    metrics = Metrics()
    fleet = Fleet(deployment, metrics)
    fleet.observers.append(lambda _: onlooker.loading(fleet.workers))
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(fleet.running())
        onlooker.loading(fleet.workers)
        # Imported late, so that the workers boot meanwhile.
        from paddock.controller.api.grpc_api import serving_grpc
        from paddock.controller.api.http_server import serving_http

        service = GenerationService(deployment, fleet.router, metrics)
        reporter = StatusReporter(deployment, fleet.router, metrics)
        await stack.enter_async_context(serving_grpc(grpc_socket, service, reporter, fleet))
        await stack.enter_async_context(serving_http(http_socket, service, reporter))
        # First on the way out, so that open requests get their error while the ports still answer.
        stack.push_async_callback(fleet.stop)

        await fleet.started()
        gc.freeze()
        for warning in (*deployment.notes, *fleet.warnings):
            onlooker.warn(warning)
        for setting in service.defaults.unapplied:
            onlooker.warn(f"{setting} in the model's generation_config.json is not applied")
        onlooker.ready(deployment, fleet.workers, *addresses, service.tokenizer.has_chat_template)
        await Replanner(deployment, fleet, claims).run()
