import json
import os
import re
import subprocess

import pytest
from machines import GIB, write, write_machine
from servers import assert_one_line_error, run_paddock

POD = {
    "proc/self/cgroup": "0::/pod",
    "proc/self/status": "Name:\tsecret\nCpus_allowed_list:\t4-7,12-15",
    "proc/self/numa_maps": "55d0 bind:1,3 file=/secret N1=9",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000",
}


@pytest.fixture
def machine(tmp_path):
    return write_machine(tmp_path / "machine", extra=(16 * GIB, 200_000))


def planned(*arguments, **options):
    result = run_paddock("plan", "--json", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_sysroot_takes_nothing_from_the_host(machine, server):
    host_cpu = str(min(os.sched_getaffinity(0)))
    found = planned("--sysroot", machine, prefix=["taskset", "-c", host_cpu])
    assert [(w["cpus"], w["threads"], w["memory_nodes"]) for w in found["workers"]] == [
        ([0, 1, 2, 3, 8, 9, 10, 11], 4, [2, 0]),
        ([4, 5, 6, 7, 12, 13, 14, 15], 4, [3, 1]),
    ]
    assert found["warnings"] == []


def test_the_drawing_gives_reasons(machine):
    text = run_paddock("plan", "--sysroot", write(machine, POD)).stdout
    for line in (
        "node 3: HBM, 16.0 GiB free",
        "worker 0: CPUs 4-7,12-15, 2 threads, memory on node 1,3",
        "2 threads: cpu.max of /pod allows 2.5 CPUs",
        "memory follows the inherited policy, bind 1,3",
    ):
        assert line in text


def test_a_config_is_enough_to_plan_for_a_model(machine, tiny_model, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text())
    large = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 48}
    (tmp_path / "config.json").write_text(json.dumps(config | large))
    [wide] = planned(tmp_path, "--sysroot", machine)["workers"]
    assert [extent["nodes"] for extent in wide["weights"]] == [[2], [3], [0], [1]]
    assert [(team["cpus"], team["memory_nodes"]) for team in wide["teams"]] == [
        ([0, 1, 2, 3, 8, 9, 10, 11], [2, 0]),
        ([4, 5, 6, 7, 12, 13, 14, 15], [3, 1]),
    ]
    result = run_paddock("plan", tmp_path, "--sysroot", machine, "--memory-nodes", "hbm")
    assert_one_line_error(
        result, "not enough memory", "63.3 GiB of weights", "node 2-3", "fit with --weights int6"
    )


def test_a_plan_gives_estimates_and_the_layouts_that_lost(machine, tiny_model):
    write(machine, {"proc/cpuinfo": "vendor_id\t: AuthenticAMD\nflags\t: fma f16c avx2 avx_vnni"})
    arguments = tiny_model, "--sysroot", machine, "--workers", 1, "--kv-cache-size", "128KiB"
    found = planned(*arguments)
    speed, [warning] = found["estimate"], found["warnings"]
    assert found["instruction_set"] == "avx2-vnni"
    assert 0 < speed["stream_tokens_per_second"] <= speed["total_tokens_per_second"]
    assert f"so the context is {speed['context_tokens']} and not" in warning
    text = run_paddock("plan", *arguments).stdout
    for line in ("team 1, 50%: CPUs 4-7,12-15, 4 threads, memory on node 3,1", warning):
        assert line in text
    text = run_paddock("plan", tiny_model, "--sysroot", machine).stdout
    assert "These are not measurements" in text
    assert re.search(r"\n +2 +1 .* chosen *\n +1 +2 .* fewer copies", text)


def test_the_cpus_flags_name_the_instruction_set_that_the_kernels_choose():
    assert planned()["instruction_set"] == planned("--sysroot", "/")["instruction_set"]


@pytest.mark.parametrize("name", ["host.tar.xz", "host.tgz", "host"])
def test_a_capture_gives_the_same_plan_and_no_secrets(machine, tmp_path, name):
    write(machine, POD | {"sys/devices/ndbus0/dax0.0/target_node": 2, "sys/bus/dax/devices/x": ""})
    (machine / "sys/bus/dax/devices/dax0.0").symlink_to("../../../devices/ndbus0/dax0.0")
    original = planned("--sysroot", machine, "--capture", tmp_path / name)
    (copy := tmp_path / "copy").mkdir()
    subprocess.run(["tar", "-xf", tmp_path / name, "-C", copy], check=True)
    assert planned("--sysroot", copy) == original
    assert not any("secret" in file.read_text() for file in copy.rglob("*") if file.is_file())


def test_this_host_can_be_captured(tmp_path):
    original = planned("--capture", tmp_path / "host.tar")
    subprocess.run(["tar", "-xf", tmp_path / "host.tar", "-C", tmp_path], check=True)
    assert planned("--sysroot", tmp_path)["workers"] == original["workers"]


def test_a_plan_keeps_within_the_memory_that_is_stated(machine, tiny_model):
    found = planned(tiny_model, "--sysroot", machine, "--memory", "1GiB")
    [worker] = found["workers"]
    held = sum(extent["bytes"] for extent in worker["weights"] + worker["kv_cache"])
    assert (
        worker["peak_bytes"] == held + worker["overhead_bytes"] <= GIB - found["controller_bytes"]
    )
    result = run_paddock("plan", tiny_model, "--sysroot", machine, "--memory", "100MiB")
    assert_one_line_error(result, "not enough memory", "100 MiB free under --memory")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--memory-nodes fast", "is not hbm, ddr, or a list"),
        ("--memory-nodes 9", "names 9, but"),
        ("--cores-per-worker 9", "of 9 cores on 8 cores"),
        ("--cores 9", "8 are free"),
        ("--tensor-parallel-size 9", "with --tensor-parallel-size 9 on 8 cores"),
        ("--tensor-parallel-size 2 --backend torch", "PyTorch has one team"),
        ("--optimize speed", "'latency' or 'throughput'"),
        ("--instruction-set mmx", "no instruction set 'mmx'"),
        ("--device cuda", "no GPU"),
        ("--capture /nonexistent/file", "cannot write"),
        ("--sysroot /nonexistent", "not a folder"),
    ],
)
def test_what_cannot_be_planned(machine, flags, cause):
    assert_one_line_error(run_paddock("plan", "--sysroot", machine, *flags.split()), cause)
