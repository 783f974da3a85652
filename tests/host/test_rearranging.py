"""An agent's real workers moving to a new plan. tests/system does it with real cgroups."""

import asyncio
import contextlib
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
from servers import FAULTS, is_gone

from paddock.affinity import Placement, Team, Wishes, read_limits, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.placement import Extent
from paddock.contract.engine_config import EngineConfig
from paddock.controller.fleet.fleet import Fleet
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.requests.request import Request
from paddock.controller.requests.service import RequestService
from paddock.controller.routing.router import Router
from paddock.controller.served_model import ModelRegistry, ServedModel
from paddock.controller.settings import RequestSettings, ServiceSettings
from paddock.host import agent as agent_module
from paddock.host.agent import Agent, Attachment
from paddock.host.fitting import Reserve
from paddock.host.neighbours import Neighbours
from paddock.host.planning import HostPlan, Machine, plan_host
from paddock.host.rearranging import compare, stand_ins
from paddock.host.supervisor import Supervisor
from paddock.models.checkpoint import Checkpoint

REQUEST = Request([[1, 2, 3]], seed=1, max_tokens=400, ignore_eos=True)


@pytest.fixture
def plan(tiny_model):
    machine = Machine(
        read_topology(), read_limits(), Wishes(workers=1, teams=1), Claims(create=False)
    )
    return plan_host([Checkpoint.open(tiny_model)], EngineConfig(), machine, Reserve(0))


def elsewhere(placement):
    return replace(placement, teams=(replace(placement.teams[0], memory_nodes=(99,)),))


@contextlib.asynccontextmanager
async def serving(plan):
    router = Router(metrics := Metrics())
    fleet = Fleet(router, plan.config, plan.footprint.specs[0], metrics)
    model = ServedModel("m", plan.models[0], plan.config, RequestSettings(), router)
    service = RequestService(ModelRegistry(model), ServiceSettings(), metrics)

    @contextlib.asynccontextmanager
    async def generating(request):
        with (
            service.calls.opening("test", {}, False),
            await service.generate(request, "whole") as one,
        ):
            yield one

    async with fleet.listening():
        Attachment(agent := Agent(plan), fleet.local_dial, fleet.take_report)
        try:
            await agent.start(plan.plan.workers)
            async with generating(REQUEST) as undisturbed:
                [expected] = await undisturbed.whole()
            yield SimpleNamespace(**locals())
        finally:
            await agent.stop()


def placed(*teams, cache=100):
    """Each team is its memory node and its CPUs."""
    threads = sum(len(cpus) for _, cpus in teams)
    made = [Team(tuple((c,) for c in cpus), (n,), share=len(cpus) / threads) for n, cpus in teams]
    return Placement((replace(made[0], cache=(Extent((0,), cache),)), *made[1:]))


def running(placement):
    return [Supervisor(0, placement, EngineConfig(), [], print, Neighbours())]


def cpus_by_team(placements):
    return [[team.cpus for team in placement.teams] for placement in placements]


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        ([(0, [0, 1]), (1, [4, 5])], [(0, [2]), (1, [6])], [(2,), (6,)]),
        ([(0, [0]), (0, [1])], [(0, [0, 1]), (0, [2, 3])], [(0, 1), (2, 3)]),
        ([(0, [0]), (0, [1])], [(0, [3])], [(), (3,)]),
        ([(0, [0, 1])], [(0, [0]), (0, [1])], None),
        ([(0, [0, 1]), (1, [4, 5])], [(0, [0, 1])], None),
        ([(0, [0, 1]), (1, [4, 5])], [(0, [0]), (1, [4, 5, 6, 7])], None),
    ],
)
def test_a_worker_is_kept_only_if_its_teams_memory_stays(old, new, kept):
    change = compare(running(placed(*old)), [placed(*new)], resize=False)
    assert cpus_by_team(change.kept.values()) == ([kept] if kept else [])
    assert len(change.added) == len(change.leaving) == (not kept)


@pytest.mark.parametrize(("cache", "is_kept"), [(99, False), (120, True), (200, False)])
def test_a_worker_is_resized_if_it_holds_too_much_or_far_too_little(cache, is_kept):
    workers, new = running(placed((0, [0]))), [placed((0, [0]), cache=cache)]
    assert bool(compare(workers, new, resize=True).kept) == is_kept
    assert compare(workers, new, resize=False).kept


@pytest.mark.parametrize(
    ("successor", "expected"),
    [
        ([(1, [6, 7])], [(), (6, 7)]),
        ([(1, [6, 7]), (2, [8])], [(8,), (6, 7)]),
        ([(2, [8, 9])], [(8,), (9,)]),
    ],
)
def test_a_stand_in_has_its_threads_beside_their_memory(successor, expected):
    change = compare(running(placed((0, [0]), (1, [4]))), [placed(*successor)], resize=False)
    assert cpus_by_team(stand_ins(change)) == [expected]


