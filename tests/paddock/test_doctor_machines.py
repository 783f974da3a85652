"""What the doctor makes of made-up machines."""

import pytest
from machines import GIB, write, write_machine

from paddock.affinity import Wishes
from paddock.contract.engine_config import EngineConfig
from paddock.doctor import examination, measurements
from paddock.doctor.examination import REAL_SHAPES, Examination, core_counts
from paddock.doctor.host_settings import find_costly_settings
from paddock.doctor.machine import Machine

THP, CPU = "sys/kernel/mm/transparent_hugepage", "sys/devices/system/cpu"
CLOCK = f"{CPU}/cpu3/cpufreq"
WELL_SET = {
    f"{THP}/enabled": "always [madvise] never",
    f"{THP}/defrag": "always defer defer+madvise [madvise] never",
    f"{THP}/hpage_pmd_size": 2 << 20,
    f"{THP}/hugepages-2048kB/enabled": "always [inherit] madvise never",
    f"{CLOCK}/scaling_governor": "performance",
    f"{CLOCK}/scaling_max_freq": 3_490_000,
    f"{CLOCK}/cpuinfo_max_freq": 3_500_000,
    f"{CPU}/intel_pstate/no_turbo": 0,
    f"{CPU}/cpufreq/boost": 1,
    "proc/sys/kernel/numa_balancing": 0,
    "proc/self/cgroup": "0::/alice",
    "proc/self/status": "THP_enabled:\t1",
    "sys/fs/cgroup/alice/cpu.max": "800000 100000",
}
NEVER, QUOTA = "always madvise [never]", "sys/fs/cgroup/alice/cpu.max"
CACHED = {
    "sys/devices/system/node/node1/meminfo": "Node 1 MemTotal: 33554432 kB\n"
    "Node 1 MemFree: 1048576 kB\nNode 1 Inactive(file): 31457280 kB"
}


def findings(root, files, is_policy_denied=False, **shape):
    machine = Machine(write(write_machine(root, **shape), WELL_SET | files))
    return find_costly_settings(root, machine.topology, machine.limits, is_policy_denied)


@pytest.mark.parametrize(
    ("files", "setting", "words"),
    [
        ({f"{THP}/enabled": NEVER}, "huge_pages", f"echo madvise > /{THP}/enabled"),
        ({f"{THP}/hugepages-2048kB/enabled": NEVER}, "huge_pages", "2048kB/enabled"),
        ({f"{THP}/defrag": "always [defer] madvise never"}, "huge_pages", "defrag is defer"),
        ({"proc/self/status": "THP_enabled:\t0"}, "huge_pages", "for this process"),
        ({"proc/sys/kernel/numa_balancing": 1}, "numa_balancing", "numa_balancing=0"),
        ({f"{CLOCK}/scaling_governor": "powersave"}, "governor", "CPUs 3 is powersave"),
        ({f"{CLOCK}/scaling_max_freq": 2_000_000}, "clock_limit", "CPUs 3 is capped"),
        ({f"{CPU}/intel_pstate/no_turbo": 1}, "turbo", "echo 0"),
        ({f"{CPU}/cpufreq/boost": 0}, "turbo", "echo 1"),
        ({QUOTA: "250000 100000"}, "cpu_quota", "2.5 CPUs of 8 cores"),
        ({"proc/self/status": "Cpus_allowed_list:\t0-7"}, "shared_cores", "CPUs 8-15"),
        ({"proc/self/status": "Mems_allowed_list:\t0"}, "remote_memory", "node 1"),
        ({"proc/self/numa_maps": "55d0 bind:1 file=/x"}, "remote_memory", "node 0"),
        ({"proc/self/numa_maps": "55d0 interleave:0-1 file=/x"}, "memory_policy", "nodes 0-1"),
        (CACHED, "page_cache", "30.0 GiB of page cache fills node 1"),
    ],
)
def test_each_costly_setting_is_named_with_its_remedy(tmp_path, files, setting, words):
    [finding] = findings(tmp_path, files)
    assert finding.setting == setting
    assert words in f"{finding.problem} {finding.remedy}"
    assert "alice" not in repr(finding)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {f"{THP}/enabled": NEVER, f"{THP}/hugepages-2048kB/enabled": "[always] inherit never"},
        {f"{CLOCK}/scaling_governor": "powersave", "proc/self/status": "Cpus_allowed_list:\t0,8"},
        CACHED | {"proc/sys/vm/zone_reclaim_mode": 1},
    ],
)
def test_what_costs_us_nothing_is_not_named(tmp_path, files):
    assert findings(tmp_path, files) == []


