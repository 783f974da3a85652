"""The chart on a real API server, and its pods' own commands in the real image."""

import base64
import contextlib
import json
import re
import shutil
import ssl
import subprocess
import sys
import time
import urllib.error
from pathlib import Path

import pytest
import trustme
import yaml
from certificates import as_kubernetes, files_of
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


def secrets_of(cluster, name):
    """Without Helm's own."""
    found = [one["data"] for one in cluster.get(name, "secrets") if one["type"] == "Opaque"]
    return {key: base64.b64decode(text).decode() for data in found for key, text in data.items()}


def key_from_the_notes(cluster, name):
    notes = cluster.run("helm", "get", "notes", "paddock", "-n", name).stdout
    [line] = [line for line in notes.splitlines() if "KEY=" in line]
    return cluster.shell(f'{line}; printf %s "$KEY"')


def selected(selector, objects):
    labels = selector.get("matchLabels", selector).items()
    return [one for one in objects if labels <= one["metadata"].get("labels", {}).items()]


@pytest.mark.parametrize("example", [CHART / "values.yaml", *EXAMPLES], ids=lambda path: path.stem)
def test_each_example_gives_guaranteed_and_restricted_pods(cluster, example, tmp_path):
    values, name = yaml.safe_load(example.read_text()), example.stem
    pods = install(cluster, name, values)
    is_joined = values.get("shape") == "joined"
    assert len(pods) == values["replicas"] + 2 * is_joined
    for pod in pods:
        [container] = pod["spec"]["containers"]
        assert pod["status"]["qosClass"] == "Guaranteed"
        assert container["resources"]["limits"]["cpu"].isdecimal()
        assert not pod["spec"]["enableServiceLinks"]
        env, mounts = lay_out(pod, cluster.get(name, "configmaps,secrets"), tmp_path)
        assert to_settings(
            from_file(mounts["/etc/paddock/settings"] / "paddock.yaml").shared
        ).models.model
        if container["args"][0] == "serve":
            assert len((mounts["/etc/paddock/api-key"] / "keys").read_text()) == 40
        else:
            assert "/etc/paddock/api-key" not in mounts
        pause = (
            container["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in container else 0
        )
        drain = pause + int(env["PADDOCK_SHUTDOWN_TIMEOUT"])
        assert drain < pod["spec"]["terminationGracePeriodSeconds"]
    for service in cluster.get(name, "services"):
        chosen = selected(service["spec"]["selector"], pods)
        assert len(chosen) == (2 if is_joined else len(pods))
        ports = chosen[0]["spec"]["containers"][0]["ports"]
        offered = {port[key] for port in ports for key in ("name", "containerPort")}
        assert {port["targetPort"] for port in service["spec"]["ports"]} <= offered
    budgets = cluster.get(name, "poddisruptionbudgets")
    covered = [len(selected(one["spec"]["selector"], pods)) for one in budgets]
    assert covered == [2] * is_joined + [values["replicas"]]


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
        servers = selected(pool["spec"]["selector"], pods)
        assert selected(service["spec"]["selector"], pods) == servers
        assert {pod["spec"]["containers"][0]["args"][0] for pod in servers} == {"serve"}
        names = [one["metadata"]["name"] for one in cluster.get(shape, "deployments")]
        assert scaler["spec"]["scaleTargetRef"]["name"] == names[-1]

    before = secrets_of(cluster, shape)
    helm(cluster, shape, values | {"memory": "5Gi"})
    assert secrets_of(cluster, shape) == before
    assert before.keys() == {"api-key", "hub-token", "join-secret"}
    assert before["api-key"] != secrets_of(cluster, "standalone")["api-key"]

    helm(cluster, shape, values | {"apiKey": {"value": "# ours\none  # web\ntwo\n", "key": "a.b"}})
    assert key_from_the_notes(cluster, shape) == "one"


def test_a_second_rendering_does_not_replace_the_secrets(cluster):
    def apply():
        flags = ["--set", "image.repository=paddock,shape=joined"]
        rendered = cluster.run("helm", "template", "paddock", CHART, *flags).stdout
        cluster.run("kubectl", "apply", "-n", "gitops", "-f", "-", input=rendered, check=False)
        return secrets_of(cluster, "gitops")

    cluster.add_namespace("gitops")
    first = apply()
    assert first.keys() == {"api-key", "join-secret"}
    assert apply() == first


@pytest.mark.parametrize(
    ("name", "values", "variables"),
    [
        ("anonymous", {"allowAnonymous": True}, {"PADDOCK_ALLOW_ANONYMOUS": "true"}),
        ("own-file", {"settings": {"api_key_file": "/keys"}}, {}),
        (
            "admin",
            {"adminKey": {"value": "k"}, "settings": {"api-key-file": "/keys"}},
            {"PADDOCK_ADMIN_KEY": "k"},
        ),
    ],
)
def test_the_chart_can_be_told_to_make_no_key(cluster, name, values, variables, tmp_path):
    [pod] = install(cluster, name, values)
    assert "api-key" not in secrets_of(cluster, name)
    env, _ = lay_out(pod, cluster.get(name, "configmaps,secrets"), tmp_path)
    assert env == {"PADDOCK_HOST": "0.0.0.0", "PADDOCK_SHUTDOWN_TIMEOUT": "60"} | variables


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"cpus": 1.5}, "cpus"),
        ({"cpus": "500m"}, "cpus"),
        ({"memory": "4GB"}, "memory"),
        ({"replica": 2}, "replica"),
        ({"settings": {"api_key": "k"}}, "use the value apiKey"),
        ({"settings": {"admin-key": "k"}}, "use the value adminKey"),
        ({"settings": {"allow-anonymous": True}}, "use the value allowAnonymous"),
        ({"allowAnonymous": True, "apiKey": {"value": "k"}}, "set only one"),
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
    assert [one["name"] for one in pods[0]["spec"]["containers"][0]["env"]] == ["PADDOCK_API_KEY"]


