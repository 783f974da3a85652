"""What the doctor has found. It names no host, user, path or cgroup."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from paddock.host.measured import Measured


@dataclass(frozen=True)
class Finding:
    setting: str
    problem: str
    remedy: str


@dataclass(frozen=True)
class Failure:
    measurement: str
    cause: str


@dataclass(frozen=True)
class Kernels:
    instruction_set: str
    defect: str  # empty if it agrees with the portable kernels
    core_products_per_second: dict[str, float]  # by weight format


@dataclass(frozen=True)
class Bandwidth:
    node: int
    kind: str
    readers_node: int | None
    is_remote: bool
    threads: int
    buffer_bytes: int
    bytes_per_second: float


@dataclass(frozen=True)
class Barrier:
    reach: str
    threads: int
    seconds: float


@dataclass(frozen=True)
class Decode:
    """Tokens a second, of all streams."""

    streams: int
    measured: float
    estimated: float | None  # by the planner, from this report's figures
    estimated_without_report: float


@dataclass(frozen=True)
class Scaling:
    """Speeds are for the whole model, scaled from the layers that were timed."""

    model: str
    layers: int
    threads: int
    teams: int
    memory_nodes: list[int]
    stream: Decode
    batch: Decode
    prefill_tokens_per_second: float
    # What one stream reads: in a step of those layers, in a second, and of its nodes' bandwidth.
    step_bytes: int
    bytes_per_second: float
    bandwidth_share: float | None


@dataclass
class Report:
    system: dict[str, Any]
    weights: str
    instruction_set: str = ""
    findings: list[Finding] = field(default_factory=list)
    kernels: list[Kernels] = field(default_factory=list)
    bandwidths: list[Bandwidth] = field(default_factory=list)
    core_bytes_per_second: float | None = None
    barriers: list[Barrier] = field(default_factory=list)
    scaling: list[Scaling] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    measured: Measured | None = None  # what plans take

    def to_json(self) -> str:
        measured = self.measured and self.measured.model_dump(mode="json")
        return json.dumps({"format_version": 1, **asdict(self), "measured": measured}, indent=2)

    def scaling_by_model(self) -> dict[str, list[Scaling]]:
        """Each from its fewest threads to its most."""
        ordered = sorted(self.scaling, key=lambda point: point.threads)
        models = dict.fromkeys(point.model for point in self.scaling)
        return {model: [one for one in ordered if one.model == model] for model in models}
