"""Runs inside numa-vm: scenarios.py MODEL NAME...

Each scenario starts real servers, and prints a line of JSON with what /proc says about them.
CPUs 0-3 are node 0 and CPUs 4-7 are node 1; neighbours are siblings.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import traceback
import urllib.request
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import paddock.cli

# Emulated, the controller's imports take half a minute. They are done once, and servers are forked.
os.environ |= paddock.cli._LIBRARY_SETTINGS
import paddock.cli.displays.startup
import paddock.controller.api.grpc.server
import paddock.controller.api.http.server
import paddock.controller.server
import paddock.host.joining.joiner

MODEL, *SCENARIOS = sys.argv[1:]


@contextlib.contextmanager
def running(*arguments, given=()):
    """`given` are what confines the command, called in its process."""
    output, input_ = os.pipe()
    if not (pid := os.fork()):
        try:
            os.dup2(input_, 1)
            for confine in given:
                confine()
            sys.argv = ["paddock", arguments[0], MODEL, "--kv-cache-size", "8MiB", *arguments[1:]]
            paddock.cli.main()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(input_)
    try:
        with os.fdopen(output) as stdout:
            yield SimpleNamespace(pid=pid, stdout=stdout)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def serving(*flags, given=()):
    return running("serve", "--grpc-port", "0", "--http-port", "0", *flags, given=given)


def taskset(cpus):
    return lambda: os.sched_setaffinity(0, cpus)


def bind_to_node_1():
    """The call that `numactl --membind=1` makes."""
    libnuma = ctypes.CDLL("libnuma.so.1")
    libnuma.numa_parse_nodestring.restype = ctypes.c_void_p
    libnuma.numa_set_membind(ctypes.c_void_p(libnuma.numa_parse_nodestring(b"1")))


NODE_0, NODE_1 = taskset(range(4)), taskset(range(4, 8))


def wait_for(server):
    for line in server.stdout:
        if found := re.search(r"HTTP on (\S+)", line):
            server.url = found[1]
            return server
    raise RuntimeError("the server did not start")


def call(server, path, body=None):
    with urllib.request.urlopen(server.url + path, body and json.dumps(body).encode()) as reply:
        return json.load(reply)


def generate(server, tokens=2):
    body = {"prompt": "The river", "max_tokens": tokens, "seed": 1, "n": 2, "ignore_eos": True}
    return [choice["text"] for choice in call(server, "/v1/completions", body)["choices"]]


def masks(pid):
    found = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            found.append(sorted(os.sched_getaffinity(int(thread.name))))
    return found


def arena_mebibytes(pid):
    """By node, for the regions of 128 MiB and more that hold weights, cache and activations."""
    spans = re.findall(r"^(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    sizes = {start: int(end, 16) - int(start, 16) for start, end in spans}
    total, lines = Counter(), Path(f"/proc/{pid}/numa_maps").read_text().splitlines()
    for line in lines:
        # A policy of its own splits a region into smaller mappings.
        is_placed = line.split()[1] != lines[0].split()[1]
        if is_placed or sizes.get(line.split()[0], 0) >= 100 << 20:
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                total[node] += int(pages) / 256
    return total


def look(server):
    generate(server)
    workers = call(server, "/status")["workers"]
    for worker in workers:
        worker |= {"masks": masks(worker["pid"]), "arena": arena_mebibytes(worker["pid"])}
    return {"workers": workers, "controller_masks": masks(server.pid)}


def look_at_one(*flags, given=()):
    with serving(*flags, given=given) as server:
        return look(wait_for(server))


def cgroup(name, **settings):
    """Returns a function that enters the group."""
    folder = Path("/sys/fs/cgroup", name)
    folder.mkdir(exist_ok=True)
    for key, value in settings.items():
        (folder / key.replace("_", ".")).write_text(value)
    return lambda: (folder / "cgroup.procs").write_text(str(os.getpid()))


def plain():
    return look_at_one()


def membind():
    return look_at_one(given=[bind_to_node_1, NODE_0])


def only_hbm():
    """The node has 1 GiB, for the whole server at its peak."""
    confined = cgroup("hbm", cpuset_cpus="0-3", cpuset_mems="2")
    small = "--request-memory", "64MiB", "--response-store-size", "0", "--max-model-len", "512"
    return look_at_one(*small, given=[confined])


def spilling():
    return look_at_one("--kv-cache-size", "1200MiB", given=[NODE_0])


def beside_cxl():
    return look_at_one(given=[NODE_1])


def cxl_as_a_tier():
    """The cache holds one of the two prompts."""
    flags = "--cache-spill-nodes 3 --cache-spill-size 8MiB --max-model-len 128"
    with serving(*flags.split(), "--kv-cache-size", "64KiB", given=[taskset([4])]) as server:
        bodies = [{"prompt": [first] * 113, "max_tokens": 2, "seed": 1} for first in (5, 6, 5)]
        wait_for(server)
        replies = [call(server, "/v1/completions", body) for body in bodies]
        return look(server) | {"replies": replies}


def side_by_side():
    with serving("--cores", "2") as one, serving("--cores", "2") as other:
        return [look(wait_for(server)) for server in (one, other)]


def teams():
    with serving("--workers", "1") as server:
        return look(wait_for(server)) | {"answer": generate(server, 12)}


def locality():
    """Each in a process of its own, since it pins itself."""
    from locality import read_by_teams

    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return pool.map(read_by_teams, [None, 4], chunksize=1)


def locality_with_hbm():
    return locality()


def settle(server, cpus, threads):
    deadline = time.monotonic() + 400
    while time.monotonic() < deadline:
        workers = call(server, "/status")["workers"]
        seen = [(w["state"], w["cpus"], w["actual_cpus"], w["threads"]) for w in workers]
        if seen == [("ready", cpus, cpus, threads)]:
            return
        time.sleep(2)


def let_a_worker_start(server):
    """Emulated, a load without pauses would take three quarters of the host's cores from it."""
    if any(one["state"] == "starting" for one in call(server, "/status")["workers"]):
        time.sleep(4)


