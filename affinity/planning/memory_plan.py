"""Sizes each worker's KV cache from what is free, and divides it and the weights among teams."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, chain, islice, pairwise

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine.cgroups import Bound
from paddock.affinity.machine.gpus import Gpu
from paddock.affinity.machine.limits import Limits
from paddock.affinity.machine.topology import Topology
from paddock.affinity.notation import counted, format_list, format_size
from paddock.affinity.placement import Extent, ModelSize, Placement, Team, ThreadCpus, Wishes
from paddock.affinity.planning.hardware import Hardware
from paddock.affinity.planning.tiers import Room, Tier, Tiers

# On a GPU, the rest is for attention's copies and the allocator's slack.
_GPU_SHARE = 0.9
# Its batches are larger, and its memory is of no use to the host.
_GPU_PLENTY = 16
# A cache that is to stay in HBM still holds this many typical streams for each thread.
_STREAMS_A_THREAD = 8
# Against the share that a team's speed would give it: how much more it takes to keep all weights in
# HBM, and how much less its room may leave it before it had better use farther memory.
_MOST_SHARE, _LEAST_SHARE = 1.1, 0.5


class DoesNotFit(PlacementError):
    pass


def gpu_cache(gpu: Gpu, model: ModelSize, wanted: int | None) -> int:
    """The bytes of KV cache beside the weights. Where its memory is unknown, those asked for."""
    if not gpu.free_memory:
        return wanted or model.kv_one_context
    room = int(gpu.free_memory * _GPU_SHARE) - model.weights - model.overhead
    if room < (needed := wanted or model.kv_minimum):
        raise DoesNotFit(
            f"not enough memory on {gpu.name} ({gpu.uuid}): {format_size(gpu.free_memory)} is "
            f"free, and a worker needs {format_size(model.weights + model.overhead + needed)} "
            "and a tenth to spare"
        )
    return wanted or min(room, model.kv_plenty * _GPU_PLENTY)


class MemoryPlanner:
    def __init__(
        self,
        topology: Topology,
        limits: Limits,
        wishes: Wishes,
        model: ModelSize,
        hardware: Hardware,
    ) -> None:
        self._topology, self._wishes, self._model = topology, wishes, model
        self._hardware, self._tiers = hardware, Tiers(topology, limits, wishes)
        stated = wishes.memory
        self._limit = limits.free_memory if stated is None else Bound(stated, "--memory")
        self.keeps_policy = self._tiers.keeps_policy

    def fit(self, workers: Sequence[Sequence[ThreadCpus]], go_far: bool) -> tuple[Placement, ...]:
        """Takes the threads of each worker's teams. With `go_far`, they may spill to any node."""
        parts = [
            (
                frozenset(core.node for core in self._hardware.cores(chain(*set(team)))),
                len(team) / sum(map(len, teams)),
            )
            for teams in workers
            for team in teams
        ]
        rooms, readers = self._tiers.rooms(parts, go_far), Counter[int]()
        for room, team in zip(rooms, chain(*workers), strict=True):
            readers.update({node: len(team) for tier in room for node in tier})
        placements, coming = [], iter(rooms)
        for teams in workers:
            own = list(islice(coming, len(teams)))
            shares = self._by_speed(teams, own, readers)
            placements.append(self._fit_one(teams, own, shares, len(workers), go_far))
        return tuple(placements)

    def _by_speed(
        self, teams: Sequence[ThreadCpus], rooms: list[Room], readers: Counter[int]
    ) -> list[float]:
        """Bandwidth bounds decoding, and cores bound prompts. Their geometric mean suits both."""
        hardware, speeds = self._hardware, []
        for team, room in zip(teams, rooms, strict=True):
            half = self._model.weights / len(teams) / 2
            main = next(
                (tier for tier in room if room[tier] >= half), max(room, key=room.__getitem__)
            )
            per_thread = sum(hardware.node_bandwidth[node] / readers[node] for node in main)
            speeds.append(len(team) * math.sqrt(min(per_thread, hardware.core_bandwidth)))
        return [speed / sum(speeds) for speed in speeds]

    def _fit_one(
        self,
        teams: Sequence[ThreadCpus],
        rooms: list[Room],
        by_speed: list[float],
        workers: int,
        go_far: bool,
    ) -> Placement:
        model, threads = self._model, sum(map(len, teams))
        kv_bytes = self._kv_bytes(rooms, threads, workers)
        needed = self._wishes.kv_bytes or min(kv_bytes, max(model.kv_minimum, model.kv_one_context))
        homes = [self._home(room) for room in rooms]
        other = model.to_run(threads, kv_bytes, len(rooms)) + model.controller // workers
        at_home = [room[home] for room, home in zip(rooms, homes, strict=True)]
        for room, home, size in zip(rooms, homes, at_home, strict=True):
            room[home] -= min(size, other * size // max(1, sum(at_home)))

        sizes = [sum(room.values()) for room in rooms]
        in_hbm = [sum(room[t] for t in room if self._tiers.of_kind(t, "hbm")) for room in rooms]
        most = [size / (model.weights + needed or 1) for size in sizes]
        shares = _within(by_speed, most)
        if not go_far and any(a < b * _LEAST_SHARE for a, b in zip(shares, by_speed, strict=True)):
            raise DoesNotFit("a team's nodes are too small for its share")
        most = [
            min(cap, size / (model.weights or 1), share * _MOST_SHARE)
            for cap, size, share in zip(most, in_hbm, shares, strict=True)
        ]
        if sum(most) >= 1:
            shares = _within(shares, most)

        def beside_weights(sizes: list[int]) -> int:
            return int(min(a / b for a, b in zip(sizes, shares, strict=True))) - model.weights

        # Blocks are used in turn, so a cache that is mostly in DDR is read at DDR's speed.
        streams = _STREAMS_A_THREAD * threads * model.work.held_bytes if model.work else 0
        if (fast := beside_weights(in_hbm) - len(teams)) > 0:  # less what rounding may add
            kv_bytes = min(kv_bytes, max(fast, streams))
        kv_bytes = max(needed, min(kv_bytes, beside_weights(sizes)))
        parts = zip(_divided(model.weights, shares), _divided(kv_bytes, shares), strict=True)
        beyond_touch = any(not self._topology.nodes[n].cpus for r in rooms for n in next(iter(r)))
        return Placement(
            tuple(
                Team(
                    thread_cpus=team,
                    memory_nodes=tuple(dict.fromkeys(chain(*room))),
                    home_nodes=() if self.keeps_policy else home,
                    share=share,
                    weights=_fill(room, weights),
                    cache=_fill(room, cache),
                )
                for team, room, home, share, (weights, cache) in zip(
                    teams, rooms, homes, shares, parts, strict=True
                )
            ),
            needs_policy=beyond_touch and self._wishes.memory_nodes not in (None, "ddr"),
            overhead=model.to_run(threads, kv_bytes, len(rooms)),
        )

    def _home(self, room: Room) -> Tier:
        return next((tier for tier in room if self._tiers.of_kind(tier, "ddr")), next(iter(room)))

    def _kv_bytes(self, rooms: list[Room], threads: int, workers: int) -> int:
        model, limit = self._model, self._limit
        room = sum(sum(one.values()) for one in rooms)
        where = f"on node {format_list({node for tier in chain(*rooms) for node in tier})}"
        if limit and limit.value / workers <= room:
            room, where = int(limit.value / workers), f"under {limit.source}"
        controller, least = model.controller // workers, self._wishes.kv_bytes or model.kv_minimum
        to_run = model.to_run(threads, least, len(rooms))
        if (needed := model.weights + least + to_run + controller) > room:
            each = "each of " + counted(workers, "worker") if workers > 1 else "a worker"
            raise DoesNotFit(
                f"not enough memory: {each} needs {format_size(needed)} "
                f"({format_size(model.weights)} of weights, {format_size(least)} of KV cache, "
                f"{format_size(to_run)} to run, {format_size(controller)} for the controller), "
                f"but has {format_size(room)} free {where}"
            )
        spare = least + ((room - needed) << 20) // ((1 << 20) + model.kv_upkeep)
        # Half is left for the page cache and the neighbours, unless one context needs more.
        generous = max(spare // 2, min(model.kv_one_context, spare * 9 // 10))
        return self._wishes.kv_bytes or max(least, min(generous, model.kv_plenty))


def _within(wanted: list[float], most: list[float]) -> list[float]:
    """Shares that add up to 1. What one cannot take goes to the others, in proportion."""
    shares, rest, open_to = list(wanted), 1.0, sum(wanted)
    order = sorted(range(len(wanted)), key=lambda index: most[index] / wanted[index])
    for index in order[:-1]:
        shares[index] = min(most[index], rest * wanted[index] / open_to)
        rest, open_to = rest - shares[index], open_to - wanted[index]
    shares[order[-1]] = rest
    return shares


def _divided(size: int, shares: list[float]) -> list[int]:
    edges = [0, *(int(size * share) for share in accumulate(shares[:-1])), size]
    return [end - start for start, end in pairwise(edges)]


def _fill(room: Room, size: int) -> tuple[Extent, ...]:
    """Takes from the room. Its last tier also takes the few bytes that rounding may leave over."""
    extents, last = [], next(reversed(room))
    for tier in room:
        if taken := size if tier == last else min(size, room[tier]):
            extents.append(Extent(tier, taken))
            room[tier] -= taken
            size -= taken
    return tuple(extents)
