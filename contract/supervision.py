"""What a host's agent says to its workers and to its controller, and what they answer."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from paddock.affinity import Placement
from paddock.affinity.placement import ThreadCpus

# A worker that gets nothing done for this long is replaced.
STUCK_SECONDS = 8


class ModelAddress(NamedTuple):
    address: str  # a path, or "fd:N" for a checkpoint that the worker has inherited
    digest: str = ""  # a worker that finds anything else does not start


class Dial(NamedTuple):
    """To a worker: call the controller here. The last two are for a joined host."""

    address: str
    token: str
    options: Sequence[tuple[str, int | str]] = ()
    tls: Sequence[str] = ()  # in PEM: the authorities to trust, our key and our certificate
    countersign: str = ""  # that the controller must know


class Repin(NamedTuple):
    """To a worker: move to other CPUs, and keep your teams, your memory and your sequences."""

    teams: tuple[ThreadCpus, ...]  # one of them may have no thread left


class TakeTurns(NamedTuple):
    """To a worker: others run on some of your CPUs. Hold these locks of this file as you step."""

    descriptor: int
    locks: tuple[int, ...]  # in order


class Notice(NamedTuple):
    """From a worker. Once it has loaded, `text` is the token of its last Dial."""

    state: Literal["loading", "loaded", "serving", "failed"]
    text: str = ""
    fraction: float = 1.0


class WorkerReport(NamedTuple):
    """From an agent, whenever one of its places changes. A worker that has "loaded" waits to be
    called, one that has "exited" gets a new process, and one that is "retired" does not.
    """

    slot: int
    state: Literal["loading", "loaded", "serving", "exited", "retired"]
    placement: Placement
    blocks: int
    token_budget: int
    pid: int = 0
    fraction: float = 0.0
    restarts: int = 0
    failed_starts: int = 0  # in a row
    cause: str = ""  # of its exit


class Command(NamedTuple):
    """To an agent, about one process. `text` is the token to call with, or the reason to kill;
    without one, it is a restart that the operator has asked for.
    """

    slot: int
    pid: int
    kind: Literal["call", "kill", "drain", "resume"]
    text: str = ""
