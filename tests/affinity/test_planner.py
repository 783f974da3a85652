import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import GIB, write_machine

from paddock.affinity import (
    Limits,
    ModelSize,
    PlacementError,
    Topology,
    Wishes,
    plan,
    read_topology,
)
from paddock.affinity.machine.cgroups import Bound
from paddock.affinity.machine.cores import Core
from paddock.affinity.machine.mempolicy import MemoryPolicy
from paddock.affinity.machine.nodes import Node
from paddock.affinity.notation import format_list
from paddock.affinity.placement import Extent
from paddock.affinity.speed import Rates, StepWork

HBM = (16 * GIB, 200_000)
WORK = StepWork(GIB, {1 / 16: GIB}, {"bf16": GIB}, 1 << 20, 1 << 24, 1 << 24, 1 << 24, 200, 256)


@pytest.fixture
def planned(tmp_path):
    def make(machine=None, limits=None, model=None, **wishes):
        topology = read_topology(write_machine(tmp_path, **machine or {}))
        return plan(topology, Limits(**limits or {}), Wishes(**wishes), model)

    return make


def layout(chosen):
    return [(format_list(w.cpus), w.threads, w.memory_nodes) for w in chosen.workers]


def model_of(weights):
    return ModelSize(weights * GIB, 0, GIB, GIB, 4 * GIB)


def test_one_worker_a_node(planned):
    assert layout(planned()) == [("0-3,8-11", 4, (0,)), ("4-7,12-15", 4, (1,))]


def test_a_mask_is_only_subdivided(planned):
    assert layout(planned(limits={"mask": {5, 6, 13}})) == [("5-6,13", 2, (1,))]
    with pytest.raises(PlacementError, match=r"not allowed \(4\): this process may use 5-6"):
        planned(limits={"mask": {5, 6}}, cpuset=frozenset({4, 5}))


def test_siblings_do_not_make_room_for_more_workers(planned):
    with pytest.raises(PlacementError, match="9 workers on 8 cores"):
        planned(workers=9)


def test_splits_follow_l3_caches(planned):
    machine = {"nodes": 1, "cores": 12, "smt": 1, "l3_cores": 4}
    assert [cpus for cpus, _, _ in layout(planned(machine, workers=2))] == ["0-3", "4-11"]
    by_three = layout(planned(machine, cores_per_worker=3))
    assert [cpus for cpus, _, _ in by_three] == ["0-2", "3,7,11", "4-6", "8-10"]


def test_workers_that_do_not_fit_are_joined_with_their_neighbours(planned):
    chosen = planned({"nodes": 4, "smt": 1}, model=model_of(40))
    assert layout(chosen) == [("0-7", 8, (0, 1)), ("8-15", 8, (2, 3))]


def test_a_model_that_cannot_fit_is_refused_with_the_numbers(planned):
    limits = {"free_memory": Bound(2 * GIB, "memory.max of /pod")}
    with pytest.raises(PlacementError, match=r"needs 4.0 GiB .* 2.0 GiB free under memory.max"):
        planned(limits=limits, model=model_of(3))


def test_a_quota_limits_threads_and_leaves_them_free_to_move(planned):
    chosen = planned({"cores": 8, "smt": 1}, {"cpu_quota": Bound(6.5, "cpu.max of /pod")})
    [worker] = chosen.workers
    assert worker.thread_cpus == (tuple(range(8)),) * 6
    assert chosen.reasons[0].startswith("6 threads: cpu.max of /pod allows 6.5 CPUs")


def test_a_large_host_gives_the_controller_a_core(planned):
    chosen = planned({"cores": 16})
    assert ([w.threads for w in chosen.workers], chosen.controller_cpus) == ([15, 16], (15, 47))


def test_weights_then_cache_fill_hbm_and_spill_to_ddr(planned):
    worker = planned({"extra": HBM}, model=model_of(14), kv_bytes=4 * GIB).workers[1]
    assert (worker.memory_nodes, worker.home_nodes) == ((3, 1), (1,))
    assert worker.weights == (Extent((3,), 14 * GIB),)
    assert ([extent.nodes for extent in worker.cache], worker.kv_bytes) == ([(3,), (1,)], 4 * GIB)


