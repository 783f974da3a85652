"""A real Ray cluster of two nodes, each with its own network and CPUs, and no telemetry."""

import contextlib
import secrets
import sys
import tempfile
from pathlib import Path

import psutil
from hosts import Program
from networks import wired_hosts

BIN = Path(sys.executable).parent


class Node(Program):
    """`ray stop` kills by name, so a node is ended through its processes' ids."""

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            top = psutil.Process(self.process.pid)
            for process in [top, *top.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def __exit__(self, *details):
        if self.process.returncode is None:
            self.kill()
        super().__exit__(*details)


class Cluster:
    def __init__(self, stack, home, networks):
        self.networks = networks
        self.address = f"{networks[0].address}:6379"
        self._stack, self._home, self._token = stack, home, secrets.token_hex(32)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # stops the probes for a cloud

    def environment(self, index):
        return {
            "HOME": str(self._home),
            "PADDOCK_CLAIMS_FILE": str(self._home / "claims"),
            "RAY_TMPDIR": str(self._home),
            "RAY_AUTH_TOKEN": self._token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "PYTHONPATH": str(Path(__file__).with_name("quiet_ray")),
            "TEST_NODE_ADDRESS": self.networks[index].address,
            "PATH": f"{BIN}:/usr/bin:/bin",
        }

    def start(self, index, cpus, *flags):
        """Node 0 is the head."""
        network = self.networks[index]
        role = ["--address", self.address] if index else ["--head", "--port=6379"]
        node = Node(
            *(*network.prefix, "taskset", "-c", ",".join(map(str, cpus))),
            *(BIN / "ray", "start", "--block", *role, f"--node-ip-address={network.address}"),
            *("--object-store-memory=100000000", *flags),
            env=self.environment(index),
        )
        self._stack.enter_context(node).wait_until(lambda: "--block" in node.log)
        return node


@contextlib.contextmanager
def ray_cluster():
    # Ray's sockets are in this folder, so its path must be short.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        wired_hosts(2) as networks,
        contextlib.ExitStack() as stack,
    ):
        yield Cluster(stack, Path(home), networks)