def joined():
    os.environ["PADDOCK_JOIN_SECRET"] = "a secret of the tests"
    stages, confined = [], [cgroup("host", cpuset_cpus="4-5")]
    with (
        serving("--workers", "0", "--join-port", "50052") as server,
        running("worker", "--join", "127.0.0.1:50052", given=confined) as host,
    ):
        wait_for(server)
        for cpus in ([4, 5], [4, 5, 6, 7]):
            cgroup("host", cpuset_cpus=",".join(map(str, cpus)))
            settle(server, cpus, len(cpus) // 2)
            stages.append(look(server) | {"controller_masks": masks(host.pid)})
    return stages


def rewritten():
    with serving(given=[cgroup("live", cpuset_cpus="0-1")]) as server:
        expected, answers, stages = generate(wait_for(server), 12), [], [look(server)]
        done = threading.Event()

        def load():
            while not done.is_set():
                try:
                    answers.append(generate(server, 12) == expected)
                    let_a_worker_start(server)
                except OSError:
                    answers.append(False)

        loader = threading.Thread(target=load, daemon=True)
        loader.start()
        for change, cpus, threads in [
            ({"cpuset_cpus": "0-3"}, [0, 1, 2, 3], 2),
            ({"cpuset_cpus": "4-7"}, [4, 5, 6, 7], 2),
            ({"cpu_max": "150000 100000"}, [4, 5, 6, 7], 1),
        ]:
            cgroup("live", **change)
            settle(server, cpus, threads)
            stages.append(look(server))
        done.set()
        loader.join()
    return {"stages": stages, "answers": answers, "answer": expected}


def resized():
    """The limit falls below the worker's peak, though not below what it has touched."""
    with serving(
        "--kv-cache-size", "1GiB", given=[cgroup("pod", memory_max="3G"), NODE_0]
    ) as server:
        expected, workers = generate(wait_for(server), 12), call(server, "/status")["workers"]
        cgroup("pod", memory_max="1500M")
        answers, deadline = [], time.monotonic() + 400
        while workers[-1]["id"] == 0 and time.monotonic() < deadline:
            answers.append(generate(server, 12) == expected)
            workers += call(server, "/status")["workers"]
        answers.append(generate(server, 12) == expected)
    return {"before": workers[0], "after": workers[-1], "answers": answers}


for name in SCENARIOS:
    print("RESULT", name, json.dumps(globals()[name]()), flush=True)
