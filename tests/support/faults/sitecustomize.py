"""On a server's PYTHONPATH, gives its workers two faults that cannot be caused from outside."""

import os
import signal
import socket
import sys


def cut_the_link(*_):
    import psutil

    for connection in psutil.Process().net_connections("unix"):
        with socket.socket(fileno=os.dup(connection.fd)) as link:
            link.shutdown(socket.SHUT_RDWR)


def dying_of_poison(add):
    def add_or_die(engine, request):
        if request.cache_salt == b"poison":
            os.kill(os.getpid(), signal.SIGKILL)
        add(engine, request)

    return add_or_die


if "paddock.worker" in sys.orig_argv:
    from paddock.worker.engine.engine import Engine

    Engine.add = dying_of_poison(Engine.add)
    signal.signal(signal.SIGUSR1, cut_the_link)
