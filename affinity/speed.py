"""What goes into an estimate of speed, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepWork:
    """What one decode step reads and computes. Unless it says otherwise, for each stream."""

    dense_bytes: int  # the weights that every step reads once, whatever its batch
    # The bytes of all experts, by the fraction of them that one token goes through.
    expert_bytes: Mapping[float, int]
    products: Mapping[str, int]  # multiply-adds, by weight format
    input_bytes: int  # of the products; every team reads all of them
    cache_bytes: int  # the keys, values and state that it reads
    cache_products: int
    held_bytes: int  # of the KV cache
    barriers: int  # for the whole step
    most_streams: int  # in a worker's batch
    instruction_set: str = "auto"

    def weight_bytes(self, streams: float) -> float:
        """Streams choose their experts independently, and each expert is read once."""
        experts = self.expert_bytes.items()
        return self.dense_bytes + sum(size * (1 - (1 - used) ** streams) for used, size in experts)


@dataclass(frozen=True)
class Rates:
    """How fast a machine has been measured to be. Typical figures stand in for what is absent."""

    node_bandwidth: Mapping[int, float] = field(default_factory=dict)  # bytes a second
    core_bandwidth: float | None = None
    instruction_set: str = ""  # that `core_products` are for
    core_products: Mapping[str, float] = field(default_factory=dict)  # a second, by weight format
    barrier_seconds: float | None = None  # across the whole machine


@dataclass(frozen=True)
class Estimate:
    """Generated tokens a second."""

    stream: float  # of a stream that is alone, on the slowest worker
    loaded: float  # of each stream, when there are as many as cores
    total: float  # of all, with every batch full
    streams: int  # in those batches


@dataclass(frozen=True)
class Alternative:
    """A layout that lost."""

    workers: int
    teams: int  # in the widest worker; 0 if it does not fit
    estimate: Estimate | None
    why: str