@pytest.mark.parametrize(
    ("limits", "wanted", "nodes"),
    [
        ({}, "hbm", [(2,), (3,)]),
        ({}, "ddr", [(0,), (1,)]),
        ({}, frozenset({1}), [(1,), (1,)]),
        ({"memory_nodes": {2}}, None, [(2,), (2,)]),
        ({"policy": MemoryPolicy("bind", frozenset({1}))}, None, [(1,), (1,)]),
        ({"policy": MemoryPolicy("interleave", frozenset({0, 1}))}, None, [(0, 1), (0, 1)]),
    ],
)
def test_memory_nodes_can_be_narrowed(planned, limits, wanted, nodes):
    workers = planned({"extra": HBM}, limits, memory_nodes=wanted).workers
    assert [worker.memory_nodes for worker in workers] == nodes
    assert all(bool(worker.home_nodes) != ("policy" in limits) for worker in workers)


def test_slow_memory_is_used_only_when_named(planned):
    machine = {"nodes": 1, "extra": (GIB, 20_000)}
    assert planned(machine).workers[0].memory_nodes == (0,)
    assert planned(machine, memory_nodes=frozenset({0, 1})).workers[0].memory_nodes == (0, 1)
    with pytest.raises(PlacementError, match="there is no HBM"):
        planned(machine, memory_nodes="hbm")


def teams_of(chosen):
    return [[(format_list(t.cpus), t.memory_nodes) for t in w.teams] for w in chosen.workers]


@pytest.mark.parametrize(
    ("wishes", "expected"),
    [
        ({"workers": 1}, [["0-3", "4-7", "8-11", "12-15"]]),
        ({"teams": 1}, [["0-3"], ["4-7"], ["8-11"], ["12-15"]]),
        ({"teams": 2}, [["0-3", "4-7"], ["8-11", "12-15"]]),
        ({"teams": 2, "workers": 1}, [["0-7", "8-15"]]),
        ({"teams": 5}, [["0-1", "2-3", "4-7", "8-11", "12-15"]]),
        ({"teams": 2, "cpuset": frozenset({1, 2, 3})}, [["1", "2-3"]]),
        ({"teams": 2, "cpuset": frozenset({0, 1})}, [["0", "1"]]),
        ({"teams": 2, "cpuset": frozenset({0, 4, 8, 12})}, [["0", "4"], ["8", "12"]]),
        ({"teams": 2, "cores_per_worker": 4, "workers": 1}, [["0-1", "2-3"]]),
        ({"optimize": "latency"}, [["0-3", "4-7", "8-11", "12-15"]]),
    ],
)
def test_teams_follow_nodes_then_l3_caches_then_cores(planned, wishes, expected):
    chosen = planned({"nodes": 4, "smt": 1, "l3_cores": 2}, **wishes)
    assert [[cpus for cpus, _ in worker] for worker in teams_of(chosen)] == expected


def test_each_team_fills_its_own_hbm_and_then_its_own_ddr(planned):
    [worker] = planned({"extra": HBM}, model=model_of(40), workers=1).workers
    for node, team in enumerate(worker.teams):
        assert (team.share, team.home_nodes) == (0.5, (node,))
        assert [extent.nodes for extent in team.weights] == [(node + 2,), (node,)]
        assert team.cache == (Extent((node,), 2 * GIB),)
    assert (worker.memory_nodes, worker.home_nodes) == ((2, 3, 0, 1), (0, 1))


def test_a_cache_stays_in_hbm_if_that_holds_a_context(planned):
    model = replace(model_of(4), kv_plenty=100 * GIB)
    [extent] = planned({"extra": HBM}, model=model).workers[0].cache
    assert (extent.nodes, round(extent.size / GIB)) == ((2,), 11)


