"""Starts servers, and loads them over gRPC, for the benchmarks of a whole fleet."""

import contextlib
from typing import Any

from paddock.bench.report import summarise
from paddock.bench.runner import run_tasks
from paddock.bench.targets import GrpcTarget
from paddock.bench.workloads import Task
from paddock.clients.client import AsyncClient
from paddock.own_server import OwnServer, own_server

# Small and fast, so that whatever the controller costs shows the most.
MODEL = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "weights": "int4",
    "prompt_lookup": "false",
}
VOCAB_SIZE = 49152
KV_BYTES_PER_TOKEN = 23040


def serving(**settings: object) -> contextlib.AbstractContextManager[OwnServer]:
    texts = {name: str(value) for name, value in settings.items()}
    return own_server(MODEL | texts, lambda warning: None)


def client_of(server: OwnServer) -> AsyncClient:
    return AsyncClient(server.grpc, api_key=server.api_key)


async def send(
    server: OwnServer, tasks: list[Task], at_once: int, arrivals: list[float] | None = None
) -> dict[str, Any]:
    target = GrpcTarget(server.grpc, None, {}, {"api_key": server.api_key})
    summary = summarise(await run_tasks(target, tasks, arrivals or [0.0] * len(tasks), at_once))
    await target.close()
    assert not summary["failed"], summary["errors"]
    return summary
