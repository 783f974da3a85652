"""A real Ray cluster: two nodes in two network namespaces, under different CPU masks."""

import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest
import trustme
import yaml
from certificates import as_kubernetes, files_of
from hosts import LONG_ANSWER, Program
from networks import finish
from ray_clusters import BIN, ray_cluster
from servers import ANY_PORTS, PADDOCK, assert_one_line_error, is_gone, run_paddock, wait_until

FILES = Path(__file__).parents[2] / "deploy/ray"
CORES = [[cpu] for cpu in sorted(os.sched_getaffinity(0))[:2]]
SMALL = ["--kv-cache-size", "16MiB", "--no-prompt-lookup"]


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as made:
        made.start(0, CORES[0], "--num-cpus=1", "--labels=role=head")
        yield made


class Deployment(Program):
    def __init__(self, cluster, model, *flags):
        self.network = cluster.networks[0]
        command = [PADDOCK, "serve", model, "--ray", cluster.address, *ANY_PORTS, *SMALL, *flags]
        super().__init__(*self.network.prefix, *command, env=cluster.environment(0))

    def ready(self):
        self.url = self.wait_until(lambda: re.search(r"HTTP on (\S+)\n", self.log))[1]
        return self

    def workers(self):
        """Those that are ready, by their node's address."""
        workers = self.network.json(f"{self.url}/status")["workers"]
        return {one["host"].partition("/")[0]: one for one in workers if one["state"] == "ready"}

    def start_streams(self):
        return self.network.start_streams(self.url)

    def family(self):
        """Its driver, and each worker with its keeper, its agent and its actor."""
        workers = [psutil.Process(one["pid"]) for one in self.workers().values()]
        above = [parent for worker in workers for parent in worker.parents()[:3]]
        return [one.pid for one in (*psutil.Process(self.process.pid).children(), *workers, *above)]


def wait_until_gone(pids):
    wait_until(lambda: all(map(is_gone, pids)))


def test_a_node_dies_and_comes_back_and_nothing_is_left(cluster, slow_model):
    head, other = (network.address for network in cluster.networks)
    node = cluster.start(1, CORES[1], "--num-cpus=1")
    with Deployment(cluster, slow_model, "--routing", "round-robin") as paddock:
        expected = finish(paddock.ready().start_streams())
        workers = paddock.workers()
        for address, cpus in zip((head, other), CORES, strict=True):
            assert workers[address]["actual_cpus"] == cpus
            assert workers[address]["generated_tokens"] == 2 * LONG_ANSWER["max_tokens"]
            assert psutil.Process(workers[address]["pid"]).nice() == 0

        streams = paddock.start_streams()
        node.kill()
        assert finish(streams) == expected
        with paddock.network.open(f"{paddock.url}/metrics") as metrics:
            assert re.search(rb"paddock_failovers_total\{.*} 2.0", metrics.read())

        with cluster.start(1, CORES[1], "--num-cpus=1") as node:
            paddock.wait_until(lambda: other in paddock.workers())
            assert finish(paddock.start_streams()) == expected
            assert paddock.workers()[other]["generated_tokens"]

            family = paddock.family()
            assert len(family) == 9
            paddock.process.terminate()
            assert paddock.process.wait(60) == 0
            wait_until_gone(family)
            assert "Traceback" not in paddock.log


def test_two_deployments_on_one_node_get_disjoint_cores(cluster, tiny_model, tmp_path):
    both = [cpu for core in CORES for cpu in core]
    with (
        cluster.start(1, both, "--num-cpus=2", "--labels=role=big", '--resources={"fast": 1}'),
        Deployment(cluster, tiny_model, "--ray-cpus=1", "--ray-label=role=big") as one,
        Deployment(cluster, tiny_model, "--ray-cpus=1", "--ray-resource=fast=1") as two,
    ):
        workers = [worker for each in (one, two) for worker in each.ready().workers().values()]
        assert sorted(worker["actual_cpus"] for worker in workers) == CORES
        family = one.family() + two.family()
        for each in (one, two):
            each.process.kill()
        wait_until_gone(family)


