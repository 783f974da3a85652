"""Runs the gRPC front end: paddock.v1, health and reflection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from importlib.util import find_spec

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from paddock.controller.api.grpc.calls import Gate
from paddock.controller.api.grpc.service import Admin, Inference
from paddock.controller.deploying.admin import ModelAdmin
from paddock.controller.metrics.status import StatusReporter
from paddock.controller.requests.request import MAX_REQUEST_BYTES
from paddock.controller.requests.service import RequestService
from paddock.controller.security.access import Access
from paddock.controller.security.admin_key import handing_out
from paddock.controller.security.ports import Ports
from paddock.host.network.sockets import listen_on
from paddock.proto import inference_pb2 as api
from paddock.proto import inference_pb2_grpc as api_grpc

_SERVICES = [service.full_name for service in api.DESCRIPTOR.services_by_name.values()]
_OPTIONS = [
    # By default gRPC shares a port with any other gRPC server, and each gets some of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_send_message_length", -1),
    # By default it hangs up on a client that pings more often than every five minutes.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # With the probe, a call's window grows to megabytes that it can send before we ask for them.
    ("grpc.http2.bdp_probe", 0),
]


@contextlib.asynccontextmanager
async def serving_grpc(
    ports: Ports,
    access: Access,
    service: RequestService,
    reporter: StatusReporter,
    admin: ModelAdmin,
) -> AsyncIterator[None]:
    server = grpc.aio.server(interceptors=[Gate(access, service)], options=_OPTIONS)
    names = list(_SERVICES)
    api_grpc.add_InferenceServiceServicer_to_server(Inference(service, reporter), server)
    api_grpc.add_AdminServiceServicer_to_server(Admin(admin), server)
    if find_spec("smg_grpc_proto"):  # the `gateway` extra
        from paddock.controller.api.grpc import vllm_engine

        vllm_engine.VllmEngine(service, reporter).add_to(server)
        names.append(vllm_engine.SERVICE_NAME)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    changed, states = asyncio.Event(), health_pb2.HealthCheckResponse
    reporter.observers.append(changed.set)

    async def publish_health() -> None:
        for name in ("", *names):
            await checks.set(name, states.SERVING if reporter.is_ready() else states.NOT_SERVING)

    async def follow_readiness() -> None:
        while True:
            await changed.wait()
            changed.clear()
            await publish_health()

    host, port = ports.grpc.getsockname()[:2]
    listen_on(server, ports.grpc, ports.tls.grpc if ports.tls else None, "--grpc-port")
    await checks.set("liveness", states.SERVING)
    await publish_health()
    follower = asyncio.create_task(follow_readiness())
    await server.start()
    try:
        with handing_out(access.own_admin_key, host, port):
            yield
    finally:
        follower.cancel()
        await server.stop(grace=1)
