"""How long a decode step takes: a roofline for each team, and what it costs to work together."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from paddock.affinity.placement import Extent, Placement, Team
from paddock.affinity.planning.hardware import Hardware
from paddock.affinity.speed import Estimate, StepWork

# The engine's own thread schedules and reports between steps, while all others wait.
_STEP_SECONDS, _STREAM_SECONDS = 200e-6, 40e-6
# Attention has short rows and a softmax, so it reaches this share of an f32 product's rate.
_ATTENTION_RATE = 0.5


class _Pace(NamedTuple):
    """A team's seconds for each unit of its whole worker's work."""

    weight_byte: float
    cache_byte: float
    input_byte: float
    core_second: float


class StepTimer:
    """For workers that run at the same time, and so share the bandwidth of their nodes."""

    def __init__(self, hardware: Hardware, work: StepWork, workers: Sequence[Placement]) -> None:
        self._hardware, self._work = hardware, work
        self._demand = defaultdict[int, float](float)
        for team in (team for worker in workers for team in worker.teams):
            for node, demand in _demand(team).items():
                self._demand[node] += demand
        rates = hardware.core_products
        self._products = sum(count / rates[form] for form, count in work.products.items())
        self._attention = work.cache_products / (rates["f32"] * _ATTENTION_RATE)

    def seconds(self, worker: Placement, streams: float) -> float:
        work, link = self._work, self._hardware.link(self._hardware.cores(worker.cpus))
        weights = work.weight_bytes(streams)

        def of_team(pace: _Pace) -> float:
            # Reading and multiplying overlap, though not wholly where they take about as long.
            linear = weights * pace.weight_byte, streams * self._products * pace.core_second
            attention = work.cache_bytes * pace.cache_byte, self._attention * pace.core_second
            each = math.hypot(*attention) + work.input_bytes * pace.input_byte
            return math.hypot(*linear) + streams * each

        slowest = max(of_team(self._pace(team, link.bandwidth)) for team in worker.teams)
        barriers = work.barriers * link.barrier_seconds * (worker.threads > 1)
        return slowest + barriers + _STEP_SECONDS + streams * _STREAM_SECONDS

    def _pace(self, team: Team, link_bandwidth: float) -> _Pace:
        hardware, demand = self._hardware, _demand(team)
        cores = hardware.cores(team.cpus)
        homes = Counter(core.node for core in cores)

        def bandwidth(nodes: tuple[int, ...]) -> float:
            own = sum(hardware.node_bandwidth[n] * demand[n] / self._demand[n] for n in nodes)
            reach = sum(hardware.reach(h, n) * count for h, count in homes.items() for n in nodes)
            return (
                min(own, team.threads * hardware.core_bandwidth) * reach / len(cores) / len(nodes)
            )

        def per_byte(extents: tuple[Extent, ...]) -> float:
            seconds = sum(extent.size / bandwidth(extent.nodes) for extent in extents)
            return team.share * seconds / max(1, sum(extent.size for extent in extents))

        return _Pace(
            weight_byte=per_byte(team.weights),
            cache_byte=per_byte(team.cache),
            input_byte=(1 - team.share) / link_bandwidth,
            core_second=team.share / (team.threads * hardware.speed(cores[0])),
        )


def _demand(team: Team) -> dict[int, float]:
    """Its threads, divided among nodes as its bytes are."""
    extents, demand = team.weights + team.cache, defaultdict[int, float](float)
    held = sum(extent.size for extent in extents)
    for extent in extents:
        for node in extent.nodes:
            demand[node] += team.threads * extent.size / held / len(extent.nodes)
    return demand


def estimate(
    hardware: Hardware, work: StepWork, workers: Sequence[Placement], load: int
) -> Estimate:
    """`load` is the number of streams that make the usual load."""
    alone = max(StepTimer(hardware, work, [one]).seconds(one, 1) for one in workers)
    timer, threads = StepTimer(hardware, work, workers), sum(one.threads for one in workers)
    loaded = total = 0.0
    streams = 0
    for worker in workers:
        full = max(1, min(work.most_streams, worker.kv_bytes // max(1, work.held_bytes)))
        usual = min(full, load * worker.threads / threads)
        loaded += usual / timer.seconds(worker, usual) / load
        total += full / timer.seconds(worker, full)
        streams += full
    return Estimate(1 / alone, loaded, total, streams)
