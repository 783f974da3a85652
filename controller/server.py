"""A server's life, from its settings to its last worker's exit."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
import warnings
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from paddock.affinity import ModelSize, Wishes, plan, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.notation import counted
from paddock.affinity.pinning import confine
from paddock.controller import event_loop
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.fleet.opening import Opening, opening_to_hosts
from paddock.controller.footprint import reserve_for
from paddock.controller.heap import tune_allocator
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.metrics.status import StatusReporter
from paddock.controller.requests.service import RequestService
from paddock.controller.routing.router import Router
from paddock.controller.routing.worker import Worker
from paddock.controller.security.access import Access
from paddock.controller.security.ports import Ports, claim_ports
from paddock.controller.served_model import ModelRegistry, ServedModel
from paddock.controller.settings import ListenSettings, Settings
from paddock.host.agent import Agent
from paddock.host.network.sockets import address_of
from paddock.host.planning import HostPlan, Machine, fetch_weights, plan_host
from paddock.models.opening import preview_models

_log = logging.getLogger("paddock")


class Started(NamedTuple):
    model: ServedModel
    reasons: Sequence[str]  # for the plan
    listen: ListenSettings
    grpc: str
    http: str


class Onlooker(Protocol):
    """Whoever shows the start-up to the operator."""

    def say(self, line: str) -> None: ...

    def warn(self, line: str) -> None: ...

    def loading(self, workers: list[Worker]) -> None: ...

    def ready(self, started: Started) -> None: ...


def serve(settings: Settings, onlooker: Onlooker) -> None:
    """Serves until SIGINT or SIGTERM."""
    # What Pillow has to say about a client's file, the client is told.
    warnings.filterwarnings("ignore", module="PIL")
    tune_allocator()
    # A bad flag or a busy port should not cost a download.
    wishes = Wishes(workers=0)
    if settings.has_own_workers:
        wishes = settings.placement.wishes(settings.engine.device)
        bare = ModelSize(uses_torch=settings.engine.uses_torch)
        plan(read_topology(), read_limits(), replace(wishes, kv_bytes=None), bare)
    access, ports = Access(settings.listen), claim_ports(settings.listen)
    # Each stream is a socket, and the usual soft limit of 1,024 is below even one worker's queue.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ports.grpc, ports.http, opening_to_hosts(settings) as opening:
        names = settings.models
        models = preview_models(
            names.model, names.revision, names.draft_model, settings.engine.sees, onlooker.say
        )
        machine = Machine(read_topology(), read_limits(), wishes, Claims())
        reserve = reserve_for(settings.service, models[0].config.vocab_size)
        if settings.has_own_workers:
            models = fetch_weights(
                names.listed, models, settings.engine, machine, reserve, onlooker.say
            )
        onlooker.say(f"Loading {settings.requests.served_model_name or names.model}")
        # Read again, since a download takes long enough for the free memory to change.
        chosen = plan_host(models, settings.engine, machine._replace(limits=read_limits()), reserve)
        confine(chosen.plan.controller_cpus)
        with contextlib.suppress(asyncio.CancelledError):
            event_loop.run(_run(settings, chosen, ports, access, opening, onlooker))


def settle_interpreter() -> None:
    # The event loop waits this long for the GIL, many times a step, while a thread has work.
    sys.setswitchinterval(0.00025)
    gc.freeze()
    # A step of many streams makes thousands of objects that die by their counts, uncollected.
    gc.set_threshold(50_000, 10, 10)


def _stop_on_signals(is_serving: asyncio.Event, drain: asyncio.Event) -> None:
    """The first SIGTERM drains a server that has started. Any other signal ends it at once."""
    task = asyncio.current_task()

    def handle(number: int) -> None:
        if number == signal.SIGTERM and is_serving.is_set() and not drain.is_set():
            drain.set()
        elif task and not task.cancelling():
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, handle, number)


async def _run(
    settings: Settings,
    chosen: HostPlan,
    ports: Ports,
    access: Access,
    opening: Opening | None,
    onlooker: Onlooker,
) -> None:
    addresses = address_of(ports.grpc, for_client=True), address_of(ports.http, for_client=True)
    is_serving, drain, metrics = asyncio.Event(), asyncio.Event(), Metrics()
    _stop_on_signals(is_serving, drain)
    router = Router(metrics, settings.service.routing, settings.service.max_queued)
    fleet = Fleet(router, chosen.config, chosen.footprint.specs[0], metrics)
    fleet.observers.append(lambda _: onlooker.loading(fleet.workers))
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(fleet.listening())
        agent = Agent(chosen, fleet.local_dial)
        stack.push_async_callback(agent.stop)
        agent.attach(partial(fleet.take_report, agent))
        await asyncio.sleep(0)  # which starts the processes
        # Imported late, so that the workers boot meanwhile.
        from paddock.controller.api.grpc.server import serving_grpc
        from paddock.controller.api.http.server import serving_http

        model = ServedModel(
            settings.models.model, chosen.models[0], chosen.config, settings.requests, router
        )
        service = RequestService(ModelRegistry(model), settings.service, metrics)
        reporter = StatusReporter(model, metrics)
        fleet.observers.append(lambda _: reporter.notify())
        await stack.enter_async_context(serving_grpc(ports, access, service, reporter, fleet))
        await stack.enter_async_context(serving_http(ports, access, service, reporter))
        # First on the way out, so that open requests get their error while the ports still answer.
        stack.callback(fleet.stop)
        stack.callback(service.calls.end_the_unaccepted)

        await agent.started()
        if opening:
            await stack.enter_async_context(
                opening.receiving(settings.models, chosen, fleet, onlooker.say)
            )
        settle_interpreter()
        for warning in (*chosen.notes, *fleet.warnings):
            onlooker.warn(warning)
        is_serving.set()
        onlooker.ready(Started(model, chosen.plan.reasons, settings.listen, *addresses))
        chores = [_drain(drain, service, reporter, settings.service.shutdown_timeout)]
        if opening and opening.ray:
            chores.append(opening.ray.run())
        if chosen.plan.workers:
            chores.append(agent.follow_limits())
        await _until_one_ends(chores)


async def _until_one_ends(chores: Sequence[Coroutine[None, None, None]]) -> None:
    tasks = list(map(asyncio.create_task, chores))
    try:
        done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _drain(
    asked: asyncio.Event, service: RequestService, reporter: StatusReporter, seconds: float
) -> None:
    await asked.wait()
    service.calls.is_closed = reporter.is_draining = True
    reporter.notify()
    if count := len(service.calls):
        _log.info("finishing %s before leaving, for up to %g s", counted(count, "request"), seconds)
    try:
        await asyncio.wait_for(service.calls.emptied(), seconds)
    except TimeoutError:
        _log.warning("leaving with %s unfinished", counted(len(service.calls), "request"))
