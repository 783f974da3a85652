"""Which workers can stay under a new plan, and where the others run until they are replaced."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from paddock.affinity import Placement, Team
from paddock.affinity.placement import ThreadCpus
from paddock.host.supervisor import Supervisor

# A reload is worth it for a cache this many times as large...
WORTHWHILE_GROWTH = 1.5
# ...or where a node's cores would have this many times the share of the work that suits them.
_WORST_IMBALANCE = 1.25


class Change(NamedTuple):
    kept: dict[Supervisor, Placement]
    added: list[Placement]
    leaving: list[Supervisor]


def compare(workers: Sequence[Supervisor], placements: Sequence[Placement], resize: bool) -> Change:
    """A worker that is kept has its own memory, and the CPUs of its part of the plan."""
    change = Change({}, [], list(workers))

    def has_right_cache(old: Placement, new: Placement) -> bool:
        if resize:
            had, has = (one.spill.size if one.spill else 0 for one in (old, new))
            return had <= has and old.kv_bytes <= new.kv_bytes < old.kv_bytes * WORTHWHILE_GROWTH
        # More workers on the same memory may each get less, and a cache cannot shrink.
        return len(placements) <= len(workers) or old.kv_bytes <= new.kv_bytes

    for placement in placements:
        alike = {
            worker: (
                worker.report.state == "serving" and not worker.report.is_drained,
                len(set(worker.placement.cpus) & set(placement.cpus)),
            )
            for worker in change.leaving
            if _memory_stays(worker.placement, placement)
            and has_right_cache(worker.placement, placement)
        }
        if alike:
            kept = max(alike, key=alike.__getitem__)
            change.kept[kept] = _moved(kept.placement, placement.teams)
            change.leaving.remove(kept)
        else:
            change.added.append(placement)
    return change


def stand_ins(change: Change) -> list[Placement]:
    """For each worker that was to leave: its own memory, and a share of its successors' CPUs.

    Its old CPUs may be gone, or another worker's by now.
    """
    teams = [team for placement in change.added for team in placement.teams]
    threads = [(team.memory_nodes, cpus) for team in teams for cpus in team.thread_cpus]
    places, count = [], len(change.leaving)
    for index, worker in enumerate(change.leaving):
        first = index * len(threads) // count
        own = dict[tuple[int, ...], ThreadCpus]()
        for nodes, cpus in threads[first : max(first + 1, (index + 1) * len(threads) // count)]:
            own[nodes] = (*own.get(nodes, ()), cpus)
        places.append(_moved(worker.placement, [Team(own[nodes], nodes) for nodes in own]))
    return places


def _memory_stays(old: Placement, new: Placement) -> bool:
    """Teams that share nodes may become fewer, since one can be left without threads."""
    had, wanted = _shares(old), _shares(new)
    return (
        had.keys() == wanted.keys()
        and len(old.teams) >= len(new.teams)
        and all(had[nodes] <= wanted[nodes] * _WORST_IMBALANCE for nodes in had)
    )


def _shares(placement: Placement) -> dict[tuple[int, ...], float]:
    shares = defaultdict[tuple[int, ...], float](float)
    for team in placement.teams:
        shares[team.memory_nodes] += team.share
    return shares


def _moved(old: Placement, teams: Sequence[Team]) -> Placement:
    """Deals these teams' threads out by share: to those with the same memory, or else the rest."""
    dealt: list[ThreadCpus] = [() for _ in old.teams]
    homes = [team.memory_nodes for team in old.teams]
    given = dict.fromkeys(team.memory_nodes for team in teams)
    rest = [index for index, home in enumerate(homes) if home not in given] or range(len(homes))
    for nodes in given:
        threads = [
            cpus for team in teams if team.memory_nodes == nodes for cpus in team.thread_cpus
        ]
        takers = [index for index, home in enumerate(homes) if home == nodes] or rest
        ends = list(accumulate(old.teams[index].share for index in takers))
        edges = [0, *(round(len(threads) * end / ends[-1]) for end in ends)]
        for index, (start, end) in zip(takers, pairwise(edges), strict=True):
            dealt[index] += tuple(threads[start:end])
    return old.repinned(dealt)
