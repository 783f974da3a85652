"""Which memory nodes each team may use, in what order, and how much of each is its own."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine.limits import Limits
from paddock.affinity.machine.topology import Topology
from paddock.affinity.notation import format_list
from paddock.affinity.placement import Wishes

# Nodes that are used alike. A team fills one tier before it goes on to the next.
Tier = tuple[int, ...]
# A team's bytes in each of its tiers, in order.
Room = dict[Tier, int]
# The nodes of a team's cores.
Homes = frozenset[int | None]

# Page tables take some of the rest, and not every cache gives way in full.
_USABLE_SHARE = 0.95
# Less is what rounding leaves, and not worth another node.
_LEAST_SPILL = 1 << 20


class Tiers:
    def __init__(self, topology: Topology, limits: Limits, wishes: Wishes) -> None:
        self._topology, self._limits, self._wishes = topology, limits, wishes
        self._given = {
            node.id
            for node in topology.nodes.values()
            if node.total and (limits.memory_nodes is None or node.id in limits.memory_nodes)
        }
        if not self._given:
            raise PlacementError("none of the memory nodes that this process may use has memory")
        policy = limits.policy
        self._allowed = (self._given & policy.nodes if policy else None) or self._given
        if wishes.memory_nodes is not None:
            self._allowed = self._narrow(wishes.memory_nodes)
        self.keeps_policy = policy is not None and wishes.memory_nodes is None
        self._hbm, self._ddr = (self.of_kind(self._allowed, kind) for kind in ("hbm", "ddr"))
        # Other kinds of memory are slow or unknown: used only if named, or if nothing else is left.
        takes_any = isinstance(wishes.memory_nodes, frozenset) or not (self._hbm or self._ddr)
        self._others = self._allowed - self._hbm - self._ddr if takes_any else set()
        self._known_tiers: dict[Homes, list[Tier]] = {}

    def rooms(self, teams: Sequence[tuple[Homes, float]], go_far: bool) -> list[Room]:
        """Each team comes with its part of a worker, by which a node's users divide it.

        With `go_far`, they divide all nodes so, and each has as much as it can nearby.
        """
        users = defaultdict[int, float](float)
        for homes, part in teams:
            for node in chain(*self._near(homes)):
                users[node] += part
        usable = self._usable(users.keys() | (self._anywhere() if go_far else set()))
        each = sum(usable.values()) / sum(part for _, part in teams) if go_far else math.inf
        rooms, left = [Room() for _ in teams], dict(usable)
        for room, (homes, part) in zip(rooms, teams, strict=True):
            for tier in self._near(homes):
                own = {node: usable[node] * part / users[node] for node in tier}
                scale = min(1, (each * part - sum(room.values())) / max(1, sum(own.values())))
                room[tier] = sum(int(size * scale) for size in own.values())
                for node, size in own.items():
                    left[node] -= int(size * scale)
        for room, (homes, part) in zip(rooms, teams, strict=True) if go_far else ():
            distance = {n: min(self._topology.distance(home, n) for home in homes) for n in left}
            for node in sorted(left, key=distance.__getitem__):
                if (size := min(left[node], int(each * part) - sum(room.values()))) >= _LEAST_SPILL:
                    room[node,] = room.get((node,), 0) + size
                    left[node] -= size
        return rooms

    def _usable(self, ids: Iterable[int]) -> dict[int, int]:
        """If more is stated than seems free, the rest is taken to be among what seems in use."""
        nodes = [self._topology.nodes[node] for node in ids]
        free = {node.id: int(node.free * _USABLE_SHARE) for node in nodes}
        used = {node.id: node.total - free[node.id] for node in nodes}
        in_use = max(1, sum(used.values()))
        missing = min(in_use, max(0, (self._wishes.memory or 0) - sum(free.values())))
        return {node: free[node] + math.ceil(missing * used[node] / in_use) for node in free}

    def _narrow(self, wanted: str | frozenset[int]) -> set[int]:
        allowed = format_list(self._allowed)
        if isinstance(wanted, str):
            if nodes := self.of_kind(self._allowed, wanted):
                return nodes
            raise PlacementError(
                f"--memory-nodes {wanted}: there is no {wanted.upper()} among the nodes that "
                f"this process may use ({allowed})"
            )
        if not wanted or wanted - self._allowed:
            raise PlacementError(
                f"--memory-nodes names {format_list(wanted - self._allowed)}, but the nodes with "
                f"memory that this process may use are {allowed}"
            )
        return set(wanted)

    def of_kind(self, nodes: Iterable[int], kind: str) -> set[int]:
        return {node for node in nodes if self._topology.nodes[node].kind == kind}

    def _nearest(self, homes: Iterable[int | None], candidates: Collection[int]) -> set[int]:
        nearest = set()
        for home in homes:
            reach = {node: self._topology.distance(home, node) for node in candidates}
            least = min(reach.values(), default=0)
            nearest |= {node for node in reach if reach[node] == least}
        return nearest

    def _near(self, homes: Homes) -> list[Tier]:
        if homes not in self._known_tiers:
            choose = self._tiers_of_policy if self.keeps_policy else self._own_tiers
            tiers, seen = [], set[int]()
            for nodes in choose(homes):
                if nodes - seen:
                    tiers.append(tuple(sorted(nodes - seen)))
                    seen |= nodes
            self._known_tiers[homes] = tiers
        return self._known_tiers[homes]

    def _own_tiers(self, homes: Homes) -> list[set[int]]:
        own_hbm = {node for node in self._hbm if self._topology.nodes[node].owners & homes}
        return [
            own_hbm or (set() if self._ddr else self._nearest(homes, self._hbm)),
            self._nearest(homes, self._ddr),
            self._nearest(homes, self._others),
        ]

    def _tiers_of_policy(self, homes: Homes) -> list[set[int]]:
        """Where the kernel will put things, under a policy that we leave alone."""
        if self._limits.policy and "interleave" in self._limits.policy.mode:
            return [self._allowed]
        own = {node for node in self._allowed if self._topology.nodes[node].owners & homes}
        return [self._nearest(homes, self._allowed), own]

    def _anywhere(self) -> set[int]:
        if self.keeps_policy and (policy := self._limits.policy):
            return self.of_kind(self._given, "ddr") if policy.may_spill else self._allowed
        return self._hbm | self._ddr | self._others
