"""Servers that share a host, and a host that withholds things."""

import json
import subprocess
import sys
from pathlib import Path

from servers import ANY_PORTS, Server, assert_one_line_error, run_paddock, thread_masks

from paddock.affinity.notation import format_list

DENYING = [sys.executable, Path(__file__).parents[1] / "support/deny_mempolicy.py"]


def test_claims_keep_servers_apart_and_die_with_them(tiny_model, two_cores, tmp_path):
    options = {
        "env": {"PADDOCK_CLAIMS_FILE": str(tmp_path / "claims")},
        "prefix": ["taskset", "-c", format_list(two_cores[0] + two_cores[1])],
    }
    one, other = (Server(tiny_model, "--cores", 1, **options) for _ in range(2))
    with one, other:
        taken = [tuple(server.workers[0].cpus) for server in (one, other)]
        assert sorted(taken) == two_cores
        assert all(mask == set(taken[0]) for mask in thread_masks(one.process.pid))
        assert "held by" not in one.log + other.log

        refused = run_paddock("serve", tiny_model, "--cores", 1, *ANY_PORTS, **options)
        assert_one_line_error(refused, "0 are free", f"pid {one.process.pid}")
        with Server(tiny_model, "--cpuset", format_list(taken[1]), **options) as intruder:
            assert f"are held by the Paddock with pid {other.process.pid};" in intruder.log

        one.process.kill()
        one.process.wait()
        freed = json.loads(run_paddock("plan", "--cores", 1, "--json", **options).stdout)
        assert tuple(freed["workers"][0]["cpus"]) == taken[0]


def test_claims_that_cannot_be_kept_stop_only_a_server_that_needs_them(tiny_model):
    env = {"PADDOCK_CLAIMS_FILE": "/nonexistent/claims"}
    result = run_paddock("serve", tiny_model, "--cores", 1, *ANY_PORTS, env=env)
    assert_one_line_error(result, "cannot open /nonexistent/claims")
    with Server(tiny_model, env=env) as server:
        assert server.client.status().ready


def test_a_denied_memory_policy_is_one_warning(tiny_model, two_cores):
    with Server(tiny_model, "--workers", 2, prefix=DENYING) as server:
        assert server.log.count("CAP_SYS_NICE") == 1
        assert server.client.generate("a", max_tokens=1).usage.completion_tokens == 1


def test_a_denied_memory_policy_is_an_error_where_hbm_was_asked_for():
    script = (
        "import os; from paddock.affinity import *\n"
        "cpus = tuple(os.sched_getaffinity(0))\n"
        "apply_placement(Placement((Team((cpus,), (0,), (0,)),), needs_policy=True))"
    )
    result = subprocess.run(
        [*DENYING, sys.executable, "-c", script], capture_output=True, text=True
    )
    assert "CAP_SYS_NICE), so --memory-nodes cannot be honoured" in result.stderr


def test_status_and_metrics_carry_the_kernels_view(server):
    [worker, *_] = server.json("/status")["workers"]
    assert set(worker["actual_cpus"]) == set().union(*thread_masks(worker["pid"]))
    assert server.metric('paddock_worker_cpus{kind="outside_plan",worker="0"}') == 0
    if Path("/proc/self/numa_maps").exists():
        [share, *_] = worker["resident_memory"]
        assert share["bytes"] > 0
        assert (
            server.metric(f'paddock_worker_memory_bytes{{node="{share["node"]}",worker="0"}}') > 0
        )
