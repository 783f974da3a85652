"""Several models on one made-up machine."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from machines import GIB, write_machine

from paddock.affinity import Limits, ModelSize, PlacementError, Wishes, plan, read_topology
from paddock.affinity.machine.cgroups import Bound
from paddock.affinity.planning.dividing import Tenant, plan_together


@pytest.fixture(scope="module")
def topology(tmp_path_factory):
    return read_topology(write_machine(tmp_path_factory.mktemp("machine"), nodes=4, cores=6))


def tenant(gigabytes, share=None, **wishes):
    size = ModelSize(int(gigabytes * GIB), GIB // 8, GIB // 8, GIB, 16 * GIB, controller=GIB)
    return Tenant(size, Wishes(**wishes), gigabytes, share, partial(plan, model=size))


def threads(chosen):
    return sum(worker.threads for worker in chosen.workers)


def test_small_models_share_a_node_and_leave_whole_ones_to_the_large(topology):
    large, *small = plan_together(topology, Limits(), [tenant(16), tenant(0.4), tenant(0.4)], GIB)
    assert [threads(one) for one in (large, *small)] == [18, 3, 3]
    assert len({node for one in small for node in one.workers[0].memory_nodes}) == 1
    assert all(team.threads == 6 for worker in large.workers for team in worker.teams)


def test_a_share_overrules_the_cost(topology):
    plans = plan_together(topology, Limits(), [tenant(16), tenant(0.1, share=0.5)], GIB)
    assert list(map(threads, plans)) == [12, 12]


def test_with_too_few_cores_all_take_turns_on_all(topology):
    limits = Limits(mask=frozenset({0, 1}))
    plans = plan_together(topology, limits, [tenant(1), tenant(2), tenant(3)], GIB)
    assert [one.workers[0].cpus for one in plans] == [(0, 1)] * 3
    assert all("takes turns" in one.reasons[0] for one in plans)


@given(
    sizes=st.lists(st.sampled_from([0.1, 1, 8, 20]), min_size=2, max_size=5),
    cores=st.integers(5, 24),
    quota=st.sampled_from([None, 5.5]),
    memory=st.sampled_from([None, 24 * GIB, 60 * GIB]),
)
def test_cores_are_disjoint_and_no_limit_is_passed(topology, sizes, cores, quota, memory):
    limits = Limits(mask=frozenset(range(cores)), cpu_quota=quota and Bound(quota, "cpu.max"))
    limits = replace(limits, free_memory=memory and Bound(memory, "memory.max"))
    try:
        plans = plan_together(topology, limits, list(map(tenant, sizes)), GIB)
    except PlacementError:
        assert (sum(sizes) + len(sizes) / 4 + 1) * GIB > 0.9 * (memory or 110 * GIB)
        return
    workers = [worker for one in plans for worker in one.workers]
    assert all(set(a.cpus).isdisjoint(b.cpus) for a, b in combinations(workers, 2))
    assert {cpu for worker in workers for cpu in worker.cpus} <= limits.mask
    assert sum(map(threads, plans)) <= (quota or cores)
    assert sum(worker.peak_bytes for worker in workers) + GIB <= (memory or 128 * GIB)
    for node in topology.nodes.values():
        extents = (one for w in workers for one in w.weights + w.cache if node.id in one.nodes)
        assert sum(one.size / len(one.nodes) for one in extents) <= node.free
