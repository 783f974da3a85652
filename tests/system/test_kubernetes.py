"""The chart on a real API server, and its pods' own commands in the real image."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
import urllib.error
from pathlib import Path

import pytest
import trustme
import yaml
from clusters import control_plane
from images import Image, lay_out
from networks import Network, finish, wired_hosts
from servers import wait_until

from paddock.controller.setting_sources import from_file, to_settings

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm/paddock"
EXAMPLES = sorted((DEPLOY / "helm/examples").iterdir())
TINY = {"model": "/cache/tiny", "settings": {"kv-cache-size": "16MiB", "routing": "round-robin"}}
GRPC_PROBE = """
import grpc, sys
from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as stubs
stub = stubs.HealthStub(grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]))
answer = stub.Check(pb.HealthCheckRequest(service=sys.argv[2]), timeout=30)
sys.exit(answer.status != answer.SERVING)
"""
KEY = {"Authorization": "Bearer the-key"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as plane:
        yield plane


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    yield Image(folder).build()
    shutil.rmtree(folder, ignore_errors=True)


def helm(cluster, name, values, **options):
    flags = ["-n", name, "--set", "image.repository=paddock", "--values", "-"]
    arguments = ["upgrade", "--install", "paddock", CHART, *flags]
    return cluster.run("helm", *arguments, input=json.dumps(values), **options)


def install(cluster, name, values, *first):
    """Returns the pods."""
    cluster.add_namespace(name)
    if first:
        cluster.create(*first, flags=["-n", name])
    assert "violate" not in helm(cluster, name, values).stderr
    wanted = sum(one["spec"]["replicas"] for one in cluster.get(name, "deployments"))
    return wait_until(lambda: len(pods := cluster.get(name, "pods")) == wanted and pods)


def selected(selector, objects):
    labels = selector.get("matchLabels", selector).items()
    return [one for one in objects if labels <= one["metadata"].get("labels", {}).items()]


@pytest.mark.parametrize("example", [CHART / "values.yaml", *EXAMPLES], ids=lambda path: path.stem)
def test_each_example_gives_guaranteed_and_restricted_pods(cluster, example, tmp_path):
    values, name = yaml.safe_load(example.read_text()), example.stem
    pods = install(cluster, name, values)
    is_joined = values.get("shape") == "joined"
    assert len(pods) == values["replicas"] + is_joined
    for pod in pods:
        [container] = pod["spec"]["containers"]
        assert pod["status"]["qosClass"] == "Guaranteed"
        assert container["resources"]["limits"]["cpu"].isdecimal()
        assert not pod["spec"]["enableServiceLinks"]
        env, mounts = lay_out(pod, cluster.get(name, "configmaps,secrets"), tmp_path)
        assert to_settings(from_file(mounts["/etc/paddock/settings"] / "paddock.yaml")).model
        pause = (
            container["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in container else 0
        )
        drain = pause + int(env["PADDOCK_SHUTDOWN_TIMEOUT"])
        assert drain < pod["spec"]["terminationGracePeriodSeconds"]
    for service in cluster.get(name, "services"):
        chosen = selected(service["spec"]["selector"], pods)
        assert len(chosen) == (1 if is_joined else len(pods))
        ports = chosen[0]["spec"]["containers"][0]["ports"]
        offered = {port[key] for port in ports for key in ("name", "containerPort")}
        assert {port["targetPort"] for port in service["spec"]["ports"]} <= offered
    [budget] = cluster.get(name, "poddisruptionbudgets")
    assert len(selected(budget["spec"]["selector"], pods)) == values["replicas"]


def any_schema(group, kind):
    """The real definitions come with their operators, so these kinds' fields go unchecked."""
    plural, schema = f"{kind.lower()}s", {"x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": {"type": "object"} | schema}
    approval = {"api-approved.kubernetes.io": "unapproved, for a test"}
    names = {"kind": kind, "plural": plural}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": approval},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": [version]},
    }


def test_the_optional_parts_find_their_pods_and_an_upgrade_keeps_the_secret(cluster):
    cluster.create(
        any_schema("monitoring.coreos.com", "ServiceMonitor"),
        any_schema("inference.networking.k8s.io", "InferencePool"),
    )
    cluster.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
    for shape in ("standalone", "joined"):
        values = {"shape": shape, "autoscaling": {"enabled": True}, "hubToken": {"value": "t"}}
        values["serviceMonitor"] = {"enabled": True}
        values["inferencePool"] = {"enabled": True, "endpointPicker": {"name": "picker"}}
        pods = install(cluster, shape, values)
        scaler, monitor, pool = cluster.get(shape, "hpa,servicemonitors,inferencepools")
        [service] = selected(monitor["spec"]["selector"], cluster.get(shape, "services"))
        [pod] = selected(pool["spec"]["selector"], pods)
        assert selected(service["spec"]["selector"], pods) == [pod]
        assert pod["spec"]["containers"][0]["args"][0] == "serve"
        names = [one["metadata"]["name"] for one in cluster.get(shape, "deployments")]
        assert scaler["spec"]["scaleTargetRef"]["name"] == names[-1]

    before = cluster.get(shape, "secrets")[0]["data"]
    helm(cluster, shape, values | {"memory": "5Gi"})
    assert cluster.get(shape, "secrets")[0]["data"] == before
    assert before.keys() == {"hub-token", "join-secret"}


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"cpus": 1.5}, "cpus"),
        ({"cpus": "500m"}, "cpus"),
        ({"memory": "4GB"}, "memory"),
        ({"replica": 2}, "replica"),
        ({"settings": {"api_key": "k"}}, "use the value apiKey"),
    ],
)
def test_a_mistaken_value_is_refused(cluster, values, phrase):
    result = helm(cluster, "default", values, check=False)
    assert result.returncode and phrase in result.stderr