def test_blocks_spill_to_the_ddr_behind_hbm_or_to_the_nearest_named_node(planned):
    model = replace(model_of(4), work=WORK)

    def spills(machine, **wishes):
        workers = planned(machine, model=model, workers=2, kv_bytes=GIB, **wishes).workers
        return [one.spill for one in workers]

    assert spills({}) == [None, None]
    assert spills({"extra": HBM}) == [Extent((0,), 16 * GIB), Extent((1,), 16 * GIB)]
    assert spills({"extra": HBM}, spill_bytes=0) == [None, None]
    slow, named = {"extra": (8 * GIB, 20_000)}, {"spill_nodes": frozenset({2, 3})}
    assert spills(slow) == [None, None]
    assert spills(slow, **named, spill_bytes=GIB) == [Extent((2,), GIB), Extent((3,), GIB)]
    with pytest.raises(PlacementError, match="--cache-spill-size is 9"):
        spills(slow, **named, spill_bytes=9 * GIB)
    with pytest.raises(PlacementError, match="no memory on 7"):
        spills(slow, spill_nodes=frozenset({7}))


def test_shares_follow_cores_bandwidth_and_room(tmp_path):
    topology = read_topology(write_machine(tmp_path, smt=1))

    def shares(model, free=32, **wishes):
        nodes = topology.nodes | {0: replace(topology.nodes[0], free=free * GIB)}
        chosen = plan(replace(topology, nodes=nodes), Limits(), Wishes(workers=1, **wishes), model)
        [worker] = chosen.workers
        return round(worker.teams[0].share, 2), worker.teams[0].memory_nodes

    ample = Rates({0: 1e12, 1: 1e12})
    assert shares(model_of(8), cpuset=frozenset({0, 4, 5, 6}), rates=ample) == (0.25, (0,))
    assert shares(model_of(8), rates=Rates({0: 5e9, 1: 20e9})) == (0.33, (0,))
    assert shares(model_of(18), free=8) == (0.4, (0,))
    # With still less room, its cores would be of little use, so it reads from its neighbour.
    assert shares(model_of(18), free=1) == (0.5, (0, 1))


def test_teams_under_a_quota_keep_to_their_own_cores(planned):
    machine, limits = {"smt": 1}, {"cpu_quota": Bound(3, "cpu.max of /pod")}
    [worker] = planned(machine, limits, teams=2).workers
    assert [team.thread_cpus for team in worker.teams] == [((0, 1, 2, 3),) * 2, ((4, 5, 6, 7),)]
    with pytest.raises(PlacementError, match=r"--tensor-parallel-size 4: cpu.max of /pod allows 3"):
        planned(machine, limits, teams=4)


def test_teams_leave_an_inherited_policy_alone(planned):
    policy = MemoryPolicy("interleave", frozenset({0, 1}))
    [worker] = planned(limits={"policy": policy}, model=model_of(8), workers=1).workers
    assert [(team.memory_nodes, team.home_nodes) for team in worker.teams] == [((0, 1), ())] * 2
    assert not worker.leaves_home


def test_a_torch_worker_has_one_team_over_all_its_nodes(planned):
    model = replace(model_of(40), uses_torch=True)
    assert teams_of(planned(model=model)) == [[("0-15", (0, 1))]]
    with pytest.raises(PlacementError, match="a worker that runs PyTorch has one team"):
        planned(model=model, teams=2)


@pytest.mark.parametrize(
    ("wishes", "cause"),
    [
        ({"teams": 0}, "must be at least 1"),
        ({"teams": 3, "workers": 3}, "3 workers with --tensor-parallel-size 3 on 8 cores"),
        ({"teams": 3, "cores_per_worker": 2}, "is more than --cores-per-worker 2"),
        ({"teams": 2, "workers": 2, "cpuset": frozenset({0, 4, 5, 6})}, "CPUs 0 has 1"),
    ],
)
def test_teams_that_cannot_be_made(planned, wishes, cause):
    with pytest.raises(PlacementError, match=cause):
        planned(**wishes)