def test_controllers_in_a_group_share_their_workers_and_changes(
    cluster, versions, tmp_path, request
):
    def end_the_node():
        for agent in actor.children():
            agent.terminate()  # as it would 20 s after its last controller
        wait_until_gone([worker["pid"], actor.pid])

    (secret := tmp_path / "secret").write_text("0123456789abcdef")
    flags = ["--ray-label=role=head", "--ray-group=g", "--join-secret-file", secret]
    head = cluster.networks[0].address
    with Deployment(cluster, versions[0], *flags) as one:
        [worker] = one.ready().workers().values()
        actor = psutil.Process(worker["pid"]).parents()[2]
        request.addfinalizer(end_the_node)
        with Deployment(cluster, versions[0], *flags) as two:
            assert two.ready().workers()[head]["pid"] == worker["pid"]
            port = re.search(r"gRPC on \S+:(\d+)", one.log)[1]
            load = "load", versions[1], "--name", "more", "--grpc-port", port
            assert not run_paddock(*load, prefix=one.network.prefix).returncode
            two.wait_until(lambda: two.network.answers(f"{two.url}/v1/models/more"))
            one.process.kill()
            body = {"prompt": "a", "max_tokens": 5, "ignore_eos": True, "model": "more"}
            assert two.network.json(f"{two.url}/v1/completions", body)["choices"]
            assert not is_gone(worker["pid"])
            two.process.terminate()
            assert two.process.wait(60) == 0


def test_a_node_follows_the_operators_renewed_certificate(cluster, tiny_model, tmp_path):
    head = cluster.networks[0].address
    as_kubernetes(tmp_path, files_of(trustme.CA(), head))
    files = {"certfile": "tls.crt", "keyfile": "tls.key", "ca-file": "ca.crt"}
    flags = [f"--join-{flag}={tmp_path / name}" for flag, name in files.items()]
    with Deployment(cluster, tiny_model, "--ray-label=role=head", *flags) as paddock:
        before = paddock.ready().workers()[head]
        as_kubernetes(tmp_path, files_of(trustme.CA(), head))
        psutil.Process(before["pid"]).kill()
        after = paddock.wait_until(
            lambda: (one := paddock.workers().get(head)) and one["pid"] != before["pid"] and one
        )
        assert (after["id"], after["restarts"]) == (before["id"], 1)
        family = paddock.family()
        paddock.process.terminate()
        wait_until_gone(family)


@pytest.mark.parametrize(
    ("flags", "env", "phrase"),
    [
        (["--ray", "192.0.2.1:6380"], {}, "cannot reach Ray at 192.0.2.1:6380"),
        ([], {"RAY_AUTH_TOKEN": "0" * 64}, "refuses our token"),
        (["--ray-cpus", 64], {}, "a node needs 64 CPU free"),
        (["--ray-label", "role=none"], {}, "no Ray node has the label role=none"),
        (["--ray-label", "role=head", "--kv-cache-size", "900TiB"], {}, "not enough memory"),
    ],
)
def test_what_ray_cannot_give_is_one_line(cluster, tiny_model, flags, env, phrase):
    arguments = ["serve", tiny_model, "--ray", cluster.address, *ANY_PORTS, *flags]
    prefix, env = cluster.networks[0].prefix, cluster.environment(0) | env
    assert_one_line_error(run_paddock(*arguments, prefix=prefix, env=env), phrase)


def test_the_job_recipe_serves_until_the_job_is_stopped(cluster, tiny_model):
    network, dashboard = cluster.networks[0], "http://127.0.0.1:8265"

    def run(*command):
        env = os.environ | cluster.environment(0)
        return subprocess.check_output([*network.prefix, *command], env=env, text=True)

    said = run(FILES / "submit", dashboard, tiny_model, "--ray-label=role=head", *SMALL)
    wait_until(lambda: network.answers("http://127.0.0.1:8000/health"), 120)
    body = {"prompt": "a", "max_tokens": 5, "ignore_eos": True}
    answer = network.json("http://127.0.0.1:8000/v1/completions", body)
    assert answer["usage"]["completion_tokens"] == 5
    [worker] = network.json("http://127.0.0.1:8000/status")["workers"]
    run(BIN / "ray", "job", "stop", "--address", dashboard, re.search(r"raysubmit_\w+", said)[0])
    wait_until_gone([worker["pid"]])
    assert not network.answers("http://127.0.0.1:8000/health/live")


def test_the_cluster_file_is_valid():
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(yaml.safe_load((FILES / "cluster.yaml").read_text())))
