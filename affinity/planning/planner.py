"""The plan: a pure function of a machine, its limits, the operator's wishes and a model's size."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from paddock.affinity.errors import PlacementError
from paddock.affinity.machine.cores import Core
from paddock.affinity.machine.limits import Limits
from paddock.affinity.machine.topology import Topology
from paddock.affinity.notation import counted, format_list, format_size
from paddock.affinity.placement import ModelSize, Placement, Plan, Team, Wishes
from paddock.affinity.planning import splitting
from paddock.affinity.planning.memory_plan import DoesNotFit, MemoryPlanner, WorkerMemory, gpu_cache
from paddock.affinity.planning.splitting import Group
from paddock.affinity.planning.usable_cores import describe_holders, usable_cores

# From here up, a core for the controller costs about 3% or less, and spares one worker its stalls.
_LARGE_HOST_CORES = 32


def plan(
    topology: Topology, limits: Limits, wishes: Wishes | None = None, model: ModelSize | None = None
) -> Plan:
    """Only ever subdivides what the limits allow. Raises PlacementError where nothing fits."""
    return _Planner(topology, limits, wishes or Wishes(), model or ModelSize()).plan()


class _Planner:
    def __init__(
        self, topology: Topology, limits: Limits, wishes: Wishes, model: ModelSize
    ) -> None:
        if wishes.gpus:
            if wishes.workers not in (None, len(wishes.gpus)):
                raise PlacementError(
                    f"--workers must be {len(wishes.gpus)}: one for each visible GPU"
                )
            wishes = replace(wishes, workers=len(wishes.gpus))
        self._topology, self._limits, self._wishes = topology, limits, wishes
        self._reasons: list[str] = []
        self._cores = usable_cores(topology, limits, wishes, self._reasons)
        self._thread_limit = self._find_thread_limit()
        self._gpu_caches = [gpu_cache(gpu, model, wishes.kv_bytes) for gpu in wishes.gpus]
        if wishes.gpus:  # the host holds only the processes
            wishes = replace(wishes, kv_bytes=None)
            model = replace(model, weights=0, kv_minimum=0, kv_one_context=0, kv_plenty=0)
        self._controller_bytes = model.controller
        self._memory = MemoryPlanner(topology, limits, wishes, model)
        self._check_counts()

    def plan(self) -> Plan:
        reserved = self._reserve_for_controller()
        domains = splitting.find_domains(core for core in self._cores if core is not reserved)
        groups, memories = self._fit(domains)
        workers = tuple(map(self._place, groups, self._share_threads(groups), memories))
        if gpus := self._wishes.gpus:
            workers = tuple(
                replace(worker, gpu=gpu.uuid, gpu_cache=cache)
                for worker, gpu, cache in zip(workers, gpus, self._gpu_caches, strict=True)
            )

        allowed, used = _cpus_of(self._cores), set(chain(*(worker.cpus for worker in workers)))
        idle = set(allowed) - used
        if idle and not self._thread_limit:
            self._reasons.append(f"the controller has CPUs {format_list(idle)} to itself")
            allowed = tuple(sorted(idle))
        self._explain_memory(workers)
        warnings = self._topology.warnings
        if holders := describe_holders(self._limits.claimed, used):
            warnings += (
                f"{holders}; both servers will be slow, so give each its own with --cores",
            )
        return Plan(workers, allowed, tuple(self._reasons), warnings, self._controller_bytes)

    def _find_thread_limit(self) -> int | None:
        quota = self._limits.cpu_quota
        if quota is None or max(1, math.floor(quota.value)) >= len(self._cores):
            return None
        threads = max(1, math.floor(quota.value))
        self._reasons.append(
            f"{counted(threads, 'thread')}: {quota.source} allows {quota.value:g} CPUs; "
            "the cores are shared with others, so threads may move within their worker's"
        )
        return threads

    def _check_counts(self) -> None:
        workers, size = self._wishes.workers, self._wishes.cores_per_worker
        if (workers is not None and workers < 1) or (size is not None and size < 1):
            raise PlacementError("--workers and --cores-per-worker must be at least 1")
        needed = (workers or 1) * (size or 1)
        asked = f"cannot start {counted(workers or 1, 'worker')}"
        asked += f" of {counted(size, 'core')}" if size else ""
        if needed > len(self._cores):
            raise PlacementError(
                f"{asked} on {counted(len(self._cores), 'core')} "
                f"(CPUs {format_list(_cpus_of(self._cores))}): workers never share a core"
            )
        if (quota := self._limits.cpu_quota) and needed > (self._thread_limit or needed):
            raise PlacementError(f"{asked}: {quota.source} allows {quota.value:g} CPUs")

    def _reserve_for_controller(self) -> Core | None:
        spare = len(self._cores) - (self._wishes.workers or 0)
        if len(self._cores) < _LARGE_HOST_CORES or not spare:
            return None
        if self._thread_limit or self._wishes.cores_per_worker or self._wishes.cores:
            return None
        domains = splitting.find_domains(self._cores)
        return max(domains, key=lambda domain: (domain[0].speed_class, len(domain)))[-1]

    def _fit(self, domains: list[Group]) -> tuple[list[Group], list[WorkerMemory]]:
        most, groups_for = self._choices(domains)

        def overflows(workers: int) -> bool:
            try:
                groups = groups_for(workers)
                self._memory.fit(groups, self._share_threads(groups), go_far=False)
            except DoesNotFit:
                return True
            return False

        workers = most
        if not self._wishes.workers and overflows(most):
            workers = max(1, bisect_left(range(1, most), True, key=overflows))
            if workers < most:
                self._reasons.append(
                    f"{counted(workers, 'worker')}, not {most}: more copies of the model do not fit"
                )
        go_far = overflows(workers)
        if go_far:
            self._reasons.append("memory spills to farther nodes: the nearest are too small")
        groups = groups_for(workers)
        if not self._wishes.gpus:
            groups = sorted(groups, key=_cpus_of)
        return groups, self._memory.fit(groups, self._share_threads(groups), go_far)

    def _choices(self, domains: list[Group]) -> tuple[int, Callable[[int], list[Group]]]:
        """How many workers are wanted, and how to group the cores for that many or fewer."""
        workers = self._wishes.workers
        if gpus := self._wishes.gpus:
            self._reasons.append("one worker for each GPU, on the cores nearest to it")
            nearest = splitting.beside(domains, [gpu.node for gpu in gpus], self._topology)
            return len(gpus), lambda _: [
                group[: self._wishes.cores_per_worker] for group in nearest
            ]
        if self._thread_limit:
            domains.sort(key=lambda domain: (domain[0].speed_class, -self._free_memory(domain)))
        if size := self._wishes.cores_per_worker:
            inside, spanning = splitting.cut(domains, size, self._topology)
            pieces = inside + spanning
            if len(pieces) < (workers or 1):
                raise PlacementError(
                    f"cannot make {counted(workers or 1, 'worker')} of {size} cores "
                    "without mixing fast and slow ones"
                )
            most = min(len(inside or spanning), (self._thread_limit or len(self._cores)) // size)
            self._reasons.append(f"{counted(size, 'core')} a worker, as --cores-per-worker asks")
            return workers or most, lambda count: pieces[:count]

        if self._thread_limit:
            domains = self._fewest_domains(domains, self._thread_limit)
        if not workers:
            hybrid = len({core.speed_class for core in self._cores}) > 1
            self._reasons.append(
                f"{counted(len(domains), 'worker')}: one for each NUMA node in use"
                + (", with fast and slow cores apart" if hybrid else "")
            )
        else:
            how = (
                "neighbouring nodes are joined"
                if workers < len(domains)
                else "cut along nodes and L3 caches"
            )
            self._reasons.append(f"{counted(workers, 'worker')}, as --workers asks: {how}")
        merged = splitting.merge(domains, self._topology)
        return workers or len(domains), lambda n: merged.get(n) or splitting.split(domains, n)

    def _free_memory(self, domain: Group) -> int:
        return 0 if domain[0].node is None else self._topology.nodes[domain[0].node].free

    def _fewest_domains(self, domains: list[Group], threads: int) -> list[Group]:
        """A few threads do best together. The emptiest nodes come first, so neighbours spread."""
        count = 1
        while count < threads and sum(map(len, domains[:count])) <= threads:
            count += 1
        return domains[: max(count, self._wishes.workers or 0)]

    def _share_threads(self, groups: list[Group]) -> list[int]:
        sizes = [len(group) for group in groups]
        return splitting.apportion(min(self._thread_limit or sum(sizes), sum(sizes)), sizes)

    def _place(self, group: Group, threads: int, memory: WorkerMemory) -> Placement:
        cpus = _cpus_of(group)
        thread_cpus = (cpus,) * threads if self._thread_limit else tuple(c.cpus for c in group)
        team = Team(thread_cpus, memory.nodes, memory.home, 1.0, memory.weights, memory.cache)
        return Placement((team,), needs_policy=memory.needs_policy, overhead=memory.overhead)

    def _explain_memory(self, workers: tuple[Placement, ...]) -> None:
        used = set(chain(*(worker.memory_nodes for worker in workers)))
        nodes = self._topology.nodes.values()
        if self._wishes.memory is not None:
            self._reasons.append(f"{format_size(self._wishes.memory)} in all, as --memory states")
        if self._memory.keeps_policy and (policy := self._limits.policy):
            self._reasons.append(
                f"memory follows the inherited policy, {policy.mode} {format_list(policy.nodes)}"
            )
        elif hbm := [node.id for node in nodes if node.kind == "hbm" and node.id in used]:
            self._reasons.append(
                f"weights, then KV cache, go to HBM first: node {format_list(hbm)}"
            )
        for index, worker in enumerate(workers):
            home = {core.node for core in self._cores if core.cpus[0] in worker.cpus}
            if not self._memory.keeps_policy and not home.intersection(worker.memory_nodes):
                self._reasons.append(
                    f"worker {index} takes memory from node {format_list(worker.memory_nodes)}: "
                    "the nearest that it may use"
                )
        for kind in ("cxl", "persistent", "gpu", "slow", "unknown"):
            if unused := [node.id for node in nodes if node.kind == kind and node.id not in used]:
                self._reasons.append(f"node {format_list(unused)} is left alone: {kind} memory")


def _cpus_of(cores: Group | tuple[Core, ...]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core.cpus))