def test_kuberays_pods_are_guaranteed_and_restricted(cluster):
    job, service = yaml.safe_load_all((DEPLOY / "ray/kuberay.yaml").read_text())
    groups = job["spec"]["rayClusterSpec"]
    cluster.add_namespace("ray")
    for number, group in enumerate([groups["headGroupSpec"], *groups["workerGroupSpecs"]]):
        metadata = group["template"].get("metadata", {}) | {"name": f"pod-{number}"}
        pod = group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        cluster.create(pod, flags=["-n", "ray"])
    cluster.create(service, flags=["-n", "ray"])
    pods = cluster.get("ray", "pods")
    assert [pod["status"]["qosClass"] for pod in pods] == ["Guaranteed"] * 2
    assert selected(service["spec"]["selector"], pods) == pods[:1]


class Pod:
    """Runs a pod's container as the kubelet would, but for its limits."""

    def __init__(self, pod, objects, image, network, model, folder, names=""):
        [self._spec], self.network = pod["spec"]["containers"], network
        env, mounts = lay_out(pod, objects, folder)
        shutil.copytree(model, mounts["/cache"] / "tiny")
        subprocess.run(["chmod", "-R", "a+rX", mounts["/cache"]], check=True)
        mounts["/etc/hosts"] = mounts["/cache"].with_name("hosts")
        mounts["/etc/hosts"].write_text(names)
        self.container = image.start(network, self._spec["args"], env, mounts)

    def passes(self, kind):
        probe = self._spec[f"{kind}Probe"]
        if check := probe.get("httpGet"):
            url = (
                f"{check['scheme'].lower()}://{self.network.address}:{check['port']}{check['path']}"
            )
            return self.network.answers(url)
        check = probe["grpc"]
        arguments = [f"{self.network.address}:{check['port']}", check.get("service", "")]
        command = [*self.network.prefix, sys.executable, "-c", GRPC_PROBE, *arguments]
        return subprocess.run(command, capture_output=True).returncode == 0

    def wait_for(self, kind):
        self.container.wait_until(lambda: self.passes(kind) or time.sleep(0.5))

    def stop(self):
        self.container.init.terminate()


def certificate(name):
    authority = trustme.CA()
    issued = authority.issue_cert(name)
    files = {"ca.crt": authority.cert_pem, "tls.crt": issued.cert_chain_pems[0]}
    files["tls.key"] = issued.private_key_pem
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "certificate"},
        "stringData": {key: blob.bytes().decode() for key, blob in files.items()},
    }


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_standalone_pod_serves_and_drains(cluster, image, slow_model, tmp_path, scheme):
    values = TINY | {"apiKey": {"value": "the-key"}}
    values["tls"] = {"existingSecret": "certificate" if scheme == "https" else ""}
    [spec] = install(cluster, scheme, values, certificate("paddock"))
    objects, url = cluster.get(scheme, "configmaps,secrets"), f"{scheme}://127.0.0.1:8000"
    with Network() as network:
        pod = Pod(spec, objects, image, network, slow_model, tmp_path)
        with pod.container:
            for kind in ("startup", "readiness", "liveness"):
                pod.wait_for(kind)
            with pytest.raises(urllib.error.HTTPError, match="401"):
                network.open(f"{url}/v1/models")
            [worker] = network.json(f"{url}/status", headers=KEY)["workers"]
            # It runs under deploy/seccomp.json, and has been let to set its memory policy.
            process = Path(f"/proc/{worker['pid']}")
            assert "Seccomp:\t2" in (process / "status").read_text()
            assert "Uid:\t10001" in (process / "status").read_text()
            assert (process / "numa_maps").read_text().split()[1].startswith("prefer")

            streams = network.start_streams(url, KEY)
            pod.stop()
            for _, stream in streams:
                assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
            assert pod.container.process.wait(60) == 0


def test_a_worker_pod_that_dies_loses_no_request(cluster, image, slow_model, tmp_path):
    values = TINY | {"shape": "joined", "replicas": 2, "tls": {"joinSecret": "certificate"}}
    specs = install(cluster, "pods", values, certificate("paddock-join"))
    objects, url = cluster.get("pods", "configmaps,secrets"), "http://127.0.0.1:8000"
    with wired_hosts(3) as networks, contextlib.ExitStack() as stack:
        pods, names = [], f"{networks[0].address} paddock-join\n"
        for spec, network in zip(specs, networks, strict=True):
            pods.append(pod := Pod(spec, objects, image, network, slow_model, tmp_path, names))
            stack.enter_context(pod.container)
            pod.wait_for("startup")
            if len(pods) == 1:
                assert pod.passes("liveness") and not pod.passes("readiness")
        for pod in pods:
            pod.wait_for("readiness")

        expected = finish(networks[0].start_streams(url))
        streams = networks[0].start_streams(url)
        pods[1].container.init.children()[0].kill()
        assert finish(streams) == expected
        with networks[0].open(f"{url}/metrics") as metrics:
            assert b"paddock_failovers_total 2.0" in metrics.read()

        pods[0].stop()
        wait_until(lambda: not pods[2].passes("readiness"))
        assert pods[2].passes("liveness")