@pytest.mark.parametrize(("nodes", "named"), [(1, []), (2, ["seccomp", "numa_balancing"])])
def test_numa_settings_matter_only_with_several_nodes(tmp_path, nodes, named):
    found = findings(tmp_path, {"proc/sys/kernel/numa_balancing": 1}, True, nodes=nodes)
    assert [one.setting for one in found] == named


def test_sockets_that_show_as_one_node(tmp_path):
    second = {f"{CPU}/cpu3/topology/physical_package_id": 1}
    assert [one.setting for one in findings(tmp_path, second, nodes=1)] == ["numa_nodes"]


def test_a_large_machine_is_measured_at_a_few_sizes_and_each_reach(tmp_path):
    root = write_machine(tmp_path, nodes=8, cores=32, smt=1, l3_cores=8, extra=(16 * GIB, 200_000))
    machine = Machine(
        write(root, {f"{CPU}/cpu{n}/cache/index3/size": "32768K" for n in range(256)})
    )
    assert core_counts(machine) == [None, 1, 32, 64, 4, 16]
    assert [len(machine.on(cores).teams) for cores in machine.reaches().values()] == [1, 1, 2, 8]
    assert [machine.on(cores).threads for cores in machine.reaches().values()] == [8, 32, 64, 256]
    readers = machine.on(machine.readers(machine.topology.nodes[9]))
    assert readers.cpus == tuple(range(32, 64))
    assert machine.l3_bytes(readers.cpus) == 128 << 20


def test_measurements_stay_within_the_limits(tmp_path):
    status = "Cpus_allowed_list:\t4-7,12-15\nMems_allowed_list:\t1"
    files = {QUOTA: "250000 100000", "sys/fs/cgroup/alice/memory.max": GIB}
    machine = Machine(
        write(write_machine(tmp_path), WELL_SET | files | {"proc/self/status": status})
    )
    assert [node.id for node in machine.nodes] == [1]
    assert machine.free_bytes([1]) == GIB
    assert machine.on(machine.cores).cpus == (4, 5, 12, 13)
    assert [machine.place(Wishes(cores=n)).threads for n in core_counts(machine)] == [2, 1]
    assert "alice" not in repr([machine.limits, machine.describe()])


def test_a_machine_with_hbm_is_examined_node_by_node_and_scaled_to_whole_models(
    tmp_path, monkeypatch
):
    """Nothing can be pinned to its CPUs, so a node reads at 100 GB/s and a layer takes 1 ms."""

    def time_steps(worker, shapes, *_):
        return measurements.StepSeconds(1, *[1e-3 * shapes["num_hidden_layers"]] * 2)

    monkeypatch.setattr(examination, "isolated", lambda measure, _: measure())
    monkeypatch.setattr(measurements, "is_policy_denied", lambda _: False)
    monkeypatch.setattr(measurements, "read_node", lambda *_: 100e9)
    monkeypatch.setattr(measurements, "time_barrier", lambda worker, _: worker.threads * 1e-7)
    monkeypatch.setattr(measurements, "time_products", lambda *_, **__: {"bf16": 40e9})
    monkeypatch.setattr(measurements, "time_steps", time_steps)
    machine = Machine(write_machine(tmp_path, nodes=4, cores=12, extra=(16 * GIB, 200_000)))
    report = Examination(machine, REAL_SHAPES, EngineConfig(weights="bf16"), 300, str).run()

    assert report.failures == []
    own, remote = report.bandwidths[:8], report.bandwidths[8:]
    assert [(one.node, one.readers_node) for one in own] == [(n, n % 4) for n in range(8)]
    assert [(one.node, one.is_remote) for one in remote] == [(n, True) for n in (1, 2, 5, 6)]
    assert report.measured.barrier_seconds == pytest.approx(48e-7)
    points = report.scaling_by_model()["Llama-3-8B"]
    assert [(one.threads, one.teams) for one in points] == [
        (1, 1),
        (4, 1),
        (12, 1),
        (24, 2),
        (47, 4),
    ]
    assert points[-1].memory_nodes == [4, 5, 6, 7]
    assert points[-1].stream.measured == pytest.approx(1000 / 32)
    # A token reads 15 GB: the weights, less the embedding.
    assert points[-1].bandwidth_share == pytest.approx(15.1e9 / 0.032 / 400e9, rel=0.01)
    assert any(note.startswith("Llama-3-8B on 1 core gives") for note in report.notes)