class Pod:
    """Runs a pod's container as the kubelet would, but for its limits."""

    def __init__(self, pod, objects, image, network, model, folder, names=""):
        [self._spec], self.network = pod["spec"]["containers"], network
        env, mounts = lay_out(pod, objects, folder)
        shutil.copytree(model, mounts["/cache"] / "tiny")
        subprocess.run(["chmod", "-R", "a+rX", mounts["/cache"]], check=True)
        mounts["/etc/hosts"] = mounts["/cache"].with_name("hosts")
        mounts["/etc/hosts"].write_text(names)
        self.mounts = mounts
        self.execute = lambda *arguments: image.start(network, arguments, env, mounts)
        self.container = self.execute(*self._spec["args"])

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
    files = files_of(trustme.CA(), name)
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "certificate"},
        "stringData": {key: data.decode() for key, data in files.items()},
    }


def test_the_image_does_not_serve_without_a_key(image):
    with Network() as network, image.start(network, ["serve", "/cache/none"]) as container:
        assert container.process.wait(60) == 1
        assert "other machines can reach --host 0.0.0.0" in container.log


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_standalone_pod_serves_and_drains(cluster, image, slow_model, tmp_path, scheme):
    secure = {"tls": {"existingSecret": "certificate"}, "apiKey": {"value": "the-key"}}
    values = TINY | (secure if scheme == "https" else {})
    [spec] = install(cluster, scheme, values, certificate("paddock"))
    key = {"Authorization": f"Bearer {key_from_the_notes(cluster, scheme)}"}
    objects, url = cluster.get(scheme, "configmaps,secrets"), f"{scheme}://127.0.0.1:8000"
    with Network() as network:
        pod = Pod(spec, objects, image, network, slow_model, tmp_path)
        with pod.container:
            for kind in ("startup", "readiness", "liveness"):
                pod.wait_for(kind)
            with pytest.raises(urllib.error.HTTPError, match="401"):
                network.open(f"{url}/v1/models")
            assert network.answers(f"{url}/metrics")
            [worker] = network.json(f"{url}/status", headers=key)["workers"]
            # It runs under deploy/seccomp.json, and has been let to set its memory policy.
            process = Path(f"/proc/{worker['pid']}")
            assert "Seccomp:\t2" in (process / "status").read_text()
            assert "Uid:\t10001" in (process / "status").read_text()
            assert (process / "numa_maps").read_text().split()[1].startswith("prefer")

            if scheme == "http":
                with pod.execute("restart") as command:  # as `kubectl exec`, with no set-up
                    assert command.process.wait(120) == 0, command.log

            streams = network.start_streams(url, key)
            if scheme == "https":
                as_kubernetes(pod.mounts["/etc/paddock/tls"], new := files_of(trustme.CA()))
                with network.entered():
                    shown = ssl.get_server_certificate(("127.0.0.1", 8000))
                assert shown.encode() == new["tls.crt"]
            pod.stop()
            for _, stream in streams:
                assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
            assert pod.container.process.wait(60) == 0


@pytest.mark.parametrize("name", ["pods", "pods-with-certificates"])
def test_a_pod_that_dies_loses_no_request(cluster, image, slow_model, tmp_path, name):
    values, is_plain = TINY | {"shape": "joined", "replicas": 2}, name == "pods"
    values["tls"] = {"joinSecret": "" if is_plain else "certificate"}
    values["controller"] = {"replicas": (count := 1 + is_plain)}
    if is_plain:
        lazy = {"model": "/cache/tiny", "name": "lazy", "load-on-demand": True, "pooling": "mean"}
        values["models"] = ["/cache/tiny", lazy]
    specs = install(cluster, name, values, certificate("paddock-joining"))
    objects, url = cluster.get(name, "configmaps,secrets"), "http://127.0.0.1:8000"
    key = {"Authorization": f"Bearer {key_from_the_notes(cluster, name)}"}
    with wired_hosts(count + 2) as networks, contextlib.ExitStack() as stack:
        pods, names = [], "".join(f"{one.address} paddock-joining\n" for one in networks[:count])
        for spec, network in zip(specs, networks, strict=True):
            pods.append(pod := Pod(spec, objects, image, network, slow_model, tmp_path, names))
            stack.enter_context(pod.container)
            pod.wait_for("startup")
            if len(pods) == 1:
                assert pod.passes("liveness") and not pod.passes("readiness")
        for pod in pods:
            pod.wait_for("readiness")

        expected = finish(networks[count - 1].start_streams(url, key, "/cache/tiny"))
        streams = networks[0].start_streams(url, key, "/cache/tiny")
        pods[count].container.init.children()[0].kill()
        assert finish(streams) == expected
        with networks[0].open(f"{url}/metrics") as metrics:
            assert re.search(rb"paddock_failovers_total\{.*} 2.0", metrics.read())

        pods[0].stop()
        if is_plain:
            body = {"input": "a", "model": "lazy"}
            assert networks[1].json(f"{url}/v1/embeddings", body, headers=key)["data"]
            assert pods[-1].passes("readiness")
            pods[1].stop()
        wait_until(lambda: not pods[-1].passes("readiness"))
        assert pods[-1].passes("liveness")
