"""Captures of real machines."""

import subprocess

import pytest
from machines import CAPTURES

from paddock.affinity import plan, read_limits, read_topology
from paddock.affinity.notation import format_list

# The usable CPUs, the usable cores, and each worker's memory nodes.
EXPECTED = {
    "xeon-max-snc4": ("0-191", 96, [(node + 8, node) for node in range(8)]),
    "knl-snc4-hbm": ("0-63", 16, [(7, 0), (4, 1), (5, 2), (6, 3)]),
    "qemu-hbm-nvm": ("0-5", 6, [(0,), (4, 1), (2, 0, 1)]),
    "xeon-snc2-pmem": ("0-111", 56, [(0,), (1,), (2,), (3,)]),
    "power9-gpu-nodes": ("0-15,88-103", 8, [(0,), (8,)]),
    "memoryless-nodes": ("0-7", 8, [(5,), (8,), (6,), (9,)]),
    "xeon-2s-smt": ("0-31", 16, [(0,), (1,)]),
    "kunpeng-920": ("0-127", 128, [(0,), (1,), (2,), (3,)]),
    "amd-sparse-nodes": ("0-47", 48, [(node,) for node in (0, 1, 2, 33, 34, 45, 72, 73)]),
    "slurm-cgroup-v2": ("0-5", 6, [(0,), (1,)]),
    "cpuset-v1-offline": (
        "0-3,5-6,12-15",
        10,
        [(1, 2, 3, 4), (1,), (2,), (3,), *[(1, 2, 3, 4)] * 2],
    ),
    "offline-node0": ("4-20", 17, [(1,), (1,)]),
    "overlapping-nodes": ("0-7", 8, [tuple(range(8))]),
    "raptor-lake-hybrid": ("0-19", 14, [(0,), (0,)]),
}


@pytest.mark.skipif(not CAPTURES.is_dir(), reason=f"no captured machines in {CAPTURES}")
@pytest.mark.parametrize("name", EXPECTED)
def test_the_default_plan(tmp_path, name):
    subprocess.run(["tar", "-xf", CAPTURES / f"{name}.tar.xz", "-C", tmp_path], check=True)
    chosen = plan(read_topology(tmp_path / name), read_limits(tmp_path / name))
    cpus, cores, memory = EXPECTED[name]
    used = {cpu for worker in chosen.workers for cpu in worker.cpus}
    assert format_list(used.union(chosen.controller_cpus)) == cpus
    assert sum(worker.threads for worker in chosen.workers) == cores - (cores >= 32)
    assert [worker.memory_nodes for worker in chosen.workers] == memory
