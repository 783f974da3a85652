"""On a Ray node: the actor that holds its CPUs, and the process that joins with them."""

import contextlib
import logging
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO

from paddock.affinity import PlacementError, read_limits, read_topology
from paddock.affinity.planning.usable_cores import usable_cores
from paddock.contract.errors import PaddockError
from paddock.host.joining.trust import Invitation
from paddock.host.settings import JoinerSettings, JoinSettings, ModelSettings
from paddock.limits.lifeline import die_with

# The controller is listening before any actor starts.
_JOIN_SECONDS = 20
_LAST_WORDS_SECONDS = 5


class NodeActor:
    """Ray runs its methods on the main thread, which lasts as long as the actor."""

    _agent: subprocess.Popen[bytes] | None = None
    _last_words: str | None = None

    def serve(
        self,
        settings: JoinerSettings,
        invitation: Invitation,
        name: str,
        cpus: int,
        all_cpus: float,
    ) -> str | None:
        """Each controller calls it again and again. Returns why it has stopped, if it has."""
        messages: list[object] = [invitation]
        if self._agent is None:
            # The controller's files are not on this node.
            joining = JoinSettings(host_name=name, join_timeout=_JOIN_SECONDS)
            messages.insert(0, (os.getpid(), replace(settings, joining=joining), cpus, all_cpus))
            self._agent = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env={key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"},
            )
            threading.Thread(target=self._outlive, args=[self._agent], daemon=True).start()
        assert self._agent.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._agent.stdin.write(b"".join(map(pickle.dumps, messages)))
        return self._last_words

    def _outlive(self, agent: subprocess.Popen[bytes]) -> None:
        """In a group nobody owns the actor, so it must give its CPUs back by itself."""
        assert agent.stdout is not None
        said = agent.stdout.read().decode(errors="replace").strip().rpartition("\n")[2]
        self._last_words = said or f"its workers' agent ended with status {agent.wait()}"
        time.sleep(_LAST_WORDS_SECONDS)
        os._exit(0)


def _hear_invitations(source: BinaryIO) -> Callable[[], list[Invitation]]:
    """Those of controllers that have been silent for long are forgotten."""

    def listen() -> None:
        with contextlib.suppress(EOFError):
            while invitation := pickle.load(source):
                heard[invitation.address] = invitation, time.monotonic()

    def current() -> list[Invitation]:
        known = list(heard.values())
        latest = max((when for _, when in known), default=0)
        return [one for one, when in known if latest - when < _JOIN_SECONDS]

    heard: dict[str, tuple[Invitation, float]] = {}
    threading.Thread(target=listen, daemon=True).start()
    return current


def cores_for(cpus: int, all_cpus: float, cores: int) -> int:
    """Ray's CPUs may be threads or cores, and ignore a mask, so only their share means anything."""
    return max(1, min(cpus, math.floor(cores * cpus / all_cpus)))


def main() -> None:
    parent, settings, cpus, all_cpus = pickle.load(source := os.fdopen(0, "rb", closefd=False))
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
        own = replace(settings, models=ModelSettings(), placement=placement)
        joiner.run(own, _hear_invitations(source))
    except (PaddockError, PlacementError) as error:
        print(error)


if __name__ == "__main__":
    main()
