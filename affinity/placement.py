"""What goes into a plan, and what comes out."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import Literal, Self

from paddock.affinity.machine.gpus import Gpu
from paddock.affinity.speed import Alternative, Estimate, Rates, StepWork

Goal = Literal["balanced", "latency", "throughput"]
# For each thread, the CPUs that it may run on. A thread without any is not pinned.
ThreadCpus = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Wishes:
    """The operator's choices. Only `memory` can go beyond what the process was given."""

    workers: int | None = None
    cores_per_worker: int | None = None
    cpuset: frozenset[int] | None = None
    memory_nodes: Literal["hbm", "ddr"] | frozenset[int] | None = None
    kv_bytes: int | None = None
    cores: int | None = None  # this many in all, that no other Paddock has claimed
    gpus: tuple[Gpu, ...] = ()  # one worker for each
    memory: int | None = None  # bytes for the whole server, in place of what is measured as free
    teams: int | None = None  # in each worker
    optimize: Goal = "balanced"
    rates: Rates = field(default_factory=Rates)
    # Slower memory behind each KV cache. By default, some of the DDR behind one that is in HBM.
    spill_nodes: frozenset[int] | None = None
    spill_bytes: int | None = None


@dataclass(frozen=True)
class ModelSize:
    """What one worker needs, and the controller, in bytes."""

    weights: int = 0
    overhead: int = 0  # the process and its activations
    kv_minimum: int = 0  # with less, a worker is not worth starting
    kv_one_context: int = 0
    kv_plenty: int = 0  # more than this is not taken unasked
    requests: int = 0  # the most that they hold, with their grammars and images; never on a GPU
    per_thread: int = 0
    # A step grows with the threads, from what `overhead` includes up to a limit.
    step_per_thread: int = 0
    step_included: int = 0
    step_most: int = 0
    step_copied: float = 0.0  # the share of it that each further team holds again
    kv_upkeep: int = 0  # tokens and tables, for each MiB of KV cache
    controller: int = 0  # once for all workers
    work: StepWork | None = None  # without it, nothing is known of its speed
    uses_torch: bool = False  # which has one pool of threads, and so one team

    def to_run(self, threads: int, kv_bytes: int = 0, teams: int = 1) -> int:
        """All that a worker holds besides its weights and its KV cache."""
        step = max(0, min(self.step_most, threads * self.step_per_thread) - self.step_included)
        step += int((teams - 1) * self.step_copied * (self.step_included + step))
        upkeep = kv_bytes * self.kv_upkeep >> 20
        return self.overhead + self.requests + threads * self.per_thread + step + upkeep


@dataclass(frozen=True)
class Extent:
    """So many bytes on one node, or interleaved over several."""

    nodes: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class Team:
    """Some of a worker's threads, and the part of its weights and KV cache that they read."""

    # Where each thread may run: one core, or under a CPU quota, any of the team's.
    thread_cpus: ThreadCpus
    # In order of preference.
    memory_nodes: tuple[int, ...] = ()
    # The nodes for its threads' scratch. Empty keeps the policy that the user set.
    home_nodes: tuple[int, ...] = ()
    # Of every weight matrix, and of the KV cache. A worker's shares add up to 1.
    share: float = 1.0
    weights: tuple[Extent, ...] = ()
    cache: tuple[Extent, ...] = ()

    @property
    def cpus(self) -> tuple[int, ...]:
        return tuple(sorted(set(chain(*self.thread_cpus))))

    @property
    def threads(self) -> int:
        return len(self.thread_cpus)


@dataclass(frozen=True)
class Placement:
    """One worker's part of a plan."""

    teams: tuple[Team, ...]  # at least one
    # The memory asked for is out of first touch's reach, so a denied policy call is an error.
    needs_policy: bool = False
    gpu: str | None = None  # its UUID
    gpu_cache: int = 0  # with a GPU, the KV cache is there and has this many bytes
    overhead: int = 0  # the most that it holds besides weights and cache
    spill: Extent | None = None  # slower memory, for blocks that leave the cache

    @classmethod
    def of_threads(cls, *teams: Sequence[Sequence[int]]) -> Self:
        """Without a memory plan, from the CPUs of each thread of each team.

        `of_threads([()] * 3)` is one team of three unpinned threads, and `of_threads([[0]], [[1]])`
        is two teams of one core.
        """
        threads = sum(map(len, teams))
        return cls(tuple(Team(tuple(map(tuple, one)), share=len(one) / threads) for one in teams))

    def repinned(self, teams: Iterable[ThreadCpus]) -> Self:
        """With other threads for each team. Shares and memory are fixed once a worker runs."""
        pairs = zip(self.teams, teams, strict=True)
        return replace(self, teams=tuple(replace(one, thread_cpus=cpus) for one, cpus in pairs))

    @property
    def thread_cpus(self) -> ThreadCpus:
        return tuple(cpus for team in self.teams for cpus in team.thread_cpus)

    @property
    def cpus(self) -> tuple[int, ...]:
        return tuple(sorted(set(chain(*self.thread_cpus))))

    @property
    def memory_nodes(self) -> tuple[int, ...]:
        """Every team's first choice, then every team's second, and so on."""
        choices = chain(*zip_longest(*(team.memory_nodes for team in self.teams)))
        return tuple(node for node in dict.fromkeys(choices) if node is not None)

    @property
    def home_nodes(self) -> tuple[int, ...]:
        """For what all teams use, such as activations. Empty keeps the policy that the user set."""
        return tuple(sorted({node for team in self.teams for node in team.home_nodes}))

    @property
    def weights(self) -> tuple[Extent, ...]:
        return _added_up(team.weights for team in self.teams)

    @property
    def cache(self) -> tuple[Extent, ...]:
        return _added_up(team.cache for team in self.teams)

    @property
    def threads(self) -> int:
        return len(self.thread_cpus)

    @property
    def kv_bytes(self) -> int:
        return self.gpu_cache + sum(extent.size for extent in self.cache)

    @property
    def extents(self) -> tuple[Extent, ...]:
        return *self.weights, *self.cache, *filter(None, [self.spill])

    @property
    def peak_bytes(self) -> int:
        """Of the host's memory."""
        return self.overhead + sum(extent.size for extent in self.extents)

    @property
    def leaves_home(self) -> bool:
        """Whether weights or cache need a policy of their own."""
        extents = self.weights + self.cache
        return bool(self.home_nodes) and any(one.nodes != self.home_nodes for one in extents)


@dataclass(frozen=True)
class Plan:
    workers: tuple[Placement, ...]
    controller_cpus: tuple[int, ...]
    reasons: tuple[str, ...]
    warnings: tuple[str, ...]
    controller_bytes: int = 0
    estimate: Estimate | None = None
    alternatives: tuple[Alternative, ...] = ()


def _added_up(teams: Iterable[tuple[Extent, ...]]) -> tuple[Extent, ...]:
    sizes = Counter[tuple[int, ...]]()
    for extent in filter(None, chain(*zip_longest(*teams))):
        sizes[extent.nodes] += extent.size
    return tuple(Extent(nodes, size) for nodes, size in sizes.items())
