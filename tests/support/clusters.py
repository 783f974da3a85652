"""A real Kubernetes control plane in its own network. It has no nodes, so pods stay Pending."""

import contextlib
import json
import secrets
import subprocess
import time

from hosts import Program
from networks import Network

_SERVER = "https://127.0.0.1:6443"
_ETCD = "http://127.0.0.1:2379"


class ControlPlane:
    def __init__(self, network, kubeconfig):
        self._prefix, self._flag = network.prefix, f"--kubeconfig={kubeconfig}"
        self._kubeconfig = kubeconfig
        self._cache = kubeconfig.with_name("cache")

    def run(self, program, *arguments, check=True, **options):
        command = [*self._prefix, "env", f"KUBECACHEDIR={self._cache}", program, self._flag]
        result = subprocess.run([*command, *arguments], capture_output=True, text=True, **options)
        assert not (check and result.returncode), result.stderr
        return result

    def shell(self, script):
        variables = [f"KUBECACHEDIR={self._cache}", f"KUBECONFIG={self._kubeconfig}"]
        command = [*self._prefix, "env", *variables, "sh", "-c", script]
        return subprocess.check_output(command, text=True)

    def get(self, namespace, kinds):
        listing = self.run("kubectl", "get", kinds, "-n", namespace, "-o", "json").stdout
        return json.loads(listing)["items"]

    def create(self, *objects, flags=()):
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.run("kubectl", "create", "-f", "-", *flags, input=listing).stdout

    def add_namespace(self, name):
        """It turns away any pod that does not meet the strictest security level."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": name, "labels": labels}
        account = {"name": "default", "namespace": name}
        self.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account},
        )


@contextlib.contextmanager
def control_plane(folder):
    token, key, kubeconfig = secrets.token_hex(16), folder / "sa.key", folder / "kubeconfig"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    config = {
        "clusters": [
            {"name": "c", "cluster": {"server": _SERVER, "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
    }
    config |= {"apiVersion": "v1", "kind": "Config", "current-context": "c"}
    kubeconfig.write_text(json.dumps(config))
    kubeconfig.chmod(0o600)
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network())

        def start(words):
            return stack.enter_context(Program(*network.prefix, *words.split(), cwd=folder))

        start(
            f"etcd --data-dir etcd --listen-client-urls {_ETCD} --advertise-client-urls {_ETCD} "
            "--listen-peer-urls http://127.0.0.1:2380 --unsafe-no-fsync"
        )
        server = start(
            f"kube-apiserver --etcd-servers={_ETCD} --bind-address=127.0.0.1 "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs "
            "--token-auth-file=tokens.csv --authorization-mode=RBAC "
            f"--service-cluster-ip-range=10.96.0.0/24 --service-account-issuer={_SERVER} "
            "--service-account-key-file=sa.key --service-account-signing-key-file=sa.key"
        )
        plane = ControlPlane(network, kubeconfig)
        ask = ["kubectl", "get", "--raw=/readyz"]
        server.wait_until(lambda: plane.run(*ask, check=False).stdout == "ok" or time.sleep(0.5))
        start(
            f"kube-controller-manager --kubeconfig={kubeconfig} --leader-elect=false "
            "--secure-port=0 --controllers=deployment,replicaset"
        )
        yield plane