@st.composite
def machines(draw):
    ids = sorted(draw(st.sets(st.integers(0, 40), min_size=1, max_size=5)))
    shapes = st.tuples(st.sampled_from(ids), st.integers(1, 3), st.integers(0, 2), st.booleans())
    cores, cpu = [], 0
    for node, threads, l3, slow in draw(st.lists(shapes, min_size=1, max_size=40)):
        cores.append(Core(tuple(range(cpu, cpu + threads)), node, 0, l3, int(slow and l3 == 2)))
        cpu += threads
    nodes = {}
    for node in ids:
        size = draw(st.sampled_from([8 * GIB, 64 * GIB] + [0] * (node != ids[0])))
        cpus = frozenset(cpu for core in cores if core.node == node for cpu in core.cpus)
        distances = {other: 10 + abs(other - node) for other in ids}
        kind = "none" if not size else "ddr" if cpus else draw(st.sampled_from(["hbm", "cxl"]))
        nodes[node] = Node(node, cpus, size, size, distances, kind, frozenset({ids[0]}))
    return Topology(tuple(cores), nodes)


@settings(max_examples=500)
@given(
    topology=machines(),
    barred=st.frozensets(st.integers(1, 60)),
    quota=st.none() | st.floats(0.1, 20),
    workers=st.none() | st.integers(1, 6),
    size=st.none() | st.integers(1, 4),
    teams=st.none() | st.integers(1, 4),
    weights=st.sampled_from([0, 3, 20]),
    work=st.sampled_from([None, WORK]),
    goal=st.sampled_from(["balanced", "latency", "throughput"]),
)
def test_any_plan_keeps_the_promises(
    topology, barred, quota, workers, size, teams, weights, work, goal
):
    mask = frozenset(range(200)) - barred
    limits = Limits(mask=mask, cpu_quota=quota and Bound(quota, "a quota"))
    wishes = Wishes(workers, size, teams=teams, optimize=goal)
    try:
        chosen = plan(topology, limits, wishes, replace(model_of(weights), work=work))
    except PlacementError:
        assert workers or size or teams or weights
        return
    cpus = [cpu for worker in chosen.workers for cpu in worker.cpus]
    assert len(cpus) == len(set(cpus))
    assert mask >= {*cpus, *chosen.controller_cpus}
    assert sum(w.threads for w in chosen.workers) <= max(1, math.floor(quota or 999))
    assert len(chosen.workers) == (workers or len(chosen.workers))
    taken = Counter()
    for worker in chosen.workers:
        cores = [core for core in topology.cores if set(core.cpus) & set(worker.cpus)]
        assert set(worker.cpus) == {cpu for core in cores for cpu in core.cpus} & mask
        assert len({core.speed_class for core in cores}) == 1
        assert 1 <= worker.threads <= len(cores) == (size or len(cores))
        assert len(worker.teams) == (teams or len(worker.teams))
        assert sum(len(team.cpus) for team in worker.teams) == len(worker.cpus)
        assert sum(team.share for team in worker.teams) == pytest.approx(1)
        for team in worker.teams:
            assert team.threads and team.share > 0
            for extents, whole in ((team.weights, weights * GIB), (team.cache, worker.kv_bytes)):
                assert sum(one.size for one in extents) == pytest.approx(team.share * whole, abs=2)
                assert all(set(one.nodes) <= set(team.memory_nodes) for one in extents)
        assert sum(extent.size for extent in worker.weights) == weights * GIB
        assert worker.kv_bytes >= GIB
        for extent in (*worker.weights, *worker.cache):
            taken[extent.nodes] += extent.size
    assert all(size <= sum(topology.nodes[n].free for n in nodes) for nodes, size in taken.items())


def test_cores_come_from_the_tightest_place_that_no_neighbour_has_claimed(planned):
    claimed = {12: 77}  # a sibling of CPU 4
    assert layout(planned(limits={"claimed": claimed}, cores=3)) == [("5-7,13-15", 3, (1,))]
    assert layout(planned(limits={"claimed": claimed}, cores=4)) == [("0-3,8-11", 4, (0,))]
    [warning] = planned(limits={"claimed": claimed}).warnings
    assert warning.startswith("CPUs 12 are held by the Paddock with pid 77")


def test_a_very_large_machine(planned):
    machine = {"nodes": 64, "cores": 8}
    assert [worker.threads for worker in planned(machine).workers] == [7] + [8] * 63
    assert len(planned(machine, model=model_of(40)).workers) == 32
