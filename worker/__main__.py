"""A worker process. Its host's agent starts it, and talks to it over standard input."""

import contextlib
import gc
import os
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from paddock.affinity import PlacementError, apply_placement
from paddock.contract.supervision import Notice
from paddock.limits.lifeline import die_with


def main() -> None:
    agent = Connection(0)
    parent, placement = agent.recv()
    die_with(parent)
    line = Connection(recv_handle(agent))
    if placement.gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = placement.gpu
    try:
        warnings = apply_placement(placement)
    except PlacementError as error:
        failure = str(error)
    else:
        gc.disable()  # what is imported stays
        # Only now: this import starts threads and allocates memory.
        from paddock.worker.keeper import keep

        gc.freeze()
        gc.enable()
        failure = keep(agent, line, placement, warnings)
    line.send(Notice("failed", failure))


if __name__ == "__main__":
    # A dying agent's sockets close a moment before the kernel kills this process.
    with contextlib.suppress(EOFError, ConnectionError):
        main()
    os._exit(1)  # no clean-up: gRPC's threads may be in a stream, and nothing here outlives us
