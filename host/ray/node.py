"""On a Ray node: the actor that holds its CPUs, and the process that joins with them."""

import logging
import math
import os
import pickle
import subprocess
import sys
from dataclasses import replace

from paddock.affinity import PlacementError, read_limits, read_topology
from paddock.affinity.planning.usable_cores import usable_cores
from paddock.contract.errors import PaddockError
from paddock.host.joining.trust import Invitation
from paddock.host.settings import JoinerSettings, JoinSettings, ModelSettings
from paddock.limits.lifeline import die_with

# The controller is listening before any actor starts.
_JOIN_SECONDS = 20


class NodeActor:
    """Ray runs its methods on the main thread, which lasts as long as the actor."""

    def answer(self) -> None:
        pass

    def serve(
        self,
        settings: JoinerSettings,
        invitation: Invitation,
        name: str,
        cpus: int,
        all_cpus: float,
    ) -> str:
        """Returns why it has stopped."""
        joining = JoinSettings(host_name=name, join_timeout=_JOIN_SECONDS)
        settings = replace(settings, joining=joining)  # the controller's files are not on this node
        result = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((os.getpid(), settings, invitation, cpus, all_cpus)),
            stdout=subprocess.PIPE,
            env={key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"},
        )
        last_words = result.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        return last_words or f"its workers' keeper ended with status {result.returncode}"


def cores_for(cpus: int, all_cpus: float, cores: int) -> int:
    """Ray's CPUs may be threads or cores, and ignore a mask, so only their share means anything."""
    return max(1, min(cpus, math.floor(cores * cpus / all_cpus)))


def main() -> None:
    parent, settings, invitation, cpus, all_cpus = pickle.load(sys.stdin.buffer)
    die_with(parent)
    logging.basicConfig(level=logging.INFO)
    try:
        os.setpriority(os.PRIO_PROCESS, 0, min(0, os.getpriority(os.PRIO_PROCESS, 0)))
    except PermissionError:
        logging.warning("workers run at a low priority; start Ray with RAY_worker_niceness=0")
    from paddock.host.joining import joiner

    try:
        usable = usable_cores(
            read_topology(),
            read_limits(),
            replace(settings.placement, cores=None).wishes(settings.device),
            [],
        )
        cores = settings.placement.cores or cores_for(cpus, all_cpus, len(usable))
        # The controller names the model, by its commit or its absolute path.
        placement = replace(settings.placement, cores=min(cores, cpus))
        joiner.run(replace(settings, models=ModelSettings(), placement=placement), invitation)
    except (PaddockError, PlacementError) as error:
        print(error)


if __name__ == "__main__":
    main()
