"""What the KV cache's tiers gain and cost, and how long a stream that changes workers pauses."""

import argparse
import contextlib
import itertools
import os
import random
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from fleets import serving

import paddock
from paddock.affinity.notation import format_list

SMALL, LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_BYTES_PER_TOKEN = 40960


@contextlib.contextmanager
def client_for(model: str, joining: int = 0, **settings: object) -> Iterator[paddock.Client]:
    with (
        serving(
            model=model, weights="auto", max_model_len=4096, **{"workers": 1} | settings
        ) as server,
        paddock.Client(server.grpc, api_key=server.api_key) as client,
    ):
        while sum(one.state == "ready" for one in client.status().workers) < joining:
            time.sleep(0.1)
        client.generate(words(40), max_tokens=4)
        yield client


def words(count: int) -> list[int]:
    return random.choices(range(1000, 48000), k=count)


def restart(folder: str, rounds: int) -> None:
    prompt, answers, times = words(4000), [], []
    for number, pause in enumerate([0, *[0, 3] * rounds]):
        case = f"restored {pause} s after the start" if number else "computed"
        # Each of these servers has another key.
        own = {"cache_dir": folder, "kv_cache_size": "1GiB", "share_prefix_cache": True}
        with client_for(LARGE, 0, **own) as client:
            time.sleep(pause)
            started = time.perf_counter()
            stream = client.stream(prompt, max_tokens=16, seed=1, logprobs=0, ignore_eos=True)
            pieces = (choice for piece in stream for choice in piece.choices if choice.token_ids)
            first = next(pieces)
            times.append(time.perf_counter() - started)
            answers.append([score for one in (first, *pieces) for score in one.logprobs])
        assert answers[-1] == answers[0]
        print(f"{case}: {times[-1]:.2f} s, {times[0] / times[-1]:.1f} times sooner")


def conversations(folder: str, rounds: int) -> None:
    """Sixteen of 2,000 tokens take turns, and the cache holds four. A turn adds 32 and gets 32."""
    chats, size = [words(2000) for _ in range(16)], 4 * 2240 * SMALL_BYTES_PER_TOKEN

    def rate(client: paddock.Client, own: list[list[int]], length: int) -> float:
        def turn(chat: list[int]) -> None:
            reply = client.generate(chat, max_tokens=length, seed=1, ignore_eos=True)
            chat += [*reply.choices[0].token_ids, *chat[:32]]

        started = time.perf_counter()
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(turn, own))
        return len(own) * length / (time.perf_counter() - started)

    with (
        client_for(SMALL, kv_cache_size=size) as plain,
        client_for(SMALL, kv_cache_size=size, cache_dir=folder) as tiered,
    ):
        rate(tiered, chats, 1)
        for _ in range(rounds):  # without tiers, each has been evicted by its next turn
            copies = [list(one) for one in chats]
            without, with_them = rate(plain, copies, 32), rate(tiered, chats, 32)
            assert copies == chats
            print(f"{without:.1f} and {with_them:.1f} tokens/s: {with_them / without:.2f} times")


def unshared(folder: str, rounds: int) -> None:
    def seconds(client: paddock.Client) -> float:
        def ask(prompt: list[int]) -> None:
            client.generate(prompt, max_tokens=32, ignore_eos=True)

        started = time.perf_counter()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(ask, [words(256) for _ in range(4)]))
        return time.perf_counter() - started

    with (
        client_for(SMALL, kv_cache_size="256MiB") as plain,
        client_for(SMALL, kv_cache_size="256MiB", cache_dir=folder) as tiered,
    ):
        times = [[seconds(one) for one in (plain, tiered, tiered, plain)] for _ in range(rounds)]
    ratios = sorted((a + d) / (b + c) for a, b, c, d in times)
    print(
        f"{statistics.median(ratios):.3f} of the throughput ({ratios[0]:.3f} to {ratios[-1]:.3f})"
    )


def _pauses(client: paddock.Client, ways: list[str]) -> None:
    for how in ways:
        times = []
        for piece in client.stream(words(4000), max_tokens=40, ignore_eos=True):
            times += [time.perf_counter()] * len(piece.choices)
            if len(times) == 5:
                [worker] = (one for one in client.status().workers if one.running)
                if how == "killed":
                    os.kill(worker.pid, signal.SIGKILL)
                else:
                    threading.Thread(target=client.restart, args=[worker.id]).start()
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        print(f"{how}: a gap of {max(gaps):.2f} s, among {statistics.median(gaps):.2f} s")


def moved(_: str, rounds: int) -> None:
    """A stream's worker is restarted and hands its blocks on, or is killed and cannot."""
    with client_for(LARGE, workers=2, kv_cache_size="1GiB") as client:
        _pauses(client, [*["restarted"] * rounds, "killed"])


def relayed(_: str, rounds: int) -> None:
    """The same between two hosts, which have half of this machine each."""
    cpus, secret = sorted(os.sched_getaffinity(0)), secrets.token_hex(16)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        for name, own in enumerate([cpus[: len(cpus) // 2], cpus[len(cpus) // 2 :]]):
            flags = f"--join 127.0.0.1:{port} --host-name {name} --cpuset {format_list(own)}"
            host = subprocess.Popen(
                [sys.executable, *f"-m paddock worker {flags} --kv-cache-size 1GiB".split()],
                env=os.environ | {"PADDOCK_JOIN_SECRET": secret},
            )
            stack.enter_context(host)
            stack.callback(host.terminate)
        with client_for(LARGE, 2, workers=0, join_port=port, join_secret=secret) as client:
            _pauses(client, [*["restarted"] * rounds, "killed"])


def main() -> None:
    cases = {one.__name__: one for one in (restart, conversations, unshared, moved, relayed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--folder", default="build", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        cases[arguments.case](folder, arguments.rounds)


if __name__ == "__main__":
    main()
