"""A server's life, from its settings to its last worker's exit."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
import warnings
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from paddock.affinity import ModelSize, Wishes, plan, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.notation import counted
from paddock.affinity.pinning import confine
from paddock.contract.errors import PaddockError
from paddock.controller import event_loop
from paddock.controller.configuration import Configuration, Listed
from paddock.controller.deploying.adapters import open_together
from paddock.controller.deploying.admin import ModelAdmin
from paddock.controller.deploying.changes import Changes
from paddock.controller.deploying.deployment import fetch, plan_for_others, preview
from paddock.controller.deploying.manager import ModelManager
from paddock.controller.heap import tune_allocator
from paddock.controller.joining.opening import Opening, opening_to_hosts
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.metrics.status import StatusReporter
from paddock.controller.requests.service import RequestService
from paddock.controller.routing.worker import Worker
from paddock.controller.security.access import Access
from paddock.controller.security.ports import Ports, claim_ports
from paddock.controller.served_model import ServedModel
from paddock.controller.settings import ListenSettings, Settings
from paddock.host.joining.messages import encode_nodes
from paddock.host.network.sockets import address_of
from paddock.host.planning import HostPlan, Machine
from paddock.host.residence import Residence
from paddock.host.sharing import Applicant, arrange
from paddock.proto import inference_pb2 as api

_log = logging.getLogger("paddock")
_First = list[tuple[Listed, Applicant, HostPlan]]


class Started(NamedTuple):
    models: Mapping[ServedModel, Sequence[str]]  # with the reasons for each one's plan
    listen: ListenSettings
    grpc: str
    http: str


class _Doors(NamedTuple):
    ports: Ports
    access: Access
    opening: Opening | None


class Onlooker(Protocol):
    """Whoever shows the start-up to the operator."""

    def say(self, line: str) -> None: ...

    def warn(self, line: str) -> None: ...

    def loading(self, workers: list[Worker]) -> None: ...

    def ready(self, started: Started) -> None: ...


def serve(
    configuration: Configuration, settings: Settings, listed: list[Listed], onlooker: Onlooker
) -> None:
    """Serves until SIGINT or SIGTERM. `settings` and `listed` are what `configuration` says."""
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
        if not opening and not all(one.settings.has_own_workers for one in listed):
            raise PaddockError("a model needs at least one worker")
        listed = open_together(listed, onlooker.say)
        machine = Machine(read_topology(), read_limits(), wishes, Claims())
        residence, first = _plan(listed, machine, onlooker)
        with contextlib.suppress(asyncio.CancelledError):
            metrics = Metrics()
            changes = Changes(opening.port.signing_keys if opening else ())
            manager = ModelManager(residence, metrics, changes)
            doors = _Doors(ports, access, opening)
            event_loop.run(_run(configuration, settings, manager, metrics, first, doors, onlooker))


def _plan(listed: list[Listed], machine: Machine, onlooker: Onlooker) -> tuple[Residence, _First]:
    applicants = [preview(one, onlooker.say) for one in listed]
    resident = [
        n
        for n, one in enumerate(listed)
        if one.settings.has_own_workers and not one.settings.models.load_on_demand
    ]
    if len(resident) > 1:  # what cannot fit together is refused before any of it is fetched
        arrange(machine.topology, machine.limits, [applicants[n] for n in resident])
    pairs = zip(listed, applicants, strict=True)
    applicants = [fetch(*pair, machine, onlooker.say) for pair in pairs]
    onlooker.say(f"Loading {', '.join(one.name for one in applicants)}")
    # Read again, since a download takes long enough for the free memory to change.
    residence = Residence(machine := machine._replace(limits=read_limits()))
    room = residence.arrange([applicants[n] for n in resident]) if resident else None

    def plan_one(index: int, one: Applicant) -> HostPlan:
        if room and index in resident:
            return residence.settle(one, room, resident.index(index))
        is_here = listed[index].settings.has_own_workers
        return residence.plan_alone(one) if is_here else plan_for_others(one, machine)

    plans = [plan_one(*pair) for pair in enumerate(applicants)]
    for index in resident[:1]:
        confine(plans[index].plan.controller_cpus)
    return residence, list(zip(listed, applicants, plans, strict=True))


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
    configuration: Configuration,
    settings: Settings,
    manager: ModelManager,
    metrics: Metrics,
    first: _First,
    doors: _Doors,
    onlooker: Onlooker,
) -> None:
    ports, access, opening = doors
    addresses = address_of(ports.grpc, for_client=True), address_of(ports.http, for_client=True)
    is_serving, drain = asyncio.Event(), asyncio.Event()
    _stop_on_signals(is_serving, drain)
    reporter = StatusReporter(manager.models, metrics)
    own = api.HostStatus(nodes=encode_nodes(manager.residence.machine.topology))
    reporter.hosts = lambda: [*[own] * settings.has_own_workers, *(h.status for h in manager.hosts)]

    def notice_change(_: Worker | None) -> None:
        onlooker.loading([worker for fleet in manager.fleets for worker in fleet.workers])
        reporter.notify()

    def stop_fleets() -> None:
        for fleet in manager.fleets:
            fleet.stop()

    manager.observers.append(notice_change)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(manager.stop)
        await manager.boot(first)
        first.clear()  # a model that is unloaded must leave nothing here
        # Imported late, so that the workers boot meanwhile.
        from paddock.controller.api.grpc.server import serving_grpc
        from paddock.controller.api.http.server import serving_http

        manager.enlist_all()
        admin = ModelAdmin(configuration, manager, opening is not None)
        service = RequestService(manager.models, settings.service, metrics)
        if endpoint := settings.service.otlp_traces_endpoint:
            from paddock.controller.metrics.tracing import tracing

            stack.enter_context(tracing(endpoint, service.request_log))
        await stack.enter_async_context(serving_grpc(ports, access, service, reporter, admin))
        await stack.enter_async_context(serving_http(ports, access, service, reporter))
        # First on the way out, so that open requests get their error while the ports still answer.
        stack.callback(stop_fleets)
        stack.callback(service.calls.end_the_unaccepted)

        await manager.started()
        if opening:
            await stack.enter_async_context(opening.receiving(manager, admin, onlooker.say))
        settle_interpreter()
        is_serving.set()
        _announce(manager, onlooker, settings.listen, addresses)
        chores = [_drain(drain, service, reporter, settings.service.shutdown_timeout)]
        if opening and opening.ray:
            chores.append(opening.ray.run())
        await _until_one_ends([*chores, manager.let_idle_ones_go()])


def _announce(
    manager: ModelManager, onlooker: Onlooker, listen: ListenSettings, addresses: tuple[str, str]
) -> None:
    deployments = manager.deployments.values()
    for name, one in manager.deployments.items():
        for warning in (*one.plan.notes, *one.fleet.warnings):
            onlooker.warn(f"{name}: {warning}" if len(deployments) > 1 else warning)
    reasons = {one.model: one.plan.plan.reasons for one in deployments}
    onlooker.ready(Started(reasons, listen, *addresses))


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
