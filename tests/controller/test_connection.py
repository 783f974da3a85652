"""The controller's end of a worker's stream, over real gRPC."""

import asyncio

import grpc
from engines import SMALL, spec_of

from paddock.affinity import Placement
from paddock.contract.supervision import WorkerReport
from paddock.contract.wire import VERSION
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.routing.router import Router
from paddock.proto import worker_pb2 as pb
from paddock.proto.worker_pb2_grpc import WorkerServiceStub


def test_a_hang_up_in_mid_greeting_ends_the_stream_cleanly(caplog):
    async def call():
        fleet = Fleet(Router(metrics := Metrics()), SMALL, spec_of(), metrics)
        host = type("Host", (), {"name": "", "command": lambda *_: None})()
        fleet.take_report(host, WorkerReport(0, "loaded", Placement.of_threads([()]), 16, 16))
        connection, loop = fleet.at(host, 0), asyncio.get_running_loop()
        connection.worker.learn_tiers = lambda *_: loop.call_soon(connection.hang_up)
        hello = pb.ConnectRequest(hello=pb.Hello(version=VERSION, token=connection.token))
        async with fleet.listening(), grpc.aio.insecure_channel(fleet.local_dial("").address) as to:
            await (stream := WorkerServiceStub(to).Connect(timeout=20)).write(hello)
            return await stream.code()

    assert asyncio.run(call()) == grpc.StatusCode.OK
    assert not caplog.records