def halved(placement):
    [team], size = placement.teams, placement.kv_bytes // 2
    return replace(placement, teams=(replace(team, cache=(replace(team.cache[0], size=size),)),))


@pytest.mark.parametrize(
    ("both_fit", "changed"), [(True, elsewhere), (False, elsewhere), (False, halved)]
)
def test_a_worker_is_replaced_in_mid_stream(plan, both_fit, changed):
    async def move():
        async with serving(plan) as server, server.generating(REQUEST) as stream:
            fleet, processes = server.fleet, []
            fleet.observers.append(lambda _: processes.append([w for w in fleet.workers if w.pid]))
            [old], before = fleet.workers, fleet.workers[0].generated_tokens
            # Frozen once it has begun, it cannot finish while its successor loads.
            stream.shortcut = lambda _: os.kill(old.pid, signal.SIGSTOP)
            deltas = await stream.read()
            stream.shortcut = None
            await server.agent.rearrange(
                [changed(plan.plan.workers[0])], lambda _: both_fit, changed is halved
            )
            while not deltas[-1].finish:
                deltas += await stream.read()
            tokens = [token for delta in deltas for token in delta.token_ids]
            assert tokens == list(server.expected.token_ids)
            [new] = fleet.workers
            assert (new.id, new.state) == (1, "ready")
            assert 0 < old.generated_tokens - before == 400 - new.generated_tokens < 400
            assert max(map(len, processes)) == 1 + both_fit
            assert (
                server.metrics.registry.get_sample_value("paddock_failovers_total", {"model": ""})
                == 0
            )

    asyncio.run(move())


def test_a_retired_worker_stays_to_hand_its_blocks_to_another_host(plan, monkeypatch):
    async def move():
        async with serving(plan) as server, contextlib.AsyncExitStack() as stack:
            fleet, request = server.fleet, replace(REQUEST, prompts=[list(range(3, 103))])
            Attachment(other := Agent(plan), fleet.local_dial, fleet.take_report)
            stack.push_async_callback(other.stop)
            await other.start(plan.plan.workers)
            old, heir = fleet.workers
            heir.is_drained = True
            async with server.generating(request) as undisturbed:
                [expected] = await undisturbed.whole()
            async with server.generating(request) as stream:
                deltas, heir.is_drained = await stream.read(), False
                await server.agent.retire(server.agent.supervisors)
                while not deltas[-1].finish:
                    deltas += await stream.read()
            assert [token for one in deltas for token in one.token_ids] == list(expected.token_ids)
            assert heir.restored_tokens >= 96
            assert is_gone(old.pid) and list(fleet.relays.open) == [heir.ticket]

    monkeypatch.setenv("PYTHONPATH", FAULTS["PYTHONPATH"])
    asyncio.run(move())


@pytest.mark.parametrize("both_fit", [True, False])
def test_the_old_plan_serves_until_the_new_one_can_start(plan, monkeypatch, both_fit):
    [old] = plan.plan.workers
    new = elsewhere(old).repinned([old.thread_cpus[:1]])
    broken, config_for = {new}, HostPlan.config_for

    def unless_broken(plan, placement):
        config = config_for(plan, placement)
        return replace(config, instruction_set="unheard of") if placement in broken else config

    monkeypatch.setattr(HostPlan, "config_for", unless_broken)
    may_retry, sleep = asyncio.Event(), asyncio.sleep
    monkeypatch.setattr(agent_module, "_RETRY_SECONDS", (1234, 1234))
    monkeypatch.setattr(asyncio, "sleep", lambda s: may_retry.wait() if s == 1234 else sleep(s))

    async def move():
        async with serving(plan) as server:
            fleet, first_pid = server.fleet, server.fleet.workers[0].pid
            async with server.generating(REQUEST) as disturbed:
                await server.agent.rearrange([new], lambda _: both_fit)
                [answer] = await disturbed.whole()
            assert vars(answer) == vars(server.expected)
            [worker] = fleet.workers
            assert worker.placement == old.repinned([new.thread_cpus])
            assert (worker.pid == first_pid) == both_fit

            broken.clear()
            may_retry.set()
            while [(one.placement, one.state) for one in fleet.workers] != [(new, "ready")]:
                await sleep(0.02)

    asyncio.run(move())


def test_a_worker_without_a_process_waits_for_no_controller():
    [supervisor] = running(placed((0, [0])))
    supervisor.retire([1, 2])
    assert (supervisor.report.state, supervisor.needed_by) == ("retired", set())
