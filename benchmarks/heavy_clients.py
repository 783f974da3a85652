"""Heavy clients against a controller under a memory cap, beside a stream and an urgent client.

It sends each input alone, and then a seeded mix. The cap is a cgroup, so it needs root.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from fleets import serving
from heavy_inputs import Client, make_inputs

import paddock
from paddock.affinity.machine.cgroups import Cgroups
from paddock.own_server import OwnServer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAP = 2 << 30
# Long enough to be tokenized on a thread, like most real prompts.
PROBE = "The river was cold. " * 100


@contextlib.contextmanager
def capped(pid: int) -> Iterator[None]:
    """Its later children are under the cap too, and its workers are not."""
    own = max(
        (one for one in Cgroups(Path("/")).folders() if (one / "memory.stat").exists()),
        key=lambda one: len(one.parts),
    )
    (group := own / f"paddock-{pid}").mkdir()
    try:
        limit = group / "memory.limit_in_bytes"
        (limit if limit.exists() else group / "memory.max").write_text(str(CAP))
        (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        for member in (group / "cgroup.procs").read_text().split():
            (own / "cgroup.procs").write_text(member)
        group.rmdir()


def watch(server: OwnServer, pipe: Connection) -> None:
    """In a process of its own. Each message on the pipe gets the worst since the last."""
    controller, worst = psutil.Process(server.pid), Counter[str]()
    cpu_clock = (~server.pid << 3) | 2  # what clock_getcpuclockid gives
    workers = {child.pid for child in controller.children() if "paddock.worker" in child.cmdline()}

    def resident() -> int:
        """With the children that read images and grammars."""
        status = Path(f"/proc/{server.pid}/status").read_text()
        total = int(status.partition("VmHWM:")[2].split()[0]) << 10
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")
        for tasks in Path(f"/proc/{server.pid}/task").iterdir():
            with contextlib.suppress(OSError, psutil.Error):
                for pid in set(map(int, (tasks / "children").read_text().split())) - workers:
                    if (child := psutil.Process(pid)).cmdline()[-1].endswith("capped"):
                        total += child.memory_info().rss
        return total

    def note(name: str, value: float) -> None:
        worst[name] = max(worst[name], round(value))

    def sample() -> None:
        while True:
            note("growth", (resident() - at_first) >> 20)
            time.sleep(0.02)

    def probe() -> None:
        with paddock.Client(server.grpc, api_key=server.api_key) as client:
            while True:
                started, cpu = time.monotonic(), time.clock_gettime(cpu_clock)
                try:
                    client.tokenize(PROBE)
                except paddock.RequestError as error:
                    worst[f"refused: {error}"] += 1
                note("cpu", 1000 * (time.clock_gettime(cpu_clock) - cpu))
                note("wall", 1000 * (time.monotonic() - started))
                time.sleep(0.02)

    def stream() -> None:
        with paddock.Client(server.grpc, api_key=server.api_key) as client:
            first = None
            while True:
                pieces = client.stream("Once", max_tokens=200, seed=1, ignore_eos=True, priority=-1)
                try:
                    text = "".join(piece.choices[0].text for piece in pieces)
                    first = first or text
                    worst["same" if text == first else "changed"] += 1
                except paddock.RequestError as error:
                    worst.update(["failed", f"refused: {error}"])

    resident()
    at_first = resident()
    for chore in (sample, probe, stream):
        threading.Thread(target=chore, daemon=True).start()
    while not worst["same"]:
        time.sleep(0.1)
    while pipe.recv():
        pipe.send(worst.copy())
        worst.clear()


def send(clients: list[Client]) -> Counter[str]:
    with ThreadPoolExecutor(len(clients)) as pool:
        return Counter(pool.map(lambda client: client(), clients))


def mix(inputs: list[list[Client]], seconds: float, senders: int) -> Counter[str]:
    deadline = time.monotonic() + seconds

    def sender(seed: int) -> Counter[str]:
        chance, outcomes = random.Random(seed), Counter[str]()
        while time.monotonic() < deadline:
            outcomes += send(chance.choice(inputs))
        return outcomes

    with ThreadPoolExecutor(senders) as pool:
        return sum(pool.map(sender, range(senders)), Counter[str]())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=300, help="of the mix")
    parser.add_argument("--senders", type=int, default=6, help="inputs of the mix at once")
    parser.add_argument("--only", default="", help="a pattern for the inputs' names")
    parser.add_argument("--mix-only", action="store_true")
    arguments = parser.parse_args()
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    settings = {"model": MODEL, "workers": 1, "max_queued": 64, "pooling": "last"}
    with (
        serving(**settings, kv_cache_size="1GiB") as server,
        capped(server.pid),
        contextlib.ExitStack() as stack,
    ):
        inputs = make_inputs(server, arguments.scale)
        inputs = {name: one for name, one in inputs.items() if re.search(arguments.only, name)}
        pipe, theirs = multiprocessing.Pipe()
        spawning = multiprocessing.get_context("spawn")
        (watcher := spawning.Process(target=watch, args=[server, theirs])).start()
        stack.callback(watcher.kill)
        streams = Counter[str]()

        def worst() -> Counter[str]:
            pipe.send(True)
            streams.update(found := pipe.recv())
            return Counter(found)

        def report(name: str, outcomes: Counter[str], started: float) -> None:
            seconds, found = time.monotonic() - started, worst()
            told = ", ".join(f"{count} {one}" for one, count in sorted(outcomes.items()))
            row = name, told, f"{seconds:.1f}", found["growth"], found["cpu"], found["wall"]
            print("|", " | ".join(map(str, row)), "|", flush=True)

        worst()
        print(
            "| input | answers | s | growth, MiB | held up, CPU ms | wall ms |\n"
            + "| --- " * 6
            + "|"
        )
        if not arguments.mix_only:
            for name, clients in inputs.items():
                started = time.monotonic()
                report(name, send(clients), started)
        if arguments.seconds:
            started = time.monotonic()
            report(
                "the mix", mix(list(inputs.values()), arguments.seconds, arguments.senders), started
            )
        print(
            ", ".join(f"{streams[one]} {one}" for one in ("same", "changed", "failed")), "streams"
        )
        for cause, count in streams.items():
            if cause.startswith("refused"):
                print(f"{count} of the other clients' requests were {cause}")


if __name__ == "__main__":
    main()
