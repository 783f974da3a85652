"""For tests that change a server's models while it serves."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from servers import run_paddock, wait_until

import paddock

SMALL = ["--max-model-len", 512, "--kv-cache-size", "4MiB"]
ASKED = {"max_tokens": 300, "temperature": 1, "seed": 1, "ignore_eos": True}


def answer_of(folder, **settings):
    with paddock.Engine(folder, max_model_len=512, kv_cache_size="4MiB", **settings) as engine:
        return list(engine.generate([5, 6, 7], **ASKED)[0].choices[0].token_ids)


def streamed(client, model):
    pieces = client.stream([5, 6, 7], model=model, **ASKED)
    return [token for piece in pieces for one in piece.choices for token in one.token_ids]


@contextlib.contextmanager
def under_load(client, model):
    """Gives a list of the answers so far. A request that fails is raised at the end."""
    stop, seen = threading.Event(), []

    def ask():
        while not stop.is_set():
            seen.append(streamed(client, model))

    with ThreadPoolExecutor(3) as threads:
        asking = [threads.submit(ask) for _ in range(3)]
        try:
            wait_until(lambda: seen or asking[0].done())
            yield seen
        finally:
            stop.set()
        for one in asking:
            one.result()


def states(server):
    return [(one.name, one.state) for one in server.client.status().models]


def paddock_plan(*arguments):
    return json.loads(run_paddock("plan", "--json", *arguments).stdout)


def room_for_one(model, *flags):
    """The flags of a host that cannot hold two copies."""
    [worker] = paddock_plan(model, *flags, "--kv-cache-size", "16MiB")["workers"]
    return "--memory", worker["peak_bytes"] + (160 << 20)
