"""What a running server makes of a cpuset or quota that has changed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from machines import GIB, write_machine

from paddock.affinity import Limits, Wishes, plan, read_topology
from paddock.affinity.machine.cgroups import Bound
from paddock.affinity.planning.following import follow_limits, relax_wishes


@pytest.fixture(scope="module")
def topology(tmp_path_factory):
    root = tmp_path_factory.mktemp("machine")
    return read_topology(write_machine(root, smt=1, extra=(GIB, 200_000)))


@pytest.mark.parametrize(
    ("mask", "was", "now", "allowed"),
    [
        ({0, 1}, {0, 1}, {1, 2, 3}, {1, 2, 3}),
        (set(range(8)), None, {6}, {6}),
        ({0, 1}, {0, 1, 2}, {1, 2, 3}, {1}),
        ({0, 1}, {0, 1, 2}, {4, 5}, {4, 5}),
    ],
)
def test_a_mask_counts_only_if_it_was_narrower_than_the_cpuset(topology, mask, was, now, allowed):
    # By now the controller has narrowed its own mask, which must not count.
    limits = follow_limits(Limits(mask, was), Limits(mask={0}, cpuset=now), topology)
    assert limits.allowed(topology.cpus) == allowed


counts = st.none() | st.integers(1, 8)
cpus = st.frozensets(st.integers(0, 7), min_size=1)
nodes = st.frozensets(st.integers(0, 3), min_size=1)


@given(
    wishes=st.builds(
        Wishes,
        workers=counts,
        cores_per_worker=counts,
        cores=counts,
        teams=counts,
        cpuset=st.none() | cpus,
        memory_nodes=st.sampled_from([None, "hbm", "ddr"]) | nodes,
    ),
    limits=st.builds(
        Limits,
        cpuset=cpus,
        memory_nodes=nodes,
        cpu_quota=st.none() | st.builds(Bound, st.floats(0.1, 9), st.just("a quota")),
    ),
)
def test_there_is_a_plan_whatever_is_left(topology, wishes, limits):
    for worker in plan(topology, limits, relax_wishes(wishes, limits, topology)).workers:
        assert limits.cpuset.issuperset(worker.cpus)
        assert limits.memory_nodes.issuperset(worker.memory_nodes)
