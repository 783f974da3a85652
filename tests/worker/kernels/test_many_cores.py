"""How a layer of real shapes is cut for 96 threads, by what its trace counts."""

import functools

import pytest
from many_cores import EVEN, PREFILL, SHAPES, PretendWorker, steps
from replay import Server

CONTEXT = 1024


@pytest.fixture(scope="module", params=SHAPES)
def shape(request):
    return request.param


@pytest.fixture(scope="module")
def worker(shape):
    return functools.cache(
        lambda *teams: PretendWorker(SHAPES[shape], "int4", teams, 256 * CONTEXT + PREFILL)
    )


@pytest.mark.parametrize("step", steps(CONTEXT))
def test_threads_are_busy_and_weights_are_read_little(shape, worker, step):
    layer = worker(48, 48).layer(steps(CONTEXT)[step])
    assert layer.passes <= 2
    assert layer.barriers <= 7
    assert layer.serial_share(EVEN) < 0.02
    if (shape, step) != ("30B-A3B", "batch 1"):  # too little work: see docs/big-servers.md
        assert layer.busy_share(EVEN) >= 0.9


def test_no_two_teams_read_the_same_memory(worker):
    trace = worker(48, 48).trace([(CONTEXT, 1)] * 20 + [(300, 40)])
    reads = sorted(
        (address, address + length, work.team)
        for job in trace
        for work in job.work
        for _, address, length in work.reads
    )
    reached = [0, 0]
    for first, end, team in reads:
        assert first >= reached[1 - team]
        reached[team] = max(reached[team], end)
    assert all(reached)


@pytest.mark.parametrize("short", [0, 46, 47, 48])
def test_one_long_sequence_among_short_ones_is_shared_out(worker, short):
    layer = worker(48, 48).layer([(32767, 1)] + [(100, 1)] * short)
    layer.jobs = [job for job in layer.jobs if job.name in ("attention", "merge")]
    assert layer.busy_share(EVEN) >= 0.85


def test_one_stream_gains_from_each_node():
    server = Server(node_bytes=125e9, core_bytes=12e9, barrier_seconds=5e-6)
    one, two, four = (
        PretendWorker(SHAPES["8B"], "int4", [24] * nodes, CONTEXT).layer([(CONTEXT - 1, 1)])
        for nodes in (1, 2, 4)
    )
    assert one.seconds(server) / two.seconds(server) >= 1.8
    assert one.seconds(server) / four.seconds(server) >= 3.3
