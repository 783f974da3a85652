"""Network namespaces with no way out. Each lasts as long as a process that holds it. Needs root."""

import contextlib
import ctypes
import json
import ssl
import subprocess
import urllib.request
from pathlib import Path

from hosts import LONG_ANSWER, Program

# Like the kubelet's probes, it takes any certificate.
_DIRECT = urllib.request.build_opener(
    urllib.request.ProxyHandler({}),
    urllib.request.HTTPSHandler(context=ssl._create_unverified_context()),
)


class Network(Program):
    def __init__(self, address="127.0.0.1"):
        super().__init__("unshare", "--net", "sleep", "3600")
        self.address, self._file = address, Path(f"/proc/{self.process.pid}/ns/net")
        self.wait_until(lambda: self._file.readlink() != Path("/proc/self/ns/net").readlink())
        self.prefix = ["nsenter", f"--net={self._file}"]
        self.ip("link set lo up")

    def ip(self, words):
        subprocess.run([*self.prefix, "ip", *words.split()], check=True)

    @contextlib.contextmanager
    def entered(self):
        """For the calling thread alone."""
        setns = ctypes.CDLL(None).setns
        with Path("/proc/thread-self/ns/net").open() as before, self._file.open() as inside:
            assert setns(inside.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(before.fileno(), 0) == 0

    def open(self, url, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        with self.entered():
            return _DIRECT.open(urllib.request.Request(url, data, headers), timeout=120)

    def json(self, url, body=None, headers=None):
        with self.open(url, body, headers) as response:
            return json.load(response)

    def answers(self, url):
        try:
            self.open(url).close()
        except OSError:
            return False
        return True

    def start_streams(self, url, headers=None, model=None):
        """Four long answers, each past its first token."""
        bodies = [
            {"prompt": f"stream {n}", "stream": True, "model": model} | LONG_ANSWER
            for n in range(4)
        ]
        streams = [events(self.open(f"{url}/v1/completions", one, headers)) for one in bodies]
        return [(next(stream), stream) for stream in streams]


def finish(streams):
    return ["".join(one["choices"][0]["text"] for one in (head, *rest)) for head, rest in streams]


@contextlib.contextmanager
def wired_hosts(count):
    """On one switch, with addresses that are reserved for examples."""
    with contextlib.ExitStack() as stack:
        first, *rest = hosts = [
            stack.enter_context(Network(f"192.0.2.{n + 1}")) for n in range(count)
        ]
        first.ip("link add cable type bridge")
        for number, host in enumerate(rest):
            first.ip(f"link add port{number} type veth peer name cable netns {host.process.pid}")
            first.ip(f"link set port{number} master cable up")
        for host in hosts:
            host.ip(f"address add {host.address}/24 dev cable")
            host.ip("link set cable up")
        yield hosts


def events(response):
    """The JSON of a stream of server-sent events."""
    with response:
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])
