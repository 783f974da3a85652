"""On a server's PYTHONPATH, gives its workers faults that cannot be caused from outside."""

import itertools
import os
import signal
import socket
import sys
import time


def cut_the_link(number, _):
    """SIGUSR2 spares the socket to the agent."""
    import psutil

    for connection in psutil.Process().net_connections("unix"):
        if connection.fd == 0 and number == signal.SIGUSR2:
            continue
        with socket.socket(fileno=os.dup(connection.fd)) as link:
            if not link.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                link.shutdown(socket.SHUT_RDWR)


def dying_of_poison(add):
    def add_or_die(engine, request, *more):
        if request.cache_salt == b"poison":
            os.kill(os.getpid(), signal.SIGKILL)
        add(engine, request, *more)

    return add_or_die


def dying_half_way(step):
    def step_or_die(engine):
        for sequence in engine.scheduler.running:
            request, output = sequence.request, len(sequence.tokens) - sequence.prompt_length
            is_fatal = request.cache_salt == b"half-way" and not request.attempt
            if is_fatal and 2 * output >= request.task.max_tokens:
                os.kill(os.getpid(), signal.SIGKILL)
        return step(engine)

    return step_or_die


def late_but_for_the_first(outgoing, seconds):
    calls = itertools.count()

    def outgoing_late(link, hello):
        time.sleep(seconds if next(calls) else 0)
        yield from outgoing(link, hello)

    return outgoing_late


if "paddock.worker" in sys.orig_argv:
    from paddock.worker.cache.tiers import restorer
    from paddock.worker.engine.engine import Engine
    from paddock.worker.link import Link

    if late := os.environ.get("TEST_LATE_CALLS"):
        Link._outgoing = late_but_for_the_first(Link._outgoing, float(late))
    restorer._GRACE_SECONDS = 30  # a busy machine may be slow
    Engine.add = dying_of_poison(Engine.add)
    Engine.step = dying_half_way(Engine.step)
    signal.signal(signal.SIGUSR1, cut_the_link)
    signal.signal(signal.SIGUSR2, cut_the_link)
