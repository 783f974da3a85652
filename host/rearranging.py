"""Which workers can stay under a new plan, and where the others run until they are replaced."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paddock.affinity import Placement
from paddock.host.supervisor import Supervisor


class Change(NamedTuple):
    kept: dict[Supervisor, Placement]
    added: list[Placement]
    leaving: list[Supervisor]


def compare(workers: Sequence[Supervisor], placements: Sequence[Placement]) -> Change:
    change = Change({}, [], list(workers))
    for placement in placements:
        # More workers on the same memory may each get less, and a cache cannot shrink.
        most = placement.kv_bytes if len(placements) > len(workers) else math.inf
        alike = {
            worker: (
                worker.report.state == "serving" and not worker.is_drained,
                len(set(worker.placement.cpus) & set(placement.cpus)),
            )
            for worker in change.leaving
            if worker.placement.memory_nodes == placement.memory_nodes
            and worker.placement.kv_bytes <= most
        }
        if alike:
            kept = max(alike, key=alike.__getitem__)
            change.kept[kept] = placement
            change.leaving.remove(kept)
        else:
            change.added.append(placement)
    return change


def stand_ins(change: Change) -> list[Placement]:
    """For each worker that was to leave: its own memory, and a share of its successors' CPUs.

    Its old CPUs may be gone, or another worker's by now.
    """
    threads = [cpus for placement in change.added for cpus in placement.thread_cpus]
    places, count = [], len(change.leaving)
    for index, worker in enumerate(change.leaving):
        first = index * len(threads) // count
        own = tuple(threads[first : max(first + 1, (index + 1) * len(threads) // count)])
        places.append(worker.placement.repinned([own]))
    return places
