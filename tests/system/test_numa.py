"""Where a running server's threads and pages are, on a real kernel with several NUMA nodes."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BOOTS = [
    ("two", ["rewritten", "plain", "side_by_side", "resized", "teams", "locality"]),
    (
        "mixed",
        [
            "only_hbm",
            "spilling",
            "beside_cxl",
            "cxl_as_a_tier",
            "membind",
            "joined",
            "locality_with_hbm",
        ],
    ),
]
NODE_0, NODE_1 = [0, 1, 2, 3], [4, 5, 6, 7]

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def seen(tiny_model):
    def boot(shape, names):
        command = [
            HERE / "numa-vm",
            shape,
            sys.executable,
            HERE / "scenarios.py",
            tiny_model,
            *names,
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Traceback" not in result.stdout, result.stdout
        lines = [line.split(" ", 2) for line in result.stdout.splitlines()]
        return [(line[1], json.loads(line[2])) for line in lines if line[0] == "RESULT"]

    subprocess.run([HERE / "numa-vm", "prepare"], check=True)
    # Compiled here, so that the guests need not.
    script = "import sys; sys.argv[1:] = ['']; import paddock.worker.serve, locality, scenarios"
    subprocess.run([sys.executable, "-E", "-c", script], cwd=HERE, check=True)
    with ThreadPoolExecutor(2) as pool:
        return dict(pair for pairs in pool.map(lambda job: boot(*job), BOOTS) for pair in pairs)


def check(server, *expected):
    """`expected` has each worker's CPUs, and the nodes that hold its weights and cache."""
    for worker, (cpus, nodes) in zip(server["workers"], expected, strict=True):
        assert worker["cpus"] == worker["actual_cpus"] == cpus
        assert {cpu for mask in worker["masks"] for cpu in mask} == set(cpus)
        assert set(map(int, worker["arena"])) <= set(worker["memory_nodes"])
        assert set(map(int, worker["arena"])) == nodes
        reported = {share["node"]: share["bytes"] for share in worker["resident_memory"]}
        assert all(reported[int(node)] >= size * 2**19 for node, size in worker["arena"].items())
    given = {cpu for cpus, _ in expected for cpu in cpus}
    assert all(given.issuperset(mask) for mask in server["controller_masks"])


def test_each_socket_gets_a_worker_and_each_core_a_thread(seen):
    check(seen["plain"], (NODE_0, {0}), (NODE_1, {1}))
    masks = seen["plain"]["workers"][1]["masks"]
    assert (masks.count([4, 5]), masks.count([6, 7])) == (1, 1)


def test_one_worker_has_a_team_on_each_socket_and_one_cores_answer(seen):
    check(seen["teams"], (NODE_0 + NODE_1, {0, 1}))
    masks = seen["teams"]["workers"][0]["masks"]
    assert all([cpu, cpu + 1] in masks for cpu in (0, 2, 4, 6))
    assert seen["teams"]["answer"] == seen["rewritten"]["answer"]


@pytest.mark.parametrize(("name", "nodes"), [("locality", "01"), ("locality_with_hbm", "21")])
def test_a_team_reads_its_own_node(seen, name, nodes):
    """With four teams there are more than KV heads."""
    assert list(map(len, seen[name])) == [2, 4]
    for teams in seen[name]:
        for number, team in enumerate(teams):
            socket = 2 * number // len(teams)
            assert set(team["cpus"]) <= set([NODE_0, NODE_1][socket])
            for read in (team["weights"], team["cache"]):
                assert read[nodes[socket]] >= 0.98 * sum(read.values())


def test_a_users_membind_wins(seen):
    check(seen["membind"], (NODE_0, {1}))


def test_a_cpuset_with_only_hbm(seen):
    check(seen["only_hbm"], (NODE_0, {2}))


def test_a_small_hbm_is_filled_and_spills_to_its_own_ddr(seen):
    check(seen["spilling"], (NODE_0, {0, 2}))
    arena = seen["spilling"]["workers"][0]["arena"]
    assert arena["2"] > 750
    assert arena["2"] + arena["0"] >= 1200


def test_taskset_on_the_second_socket_leaves_its_slow_memory_alone(seen):
    check(seen["beside_cxl"], (NODE_1, {1}))


def test_slow_memory_that_is_named_holds_what_the_cache_evicts(seen):
    first, _, again = seen["cxl_as_a_tier"]["replies"]
    assert again["timings"]["cached_tokens"] == 112 and again["choices"] == first["choices"]
    [worker] = seen["cxl_as_a_tier"]["workers"]
    assert worker["restored_tokens"] >= 64 and worker["arena"].keys() == {"1", "3"}


def test_two_instances_that_start_together_take_a_socket_each(seen):
    first, second = sorted(seen["side_by_side"], key=lambda server: server["workers"][0]["cpus"])
    check(first, (NODE_0, {0}))
    check(second, (NODE_1, {1}))


def test_a_cpuset_and_a_quota_rewritten_under_load(seen):
    start, widened, moved, capped = stages = seen["rewritten"]["stages"]
    check(start, ([0, 1], {0}))
    check(widened, (NODE_0, {0}))
    check(moved, (NODE_1, {1}))
    check(capped, (NODE_1, {1}))
    workers = [stage["workers"][0] for stage in stages]
    assert [worker["threads"] for worker in workers] == [1, 2, 2, 1]
    assert [2, 3] in workers[1]["masks"]
    assert all(mask == NODE_1 for mask in workers[3]["masks"])
    assert workers[0]["pid"] == workers[1]["pid"] != workers[2]["pid"] == workers[3]["pid"]
    assert set(seen["rewritten"]["answers"]) == {True}


def test_a_memory_limit_lowered_under_load(seen):
    before, after = (
        seen["resized"][when]["kv_cache"]["total_blocks"] for when in ("before", "after")
    )
    assert after < before / 2
    assert set(seen["resized"]["answers"]) == {True}


def test_a_joined_host_follows_its_own_cpuset(seen):
    start, widened = seen["joined"]
    check(start, ([4, 5], {1}))
    check(widened, (NODE_1, {1}))
    assert start["workers"][0]["pid"] == widened["workers"][0]["pid"]
