"""The replanner, on a made-up machine whose limits change."""

import asyncio
import logging
from collections import namedtuple
from dataclasses import replace

import pytest
from machines import write_machine

from paddock.affinity import Limits, ModelSize, Wishes, plan, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.machine.cgroups import Bound, MemoryGroup, least_free
from paddock.host import replanner
from paddock.host.planning import Machine

GIB = 1 << 30
SIZE = ModelSize(weights=GIB, kv_minimum=GIB, kv_one_context=GIB, kv_plenty=GIB)
ROOMY = replace(SIZE, kv_plenty=100 * GIB)

Move = namedtuple("Move", "workers may_overlap resize")


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Polls once for each change. Returns the plans that they bring, and the caller's CPUs."""
    topology = read_topology(write_machine(tmp_path))
    monkeypatch.setenv("PADDOCK_CLAIMS_FILE", str(tmp_path / "claims"))
    monkeypatch.setattr(replanner, "_POLL_SECONDS", 0)
    monkeypatch.setattr(replanner, "read_topology", lambda: topology)

    def follow(wishes, *changes, size=SIZE, start=None):
        first = Limits(cpuset=frozenset(topology.cpus), **start or {})
        coming, moves, confined = [replace(first, **one) for one in changes], [], []
        running = list(plan(topology, first, wishes, size).workers)
        monkeypatch.setattr(replanner, "read_limits", lambda: coming.pop(0))

        def plan_again(now, resizes):
            return [replanner.plan_leniently(now.topology, now.limits, now.wishes, size)]

        async def move(plans, fits_beside, resize):
            placements = plans[0].workers
            confined.append(plans[0].controller_cpus)
            with monkeypatch.context() as patch:
                patch.setattr(replanner, "read_limits", lambda: first)
                moves.append(Move(placements, fits_beside([]), resize))
            running[:] = placements

        machine = Machine(topology, first, wishes, Claims())
        with pytest.raises(IndexError, match="pop from empty"):
            asyncio.run(replanner.Replanner(machine, 0, lambda: running, plan_again, move).run())
        return moves, confined

    return follow


def limit(gibibytes, used=0):
    """The fields of a pod's Limits. Without a number, it has no limit."""
    group = MemoryGroup(gibibytes and Bound(gibibytes * GIB, "memory.max of /pod"), used * GIB)
    return {"memory_groups": {"/pod": group}, "free_memory": least_free([group])}


def test_it_plans_once_for_each_change_and_stays_inside_it(follow):
    narrow = {"cpuset": frozenset({0, 1})}
    moves, confined = follow(Wishes(), {}, narrow, narrow, {})
    assert len(moves) == len(confined) == 2
    assert set().union(*(one.cpus for one in moves[0].workers), confined[0]) == {0, 1}
    assert sum(one.threads for one in moves[1].workers) == 8
    assert not any(move.resize for move in moves)


def test_a_wish_that_no_longer_fits_gives_way(follow):
    moves, _ = follow(Wishes(workers=2, teams=2), {"cpuset": frozenset({0})}, {})
    assert [[len(one.teams) for one in move.workers] for move in moves] == [[1], [2, 2]]


@pytest.mark.parametrize(
    ("wishes", "start"),
    [
        (Wishes(), 40),
        (Wishes(), None),
        (Wishes(memory=40 * GIB), 30),
        (Wishes(kv_bytes=8 * GIB), 40),
    ],
)
def test_a_lowered_memory_limit_is_met_at_once(follow, wishes, start):
    # What the group uses by now is ours, and will be given back.
    [move], _ = follow(wishes, limit(8, used=7), size=ROOMY, start=limit(start, used=1))
    assert (move.resize, move.may_overlap) == (True, False)
    assert 4 * GIB <= sum(one.peak_bytes for one in move.workers) <= 7 * GIB


def test_a_lowered_limit_that_the_workers_are_under_reloads_nothing(follow):
    assert follow(Wishes(), *[limit(25)] * 100, size=ROOMY, start=limit(40)) == ([], [])


def test_more_memory_is_used_once_it_has_stood_and_if_it_is_worth_a_reload(follow):
    def moves(*limits):
        return follow(Wishes(), *limits, size=ROOMY, start=limit(10))[0]

    assert moves(*[limit(12)] * 100) == []
    assert moves(*([limit(40)] * 20 + [limit(10)]) * 5) == []
    [move] = moves(*[limit(40)] * 100)
    assert (move.resize, move.may_overlap) == (True, True)
    assert sum(one.kv_bytes for one in move.workers) == 19 * GIB


def test_a_limit_that_no_plan_meets_gets_the_smallest(follow, caplog):
    with caplog.at_level(logging.WARNING, "paddock"):
        [move], _ = follow(Wishes(), *[limit(1)] * 100, size=ROOMY, start=limit(10))
    assert [one.peak_bytes for one in move.workers] == [2 * GIB]
    assert "even the smallest plan may need 2.0 GiB" in caplog.text


def test_the_old_plan_stays_if_no_new_one_fits(follow, caplog):
    with caplog.at_level(logging.WARNING, "paddock"):
        large = replace(SIZE, weights=40 * GIB)
        assert follow(Wishes(), {"memory_nodes": frozenset({0})}, size=large) == ([], [])
    assert "the old plan stays: not enough memory" in caplog.text
