"""What the controller costs for each token, with simulated workers and clients on another core."""

import argparse
import asyncio
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from fleets import MODEL

from paddock.affinity import Wishes, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.observing import Whereabouts
from paddock.contract.engine_config import EngineConfig
from paddock.contract.supervision import Command, WorkerReport
from paddock.controller import event_loop
from paddock.controller.api.http.connection import Connection
from paddock.controller.api.http.server import serving_http
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.metrics.status import StatusReporter
from paddock.controller.requests.service import RequestService
from paddock.controller.routing.router import Router
from paddock.controller.security.access import Access
from paddock.controller.security.ports import claim_ports
from paddock.controller.served_model import ModelRegistry, ServedModel
from paddock.controller.server import settle_interpreter
from paddock.controller.settings import ListenSettings, RequestSettings, ServiceSettings
from paddock.host.fitting import Reserve
from paddock.host.planning import Machine, plan_host
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub.locate import locate


class SimulatedHost:
    """In place of telling a worker where to call, it tells the simulated world."""

    name = ""
    world: subprocess.Popen[str]

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def command(self, command: Command) -> None:
        if command.kind == "call":
            dial = self._fleet.local_dial(command.text)
            print(json.dumps([dial.address, dial.token]), file=self.world.stdin, flush=True)

    async def observe(self) -> dict[int, Whereabouts]:
        return {}


def timed(call: Any, seconds: list[float]) -> Any:
    def run(*arguments: object) -> None:
        started = time.perf_counter()
        call(*arguments)
        seconds.append(time.perf_counter() - started)

    return run


async def measure(arguments: argparse.Namespace) -> None:
    listen, metrics = ListenSettings(grpc_port=0, http_port=0), Metrics()
    checkpoint, ports = Checkpoint.open(locate(MODEL["model"])), claim_ports(listen)
    machine = Machine(read_topology(), read_limits(), Wishes(workers=1), Claims(create=False))
    plan = plan_host([checkpoint], EngineConfig(), machine, Reserve(0))
    config = plan.config_for(placement := plan.plan.workers[0])
    orders = vars(arguments) | {"http_port": ports.http.getsockname()[1]}
    print(json.dumps(orders), file=SimulatedHost.world.stdin, flush=True)
    router, decisions = Router(metrics), list[float]()
    fleet = Fleet(router, plan.config, plan.footprint.specs[0], metrics)
    model = ServedModel(MODEL["model"], checkpoint, plan.config, RequestSettings(), router)
    service = RequestService(ModelRegistry(model), ServiceSettings(), metrics)
    reporter, host = StatusReporter(service.models, metrics), SimulatedHost(fleet)

    def counts() -> tuple[float, float, float]:
        tokens = sum(worker.generated_tokens for worker in fleet.workers)
        return tokens, time.process_time(), time.perf_counter()

    async def efficiency(controllers: int) -> float:
        print(controllers, file=SimulatedHost.world.stdin, flush=True)
        await asyncio.sleep(2 * arguments.step_seconds)
        before = counts()
        await asyncio.sleep(1)
        return (counts()[0] - before[0]) / (counts()[1] - before[1])

    async with serving_http(ports, Access(listen), service, reporter), fleet.listening():
        for slot in range(arguments.workers):
            sizes = config.blocks, config.max_num_batched_tokens
            fleet.take_report(host, WorkerReport(slot, "loaded", placement, *sizes))
        settle_interpreter()
        await asyncio.sleep(10)
        with patch.object(router, "submit", timed(router.submit, decisions)):
            before = counts()
            await asyncio.sleep(arguments.seconds)
            tokens, cpu, wall = (b - a for a, b in zip(before, counts(), strict=True))
        pairs = [await efficiency(2) / await efficiency(1) for _ in range(arguments.pairs)]
        SimulatedHost.world.kill()
        if pairs:
            low, middle, high = statistics.quantiles(pairs)
            print(f"beside a second controller: {middle:.2f} (quartiles {low:.2f}, {high:.2f})")
        streams = sum(len(worker.jobs) for worker in fleet.workers)
        print(f"{len(fleet.workers)} workers and {streams} streams: {tokens / wall:.0f} tokens/s")
        print(f"{tokens / cpu:.0f} tokens a CPU-second, with the controller {cpu / wall:.0%} busy")
        median, p99 = statistics.median(decisions), statistics.quantiles(decisions, n=100)[-1]
        print(f"{len(decisions)} decisions: median {median * 1e3:.2f} ms, p99 {p99 * 1e3:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--step-seconds", type=float, default=0.1)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--pairs", type=int, default=0, help="without and with a second controller")
    parser.add_argument("--plain-asgi", action="store_true", help="wake a task for each token")
    arguments = parser.parse_args()
    if arguments.plain_asgi:
        patch.object(
            Connection, "is_clear", property(lambda _: False, lambda *_: None), create=True
        ).start()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    ours, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    script = Path(__file__).with_name("simulated_world.py")
    SimulatedHost.world = subprocess.Popen(
        [sys.executable, script], stdin=subprocess.PIPE, text=True
    )
    os.sched_setaffinity(0, [ours])
    try:
        event_loop.run(measure(arguments))
    finally:
        SimulatedHost.world.kill()


if __name__ == "__main__":
    main()
