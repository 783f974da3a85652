"""A worker process. The controller starts it, and writes its orders to standard input."""

import ctypes
import json
import os
import signal
import sys

from paddock.affinity import Placement, PlacementError, apply_placement

_PR_SET_PDEATHSIG = 1


def main() -> int:
    orders = json.load(sys.stdin)
    # The stream's end stops a healthy worker. This stops a stuck or loading one too.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != orders["parent"]:
        return 1

    placement = Placement.from_json(orders["placement"])
    failure, warnings = None, []
    try:
        warnings = apply_placement(placement)
    except PlacementError as error:
        failure = str(error)

    # Only now: these imports start threads and allocate memory.
    from paddock.worker.link import Link
    from paddock.worker.serve import serve

    link = Link(orders["address"], orders["token"])
    return link.fail(failure) if failure else serve(link, placement, warnings)


if __name__ == "__main__":
    # No clean-up: gRPC's threads are still in the stream, and nothing here outlives the process.
    os._exit(main())
