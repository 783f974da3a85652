"""Reading a machine and its limits from a root folder."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from machines import GIB, write, write_machine

from paddock.affinity import PlacementError, read_limits, read_topology
from paddock.affinity.machine.cgroups import Bound
from paddock.affinity.machine.mempolicy import MemoryPolicy
from paddock.affinity.notation import format_list, parse_list, parse_size

CPU, NODE = "sys/devices/system/cpu", "sys/devices/system/node"
ONLINE = frozenset(range(16))
V2 = {"proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"}


@given(st.frozensets(st.integers(0, 70), min_size=1))
def test_lists_survive_the_round_trip(ids):
    assert parse_list(format_list(ids)) == ids


def test_lists_and_sizes_as_people_type_them():
    assert parse_list(" 0 - 2, 8-12:2,\n") == {0, 1, 2, 8, 10, 12}
    assert {parse_size(text) for text in ("2GiB", "2 gib", "2G", "2Gi", "2048MiB")} == {2 * GIB}
    assert (parse_size("1.5GB"), parse_size("512")) == (1_500_000_000, 512)


@pytest.mark.parametrize("text", ["3-1", "-1", "a", "1-", "0-99999999", "1 2", "0-4:0", "²"])
def test_a_malformed_list_is_refused(text):
    with pytest.raises(PlacementError, match="is not a list"):
        parse_list(text)


def test_cores_are_sets_of_siblings(tmp_path):
    topology = read_topology(write_machine(tmp_path, nodes=2, cores=2))
    assert [(core.cpus, core.node) for core in topology.cores] == [
        ((0, 4), 0),
        ((1, 5), 0),
        ((2, 6), 1),
        ((3, 7), 1),
    ]


def test_masks_nul_bytes_offline_cpus_and_sparse_nodes(tmp_path):
    files = {
        f"{CPU}/cpu{cpu}/topology/thread_siblings": f"00,{3 << cpu // 2 * 2:x}\n\0"
        for cpu in range(4)
    }
    files |= {f"{CPU}/cpu3/online": 0, f"{CPU}/cpu0/topology/physical_package_id": -1}
    files |= {f"{NODE}/node0/cpumap": "3", f"{NODE}/node0/distance": "10 32"}
    files |= {
        f"{NODE}/node8/cpulist": "",
        f"{NODE}/node8/cpumap": "c",
        f"{NODE}/node8/distance": "32 10",
    }
    topology = read_topology(write(tmp_path, files))
    assert [(core.cpus, core.node) for core in topology.cores] == [((0, 1), 0), ((2,), 8)]
    assert (topology.distance(0, 8), topology.warnings) == (32, ())


def test_without_sysfs_each_allowed_cpu_is_a_core(tmp_path):
    files = {"proc/self/status": "Cpus_allowed_list:\t2-3", "proc/meminfo": "MemTotal: 1024 kB"}
    topology = read_topology(write(tmp_path, files))
    assert [(core.cpus, core.node) for core in topology.cores] == [((2,), 0), ((3,), 0)]
    assert (topology.nodes[0].free, len(topology.warnings)) == (1 << 20, 1)


@pytest.mark.parametrize(
    ("bandwidth", "files", "kind"),
    [
        (200_000, {}, "hbm"),
        (30_000, {}, "slow"),
        (70_000, {}, "unknown"),
        (0, {}, "unknown"),
        (0, {"proc/cpuinfo": "vendor_id\t: GenuineIntel\nmodel\t\t: 143"}, "hbm"),
        (0, {f"{NODE}/node0/distance": "10 17"}, "persistent"),
        (200_000, {"proc/driver/nvidia/gpus/0:1/numa_status": "Node:  1\nStatus: online"}, "gpu"),
    ],
)
def test_the_kind_of_a_node_without_cpus(tmp_path, bandwidth, files, kind):
    write(write_machine(tmp_path, nodes=1, extra=(GIB, bandwidth)), files)
    assert [node.kind for node in read_topology(tmp_path).nodes.values()] == ["ddr", kind]


@pytest.mark.parametrize(("bus", "kind"), [("ACPI0017:00", "cxl"), ("ndbus0", "persistent")])
def test_a_dax_device_tells_the_kind(tmp_path, bus, kind):
    write_machine(tmp_path, nodes=1, extra=(GIB, 200_000))
    write(tmp_path, {f"sys/devices/{bus}/dax0.0/target_node": 1, "sys/bus/dax/devices/x": ""})
    (tmp_path / "sys/bus/dax/devices/dax0.0").symlink_to(f"../../../devices/{bus}/dax0.0")
    assert read_topology(tmp_path).nodes[1].kind == kind


def test_an_empty_root_restricts_nothing(tmp_path):
    assert not any(vars(read_limits(tmp_path)).values())


def test_cgroup_v2_limits_are_the_least_over_all_ancestors(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "proc/self/status": "Cpus_allowed_list:\t2-9\nMems_allowed_list:\t0-1",
        "sys/fs/cgroup/pod/cpu.max": "650000 100000",
        "sys/fs/cgroup/pod/cpuset.cpus.effective": "0-7",
        "sys/fs/cgroup/pod/memory.high": 1000,
        "sys/fs/cgroup/pod/memory.current": 600,
        "sys/fs/cgroup/pod/memory.stat": "active_file 50\ninactive_file 100",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": 900,
    }
    limits = read_limits(write(tmp_path, V2 | files))
    assert (limits.allowed(ONLINE), limits.memory_nodes) == (set(range(2, 8)), {0, 1})
    assert limits.cpu_quota == Bound(6.5, "cpu.max of /pod")
    assert limits.free_memory == Bound(550, "memory.high of /pod")


def test_a_container_on_a_mixed_host_sees_only_its_own_v1_groups(tmp_path):
    files = {
        "proc/self/mountinfo": V2["proc/self/mountinfo"]
        + "\n31 25 0:27 /docker/1 /cg\\040v1/cpu ro - cgroup cgroup rw,cpu,cpuacct"
        + "\n32 25 0:28 /docker/1 /cg\\040v1/memory ro - cgroup cgroup rw,memory",
        "proc/self/cgroup": "3:cpu,cpuacct:/docker/1\n2:memory:/docker/1\n0::/",
        "cg v1/cpu/cpu.cfs_quota_us": 75000,
        "cg v1/cpu/cpu.cfs_period_us": 50000,
        "cg v1/memory/memory.limit_in_bytes": 9223372036854771712,
        "sys/fs/cgroup/cpuset.cpus.effective": "1-2",
    }
    limits = read_limits(write(tmp_path, files))
    assert limits.cpu_quota == Bound(1.5, "cpu.cfs_quota_us of /docker/1")
    assert (limits.free_memory, limits.allowed(ONLINE)) == (None, {1, 2})


@pytest.mark.parametrize(
    ("spelling", "policy"),
    [
        ("default", None),
        ("local", None),
        ("bind:1", MemoryPolicy("bind", {1})),
        ("bind=static|balancing:0,2", MemoryPolicy("bind", {0, 2})),
        ("prefer (many):0-1", MemoryPolicy("prefer (many)", {0, 1})),
        ("weighted interleave:0-1", MemoryPolicy("weighted interleave", {0, 1})),
    ],
)
def test_the_inherited_memory_policy(tmp_path, spelling, policy):
    write(tmp_path, {"proc/self/numa_maps": f"55d0a000 {spelling} file=/bin/python mapped=9 N0=9"})
    assert read_limits(tmp_path).policy == policy
