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
from typing import NamedTuple, Protocol, cast

from paddock.affinity import ModelSize, Wishes, plan, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.notation import counted
from paddock.affinity.pinning import confine
from paddock.contract.errors import PaddockError
from paddock.controller import event_loop
from paddock.controller.configuration import Configuration, Listed
from paddock.controller.fleet.deployment import fetch, preview
from paddock.controller.fleet.manager import ModelManager
from paddock.controller.fleet.opening import Opening, opening_to_hosts
from paddock.controller.heap import tune_allocator
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.metrics.status import StatusReporter
from paddock.controller.requests.service import RequestService
from paddock.controller.routing.worker import Worker
from paddock.controller.security.access import Access
from paddock.controller.security.ports import Ports, claim_ports
from paddock.controller.served_model import ServedModel
from paddock.controller.settings import ListenSettings, Settings
from paddock.host.network.sockets import address_of
from paddock.host.planning import HostPlan, Machine, plan_host
from paddock.host.residence import Residence
from paddock.host.sharing import Applicant, arrange
from paddock.models.checkpoint import Checkpoint

_log = logging.getLogger("paddock")
_First = list[tuple[Listed, Applicant, HostPlan]]


class Started(NamedTuple):
    models: Mapping[ServedModel, Sequence[str]]  # with the reasons for each one's plan
    listen: ListenSettings
    grpc: str
    http: str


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
        is_plain = len(listed) == 1 and not listed[0].settings.models.load_on_demand
        if opening and not is_plain:
            raise PaddockError("a server that other hosts can join has one model, always loaded")
        if not opening and not all(one.settings.has_own_workers for one in listed):
            raise PaddockError("a model needs at least one worker")
        machine = Machine(read_topology(), read_limits(), wishes, Claims())
        residence, first = _plan(listed, machine, onlooker)
        with contextlib.suppress(asyncio.CancelledError):
            metrics = Metrics()
            manager = ModelManager(configuration, residence, metrics)
            manager.has_other_hosts = opening is not None
            event_loop.run(
                _run(settings, manager, metrics, first, ports, access, opening, onlooker)
            )


def _plan(listed: list[Listed], machine: Machine, onlooker: Onlooker) -> tuple[Residence, _First]:
    applicants = [preview(one, onlooker.say) for one in listed]
    resident = [n for n, one in enumerate(listed) if not one.settings.models.load_on_demand]
    if has_workers := listed[0].settings.has_own_workers:
        if len(resident) > 1:  # what cannot fit together is refused before any of it is fetched
            arrange(machine.topology, machine.limits, [applicants[n] for n in resident])
        pairs = zip(listed, applicants, strict=True)
        applicants = [fetch(*pair, machine, onlooker.say) for pair in pairs]
    onlooker.say(f"Loading {', '.join(one.name for one in applicants)}")
    # Read again, since a download takes long enough for the free memory to change.
    residence = Residence(machine := machine._replace(limits=read_limits()))
    if has_workers:
        arrangement = residence.arrange([applicants[n] for n in resident])
        plans = [
            residence.settle(one, arrangement, resident.index(n))
            if n in resident
            else residence.plan_alone(one)
            for n, one in enumerate(applicants)
        ]
    else:
        [(_, models, config, _, _, reserve)] = applicants
        plans = [plan_host(cast(list[Checkpoint], models), config, machine, reserve)]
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
    settings: Settings,
    manager: ModelManager,
    metrics: Metrics,
    first: _First,
    ports: Ports,
    access: Access,
    opening: Opening | None,
    onlooker: Onlooker,
) -> None:
    addresses = address_of(ports.grpc, for_client=True), address_of(ports.http, for_client=True)
    is_serving, drain = asyncio.Event(), asyncio.Event()
    _stop_on_signals(is_serving, drain)
    reporter = StatusReporter(manager.models, metrics)

    def notice_change() -> None:
        onlooker.loading([worker for fleet in manager.fleets for worker in fleet.workers])
        reporter.notify()

    def stop_fleets() -> None:
        for fleet in manager.fleets:
            fleet.stop()

    manager.on_change = notice_change
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(manager.stop)
        await manager.boot(first)
        first.clear()  # a model that is unloaded must leave nothing here
        # Imported late, so that the workers boot meanwhile.
        from paddock.controller.api.grpc.server import serving_grpc
        from paddock.controller.api.http.server import serving_http

        manager.enlist_all()
        service = RequestService(manager.models, settings.service, metrics)
        await stack.enter_async_context(serving_grpc(ports, access, service, reporter, manager))
        await stack.enter_async_context(serving_http(ports, access, service, reporter))
        # First on the way out, so that open requests get their error while the ports still answer.
        stack.callback(stop_fleets)
        stack.callback(service.calls.end_the_unaccepted)

        await manager.started()
        if opening:
            [sole] = manager.deployments.values()
            names = sole.listed.settings.models
            await stack.enter_async_context(
                opening.receiving(names, sole.plan, sole.fleet, onlooker.say)
            )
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
