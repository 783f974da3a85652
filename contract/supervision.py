"""What a host's agent says to its workers and to its controller, and what they answer."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from paddock.affinity import Placement
from paddock.affinity.placement import ThreadCpus

# A worker that gets nothing done for this long is replaced.
STUCK_SECONDS = 8
# A worker that is to go stays for at most this long, while others read its streams' blocks.
HANDOVER_SECONDS = 60


class ModelAddress(NamedTuple):
    address: str  # a path, or "fd:N" for a checkpoint that the worker has inherited
    digest: str = ""  # a worker that finds anything else does not start


class Dial(NamedTuple):
    """To a worker: call a controller here. `tls` and `countersign` are for a joined host."""

    address: str
    token: str
    options: Sequence[tuple[str, int | str]] = ()
    tls: Sequence[str] = ()  # in PEM: the authorities to trust, our key and our certificate
    countersign: str = ""  # that the controller must know
    caller: int = 0  # the agent's number for that controller; any earlier call to it ends


class HangUp(NamedTuple):
    """To a worker: this controller has gone, and its requests with it."""

    caller: int


class Repin(NamedTuple):
    """To a worker: move to other CPUs, and keep your teams, your memory and your sequences."""

    teams: tuple[ThreadCpus, ...]  # one of them may have no thread left


class TakeTurns(NamedTuple):
    """To a worker: others run on some of your CPUs. Hold these locks of this file as you step."""

    descriptor: int
    locks: tuple[int, ...]  # in order


class Notice(NamedTuple):
    """From a worker. When a call has been answered, or has ended, `text` is its Dial's token."""

    state: Literal["loading", "loaded", "serving", "failed", "warning"]
    text: str = ""
    fraction: float = 1.0
    pid: int = 0  # once it has loaded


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
    is_drained: bool = False  # by any controller
    is_restarting: bool = False  # likewise


CommandKind = Literal["call", "kill", "restart", "vacated", "drain", "resume", "release"]


class Command(NamedTuple):
    """To an agent, about one process. `text` is the token to call with, or the reason to kill.

    One that is restarting or retired is ended once each controller has "vacated" it. One that is
    released may make room for its model's next version.
    """

    slot: int
    pid: int
    kind: CommandKind
    text: str = ""
