"""Runs inside numa-vm: scenarios.py MODEL NAME...

Each scenario starts real servers, and prints a line of JSON with what /proc says about them.
CPUs 0-3 are node 0 and CPUs 4-7 are node 1; neighbours are siblings.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter
from pathlib import Path

PADDOCK = str(Path(sys.executable).with_name("paddock"))
MODEL, *SCENARIOS = sys.argv[1:]
NODE_0 = ["taskset", "-c", "0-3"]


@contextlib.contextmanager
def serving(*flags, prefix=()):
    ports = ["--grpc-port", "0", "--http-port", "0"]
    command = [*prefix, PADDOCK, "serve", MODEL, "--kv-cache-size", "8MiB", *ports, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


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


def look_at_one(*flags, prefix=()):
    with serving(*flags, prefix=prefix) as server:
        return look(wait_for(server))


def cgroup(name, **settings):
    """Returns a command prefix that enters the group."""
    folder = Path("/sys/fs/cgroup", name)
    folder.mkdir(exist_ok=True)
    for key, value in settings.items():
        (folder / key.replace("_", ".")).write_text(value)
    return ["sh", "-c", f'echo $$ >{folder}/cgroup.procs && exec "$@"', "sh"]


def plain():
    return look_at_one()


def second_socket():
    return look_at_one(prefix=["taskset", "-c", "4-7"])


def membind():
    return look_at_one(prefix=["numactl", "--membind=1", *NODE_0])


def only_hbm():
    return look_at_one(prefix=cgroup("hbm", cpuset_cpus="0-3", cpuset_mems="2"))


def spilling():
    return look_at_one("--kv-cache-size", "1200MiB", prefix=NODE_0)


def beside_cxl():
    return look_at_one(prefix=NODE_0)


def side_by_side():
    with serving("--cores", "2") as one, serving("--cores", "2") as other:
        return [look(wait_for(server)) for server in (one, other)]


def rewritten():
    with serving(prefix=cgroup("live", cpuset_cpus="0-1")) as server:
        expected, answers, stages = generate(wait_for(server), 12), [], [look(server)]
        done = threading.Event()

        def load():
            while not done.is_set():
                try:
                    answers.append(generate(server, 12) == expected)
                except OSError:
                    answers.append(False)

        def settled(cpus, threads):
            workers = call(server, "/status")["workers"]
            seen = [(w["state"], w["cpus"], w["actual_cpus"], w["threads"]) for w in workers]
            return seen == [("ready", cpus, cpus, threads)]

        loader = threading.Thread(target=load, daemon=True)
        loader.start()
        for change, cpus, threads in [
            ({"cpuset_cpus": "0-3"}, [0, 1, 2, 3], 2),
            ({"cpuset_cpus": "4-7"}, [4, 5, 6, 7], 2),
            ({"cpu_max": "150000 100000"}, [4, 5, 6, 7], 1),
        ]:
            cgroup("live", **change)
            deadline = time.monotonic() + 400
            while not settled(cpus, threads) and time.monotonic() < deadline:
                time.sleep(1)
            stages.append(look(server))
        done.set()
        loader.join()
    return {"stages": stages, "answers": answers}


for name in SCENARIOS:
    print("RESULT", name, json.dumps(globals()[name]()), flush=True)
