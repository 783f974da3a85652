"""Ways to share cores out among workers. None of them splits a core, or mixes fast and slow."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, combinations, zip_longest

from paddock.affinity.machine.cores import Core
from paddock.affinity.machine.topology import Topology

Group = list[Core]


def group_by(cores: Iterable[Core], key: Callable[[Core], Hashable]) -> list[Group]:
    groups: dict[Hashable, Group] = defaultdict(list)
    for core in cores:
        groups[key(core)].append(core)
    return list(groups.values())


def find_domains(cores: Iterable[Core]) -> list[Group]:
    """Cores of one node and speed, fastest first. Cores without a node go by their package."""
    ordered = sorted(cores, key=lambda c: (c.speed_class, c.node is None, c.node, c.l3, c.cpus))
    return group_by(ordered, lambda c: (c.speed_class, c.node, c.node is None and c.package))


def apportion(total: int, sizes: Sequence[int], least: int = 1) -> list[int]:
    """`least` for each, and the rest in proportion. None exceeds its size, unless it must."""
    shares = [least] * len(sizes)
    queue = [(-size / (least + 1), index) for index, size in enumerate(sizes)]
    heapq.heapify(queue)
    for _ in range(total - sum(shares)):
        _, index = heapq.heappop(queue)
        shares[index] += 1
        heapq.heappush(queue, (-sizes[index] / (shares[index] + 1), index))
    return shares


def into_teams(cores: Group, teams: int, topology: Topology) -> list[Group]:
    """They follow nodes, then L3 caches, then cores. With fewer than nodes, neighbours join."""
    domains = find_domains(cores)
    return merge(domains, topology)[teams] if teams < len(domains) else split(domains, teams)


def split(domains: list[Group], workers: int) -> list[Group]:
    """At least one worker a domain. Cuts within a domain follow its L3 caches."""
    shares = apportion(workers, [len(domain) for domain in domains])
    return [group for pair in zip(domains, shares, strict=True) for group in _split_domain(*pair)]


def _split_domain(domain: Group, workers: int) -> list[Group]:
    caches = group_by(domain, lambda core: core.l3)
    if len(caches) > 1 and workers >= len(caches):
        return split(caches, workers)
    units = caches if len(caches) > 1 else [[core] for core in domain]
    edges = [len(units) * index // workers for index in range(workers + 1)]
    return [list(chain(*units[edges[i] : edges[i + 1]])) for i in range(workers)]


def merge(domains: list[Group], topology: Topology) -> dict[int, list[Group]]:
    """For each number of workers up to one a domain, the groups that joining neighbours gives."""
    groups = dict(enumerate(domains))
    reach = {
        (a, b): topology.distance(groups[a][0].node, groups[b][0].node)
        for a, b in combinations(groups, 2)
        if groups[a][0].speed_class == groups[b][0].speed_class
    }
    levels = {len(groups): list(groups.values())}
    while len(groups) > 1:
        if reach:
            kept, gone = min(reach, key=lambda p: (reach[p], len(groups[p[0]]) + len(groups[p[1]])))
            groups[kept] = groups[kept] + groups.pop(gone)
            del reach[kept, gone]
            for other in groups:
                if (far := reach.pop((min(other, gone), max(other, gone)), None)) is not None:
                    pair = min(other, kept), max(other, kept)
                    reach[pair] = max(reach[pair], far)
        else:  # only speeds differ now, and slow cores would hold fast ones back
            groups.popitem()
        levels[len(groups)] = list(groups.values())
    return levels


def cut(domains: list[Group], size: int, topology: Topology) -> tuple[list[Group], list[Group]]:
    """Groups of exactly `size` cores: those inside a domain, and those made of what is left.

    The first list takes turns among domains, so that any start of it is spread over the machine.
    """
    inside: list[list[Group]] = []
    rest: Group = []
    for domain in _tour(domains, topology):
        per_cache = [_take(cache, size) for cache in group_by(domain, lambda core: core.l3)]
        across, left = _take([core for _, spare in per_cache for core in spare], size)
        inside.append(_take_turns([groups for groups, _ in per_cache]) + across)
        rest += left
    by_speed = group_by(rest, lambda core: core.speed_class)
    spread = sorted(_take_turns(inside), key=lambda group: group[0].speed_class)
    return spread, [group for cores in by_speed for group in _take(cores, size)[0]]


def pick(domains: list[Group], count: int, topology: Topology) -> Group:
    """So many cores, close together. The tightest place that holds them leaves most for others."""
    caches = [cache for domain in domains for cache in group_by(domain, lambda core: core.l3)]
    if roomy := [group for group in caches + domains if len(group) >= count]:
        return min(roomy, key=lambda group: (group[0].speed_class, len(group)))[:count]
    largest_first = sorted(domains, key=lambda domain: (domain[0].speed_class, -len(domain)))
    return list(chain(*_tour(largest_first, topology)))[:count]


def beside(domains: list[Group], nodes: Sequence[int | None], topology: Topology) -> list[Group]:
    """A group for each device, from the domain nearest its node that still has a core for it."""
    guests: list[list[int]] = [[] for _ in domains]
    for device, node in enumerate(nodes):
        ranks = [
            (topology.distance(node, domain[0].node), domain[0].speed_class, len(guests[i]), i)
            for i, domain in enumerate(domains)
            if len(guests[i]) < len(domain)
        ]
        guests[min(ranks)[-1]].append(device)
    groups: dict[int, Group] = {}
    for domain, devices in zip(domains, guests, strict=True):
        if devices:
            groups |= zip(devices, _split_domain(domain, len(devices)), strict=True)
    return [groups[device] for device in range(len(nodes))]


def _take(cores: Group, size: int) -> tuple[list[Group], Group]:
    used = len(cores) // size * size
    return [cores[start : start + size] for start in range(0, used, size)], cores[used:]


def _take_turns(lists: list[list[Group]]) -> list[Group]:
    return [group for turn in zip_longest(*lists) for group in turn if group]


def _tour(domains: list[Group], topology: Topology) -> list[Group]:
    """The domains, each followed by its nearest neighbour."""
    tour, left = domains[:1], domains[1:]
    while left:
        distances = [topology.distance(tour[-1][0].node, domain[0].node) for domain in left]
        tour.append(left.pop(distances.index(min(distances))))
    return tour
