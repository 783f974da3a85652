"""What counts as free, in each of the kernel's views, and what a plan does with it."""

import tarfile
from dataclasses import replace

import pytest
from machines import GIB, write, write_machine

from paddock.affinity import (
    Limits,
    ModelSize,
    PlacementError,
    Wishes,
    plan,
    read_limits,
    read_topology,
)
from paddock.affinity.machine.capture import capture
from paddock.affinity.machine.cgroups import Bound

NODE = "sys/devices/system/node"
EIGHT_B = ModelSize(15 * GIB, GIB, GIB // 8, 16 * GIB, 256 * GIB, controller=GIB // 2)
LXCFS = "60 50 0:40 /proc/meminfo /proc/meminfo rw - fuse.lxcfs lxcfs rw"


def meminfo(prefix="", **gibs):
    names = {"active": "Active(file)", "inactive": "Inactive(file)"}
    return "\n".join(f"{prefix}{names.get(key, key)}: {n << 20} kB" for key, n in gibs.items())


def stat(**gibs):
    return "\n".join(f"{name} {size * GIB}" for name, size in gibs.items())


def arcstats(**gibs):
    rows = "".join(f"\n{name:32}4    {size * GIB}" for name, size in gibs.items())
    return f"9 1 0x01 147 39984 5 6\nname{'':28}type data{rows}"


def planned(root, **wishes):
    return plan(read_topology(root), read_limits(root), Wishes(**wishes), EIGHT_B)


def total(chosen):
    return chosen.controller_bytes + sum(worker.peak_bytes for worker in chosen.workers)


def free(root):
    return [node.free / GIB for node in read_topology(root).nodes.values()]


@pytest.mark.parametrize(
    "shown",
    [
        meminfo(MemTotal=24, MemFree=20, MemAvailable=22),
        meminfo(MemTotal=24, MemFree=20, MemAvailable=24, active=1, inactive=1, Shmem=2),
        meminfo(MemTotal=24, MemFree=20, MemAvailable=22, inactive=2, KReclaimable=9),
    ],
    ids=["plain", "with shared memory as available", "with the host's slab"],
)
def test_a_limit_that_shows_only_in_meminfo_binds(tmp_path, shown):
    write(write_machine(tmp_path, ddr=128 * GIB), {"proc/meminfo": shown})
    assert read_limits(tmp_path).free_memory == Bound(22 * GIB, "/proc/meminfo")
    assert 17 * GIB < total(planned(tmp_path)) <= 22 * GIB


def test_the_hosts_own_meminfo_is_no_limit(tmp_path):
    write(write_machine(tmp_path), {"proc/meminfo": meminfo(MemTotal=64, MemFree=64)})
    assert read_limits(tmp_path).free_memory is None


@pytest.mark.parametrize(
    ("counters", "gibs"),
    [
        (stat(anon=1, active_file=15), 27),
        (stat(active_file=9, inactive_file=6, file_dirty=3, file_writeback=1), 23),
        (stat(file=15, shmem=10, active_anon=10, unevictable=5), 12),
        (stat(slab_reclaimable=6, slab_unreclaimable=2, hugetlb=8), 18),
    ],
    ids=["active files", "unwritten files", "shared and locked pages", "slab and huge pages"],
)
def test_what_gives_way_in_a_v2_group(tmp_path, counters, gibs):
    files = {"memory.max": 28 * GIB, "memory.current": 16 * GIB, "memory.stat": counters}
    write(write_machine(tmp_path) / "sys/fs/cgroup", files)
    assert read_limits(tmp_path).free_memory.value == gibs * GIB
    if gibs > 17:
        assert total(planned(tmp_path)) <= gibs * GIB
    else:
        with pytest.raises(PlacementError, match=r"12\.0 GiB free under memory\.max"):
            planned(tmp_path)


def test_a_v1_group_counts_those_below_it_and_the_limit_of_those_above(tmp_path):
    own = stat(active_file=1, dirty=1, hierarchical_memory_limit=28)
    below = stat(total_active_file=9, total_inactive_file=6, total_dirty=2, total_writeback=1)
    files = {
        "proc/self/mountinfo": "32 25 0:28 /docker/1 /memory ro - cgroup cgroup rw,memory",
        "proc/self/cgroup": "2:memory:/docker/1",
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/memory.usage_in_bytes": 16 * GIB,
        "memory/memory.stat": f"{own}\n{below}",
    }
    expected = Bound(24 * GIB, "hierarchical_memory_limit of /docker/1")
    assert read_limits(write(tmp_path, files)).free_memory == expected


@pytest.fixture
def busy(tmp_path):
    """Two nodes, with 16 and 4 GiB to spare."""
    caches = {"active": 5, "inactive": 4, "Dirty": 2, "Writeback": 1, "KReclaimable": 2}
    kept = {"SReclaimable": 1, "Shmem": 3, "Mlocked": 2}
    files = {
        f"{NODE}/node0/meminfo": meminfo("Node 0 ", MemTotal=32, MemFree=8, **caches, **kept),
        f"{NODE}/node1/meminfo": meminfo("Node 1 ", MemTotal=36, MemFree=4),
        "proc/meminfo": meminfo(MemTotal=68, MemFree=12),
    }
    return write(write_machine(tmp_path / "machine"), files)


def test_what_gives_way_on_a_node(busy):
    assert free(busy) == [16, 4]


@pytest.mark.parametrize(
    ("arc", "expected"),
    [
        (arcstats(size=14, c_min=2, mru_evictable_data=9, mfu_evictable_metadata=4), [20, 12]),
        (arcstats(size=14, c_min=2, mfu_evictable_data=3, mru_ghost_evictable_data=9), [17, 6]),
        (arcstats(size=1, c_min=2, mru_evictable_data=1), [16, 4]),
    ],
    ids=["down to its least", "only what is clean", "below its least"],
)
def test_the_zfs_cache_gives_way(busy, arc, expected):
    assert free(write(busy, {"proc/spl/kstat/zfs/arcstats": arc})) == expected


def test_the_hosts_zfs_cache_does_not_raise_a_containers_limit(tmp_path):
    files = {
        "proc/meminfo": meminfo(MemTotal=24, MemFree=10),
        "proc/self/mountinfo": LXCFS,
        "proc/spl/kstat/zfs/arcstats": arcstats(size=100, c_min=2),
    }
    assert read_limits(write(tmp_path, files)).free_memory.value == 10 * GIB


def zone(node, page, high, managed, protection):
    return (
        f"Node {node}, zone   Normal\n  pages free     7\n        high     {high * GIB // page}\n"
        f"        managed  {managed * GIB // page}\n"
        f"        protection: (0, {protection * GIB // page}, 0)\n"
        "  pagesets\n    cpu: 0\n              high:     378\n"
    )


@pytest.mark.parametrize("page", [4096, 65536])
def test_watermarks_are_not_free_and_a_capture_keeps_all_this(busy, tmp_path, page):
    zones = zone(0, page, 1, 2, 9) + zone(0, page, 1, 30, 0) + zone(1, page, 2, 36, 0)
    write(busy, {"proc/zoneinfo": zones})
    assert free(busy) == [13, 2]
    arc = arcstats(size=5, c_min=2)
    write(busy, {"proc/spl/kstat/zfs/arcstats": arc, "proc/self/mountinfo": LXCFS})
    capture(busy, tmp_path / "saved.tar")
    with tarfile.open(tmp_path / "saved.tar") as saved:
        write(tmp_path / "copy", {m.name: saved.extractfile(m).read().decode() for m in saved})
    assert free(tmp_path / "copy") == free(busy) == [14, 4]
    assert read_limits(tmp_path / "copy").free_memory == Bound(12 * GIB, "/proc/meminfo")


def test_stated_memory_takes_the_place_of_what_is_measured(busy):
    write(busy, {"sys/fs/cgroup/memory.max": 8 * GIB})
    with pytest.raises(PlacementError, match=r"8\.0 GiB free under memory\.max"):
        planned(busy)
    for gibs, workers in (18, 1), (30, 1), (60, 2):
        chosen = planned(busy, memory=gibs * GIB)
        assert (len(chosen.workers), gibs * 0.8 < total(chosen) / GIB <= gibs) == (workers, True)
    assert total(planned(busy, memory=500 * GIB)) <= 68 * GIB
    with pytest.raises(PlacementError, match=r"512 MiB for the controller.* under --memory"):
        planned(busy, memory=16 * GIB + GIB // 4)


def test_what_a_worker_takes_to_run_grows_with_its_threads_and_its_cache(tmp_path):
    topology = read_topology(write_machine(tmp_path, nodes=1, cores=8, ddr=100 * GIB))
    steps = {"step_per_thread": GIB, "step_included": 2 * GIB, "step_most": 6 * GIB}
    size = replace(EIGHT_B, requests=GIB, per_thread=GIB // 8, kv_upkeep=1 << 18, **steps)
    for cores, gibs in (1, 3.125), (4, 5.5), (8, 8):
        [worker] = plan(topology, Limits(), Wishes(cores=cores, kv_bytes=4 * GIB), size).workers
        assert (worker.overhead, worker.peak_bytes) == (gibs * GIB, (19 + gibs) * GIB)
    assert 29 * GIB < total(plan(topology, Limits(), Wishes(memory=30 * GIB), size)) <= 30 * GIB
