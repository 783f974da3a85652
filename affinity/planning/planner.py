"""The plan: a pure function of a machine, its limits, the operator's wishes and a model's size."""

import contextlib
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
from paddock.affinity.placement import ModelSize, Placement, Plan, ThreadCpus, Wishes
from paddock.affinity.planning import splitting
from paddock.affinity.planning.choosing import Layout, choose
from paddock.affinity.planning.estimating import estimate
from paddock.affinity.planning.hardware import Hardware
from paddock.affinity.planning.memory_plan import DoesNotFit, MemoryPlanner, gpu_cache
from paddock.affinity.planning.spilling import add_spills
from paddock.affinity.planning.splitting import Group
from paddock.affinity.planning.usable_cores import describe_holders, usable_cores
from paddock.affinity.speed import Alternative, Estimate, StepWork

_Workers = tuple[Placement, ...]

# From here up, a core for the controller costs about 3% or less, and spares one worker its stalls.
_LARGE_HOST_CORES = 32
# For throughput, nodes are tried in halves and quarters, if those have this many cores.
_LEAST_PIECE = 8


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
        self._has_one_team = model.uses_torch or bool(wishes.gpus)
        if self._has_one_team and wishes.teams not in (None, 1):
            raise PlacementError(
                f"--tensor-parallel-size {wishes.teams} needs the native backend on CPUs: "
                "a worker that runs PyTorch has one team"
            )
        self._topology, self._limits, self._wishes = topology, limits, wishes
        self._reasons: list[str] = []
        self._alternatives: list[Alternative] = []
        self._cores = usable_cores(topology, limits, wishes, self._reasons)
        self._thread_limit = self._find_thread_limit()
        self._gpu_caches = [gpu_cache(gpu, model, wishes.kv_bytes) for gpu in wishes.gpus]
        if wishes.gpus:  # the host holds only the processes
            wishes = replace(wishes, kv_bytes=None)
            model = replace(model, weights=0, kv_minimum=0, kv_one_context=0, kv_plenty=0)
        self._model, self._work = model, None if self._has_one_team else model.work
        kernels = self._work.instruction_set if self._work else "auto"
        self._hardware = Hardware(topology, wishes.rates, kernels)
        self._memory = MemoryPlanner(topology, limits, wishes, model, self._hardware)
        self._check_counts()

    def plan(self) -> Plan:
        reserved = self._reserve_for_controller()
        domains = splitting.find_domains(core for core in self._cores if core is not reserved)
        workers, speed = self._fit(domains)
        if gpus := self._wishes.gpus:
            workers = tuple(
                replace(worker, gpu=gpu.uuid, gpu_cache=cache)
                for worker, gpu, cache in zip(workers, gpus, self._gpu_caches, strict=True)
            )

        workers = add_spills(workers, self._topology, self._limits, self._wishes, self._model)
        for spill in {worker.spill: None for worker in workers if worker.spill}:
            self._reasons.append(
                f"blocks that leave a KV cache go to {format_size(spill.size)} on "
                f"node {format_list(spill.nodes)}"
            )
        allowed, used = _cpus_of(self._cores), set(chain(*(worker.cpus for worker in workers)))
        idle = set(allowed) - used
        if idle and not self._thread_limit:
            self._reasons.append(f"the controller has CPUs {format_list(idle)} to itself")
            allowed = tuple(sorted(idle))
        self._explain_teams(workers)
        self._explain_memory(workers)
        if speed:
            source = self._hardware.source(chain(*(worker.memory_nodes for worker in workers)))
            self._reasons.append(f"the estimates take bandwidth from {source}")
        warnings = self._topology.warnings
        if holders := describe_holders(self._limits.claimed, used):
            warnings += (
                f"{holders}; both servers will be slow, so give each its own with --cores",
            )
        reasons, others = tuple(self._reasons), tuple(self._alternatives)
        return Plan(workers, allowed, reasons, warnings, self._model.controller, speed, others)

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
        workers, size, teams = (
            self._wishes.workers,
            self._wishes.cores_per_worker,
            self._wishes.teams,
        )
        if any(count is not None and count < 1 for count in (workers, size, teams)):
            raise PlacementError(
                "--workers, --cores-per-worker and --tensor-parallel-size must be at least 1"
            )
        if size and teams and teams > size:
            raise PlacementError(
                f"--tensor-parallel-size {teams} is more than --cores-per-worker {size}: "
                "each team needs a core"
            )
        needed = (workers or 1) * (size or teams or 1)
        asked = f"cannot start {counted(workers or 1, 'worker')}"
        asked += f" of {counted(size, 'core')}" if size else ""
        asked += f" with --tensor-parallel-size {teams}" if teams and not size else ""
        if needed > len(self._cores):
            raise PlacementError(
                f"{asked} on {counted(len(self._cores), 'core')} "
                f"(CPUs {format_list(_cpus_of(self._cores))}): "
                f"{'teams' if teams else 'workers'} never share a core"
            )
        if (quota := self._limits.cpu_quota) and needed > (self._thread_limit or needed):
            raise PlacementError(f"{asked}: {quota.source} allows {quota.value:g} CPUs")

    def _reserve_for_controller(self) -> Core | None:
        spare = len(self._cores) - (self._wishes.workers or 1) * (self._wishes.teams or 1)
        if len(self._cores) < _LARGE_HOST_CORES or not spare:
            return None
        if self._thread_limit or self._wishes.cores_per_worker or self._wishes.cores:
            return None
        domains = splitting.find_domains(self._cores)
        return max(domains, key=lambda domain: (domain[0].speed_class, len(domain)))[-1]

    def _fit(self, domains: list[Group]) -> tuple[_Workers, Estimate | None]:
        most, groups_for = self._choices(domains)
        wishes = self._wishes
        is_open = not (wishes.workers or wishes.cores_per_worker or wishes.teams)

        def lacks_cores(count: int) -> bool:
            return min(map(len, groups_for(count))) < (wishes.teams or 1)

        def overflows(count: int) -> bool:
            try:
                self._place(groups_for(count), go_far=False)
            except DoesNotFit:
                return True
            return False

        if is_open and not self._work and wishes.optimize == "latency":
            most = 1
        while not wishes.workers and most > 1 and lacks_cores(most):
            most -= 1
        count = most
        if not wishes.workers and overflows(most):
            count = max(1, bisect_left(range(1, most), True, key=overflows))
        layouts = [self._place(groups_for(count), go_far := overflows(count))]
        if count < most:
            self._alternatives.append(Alternative(most, 0, None, "so many copies do not fit"))
        if is_open and self._work:
            others = list(map(groups_for, self._other_counts(most, count)))
            # Under a quota, its few threads may yet do better with the memory of all nodes.
            fast = [
                core for core in chain(*domains) if core.speed_class == domains[0][0].speed_class
            ]
            others += [[fast]] if len(fast) > len(groups_for(1)[0]) else []
            for groups in others:
                with contextlib.suppress(DoesNotFit):
                    layouts.append(self._place(groups, go_far=False))
        workers, speed = self._choose(layouts, self._work) if self._work else (layouts[0], None)
        if count < most and workers is layouts[0]:
            self._reasons.append(
                f"{counted(count, 'worker')}, not {most}: more copies of the model do not fit"
            )
        elif is_open:
            self._explain_count(workers)
        if go_far and workers is layouts[0]:
            self._reasons.append("memory spills to farther nodes: the nearest are too small")
        return workers, speed

    def _other_counts(self, domains: int, fitting: int) -> list[int]:
        """The numbers of workers, besides the most that fit, that divide the machine evenly."""
        sockets = len({core.package for core in self._cores})
        counts = [n for n in range(fitting - 1, 0, -1) if domains % n == 0 or n == sockets]
        if self._wishes.optimize == "throughput" and fitting == domains:
            threads = self._thread_limit or len(self._cores)
            counts += [n for n in (2 * domains, 4 * domains) if n * _LEAST_PIECE <= threads]
        return counts

    def _choose(self, layouts: list[_Workers], work: StepWork) -> tuple[_Workers, Estimate]:
        hardware, nodes = self._hardware, self._topology.nodes
        load = max(sum(worker.threads for worker in workers) for workers in layouts)

        def weighed(workers: _Workers) -> Layout:
            sockets = (len({core.package for core in hardware.cores(w.cpus)}) for w in workers)
            extents = chain(*(worker.weights + worker.cache for worker in workers))
            kinds = {nodes[node].kind for extent in extents for node in extent.nodes}
            speed = estimate(hardware, work, workers, load)
            return Layout(workers, speed, max(sockets) > 1, kinds == {"hbm"})

        candidates = [weighed(workers) for workers in sorted(layouts, key=len, reverse=True)]
        chosen, others = choose(candidates, self._wishes.optimize, self._model.kv_one_context)
        self._alternatives += others
        return chosen.workers, chosen.estimate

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
        most = workers or len(domains)
        if not workers and (teams := self._wishes.teams):
            speeds = [domain[0].speed_class for domain in domains]
            most = sum(max(1, speeds.count(speed) // teams) for speed in set(speeds))
            most = min(most, (self._thread_limit or len(self._cores)) // teams)
        elif workers:
            how = (
                "neighbouring nodes are joined"
                if workers < len(domains)
                else "cut along nodes and L3 caches"
            )
            self._reasons.append(f"{counted(workers, 'worker')}, as --workers asks: {how}")
        merged = splitting.merge(domains, self._topology)
        return most, lambda n: merged.get(n) or splitting.split(domains, n)

    def _free_memory(self, domain: Group) -> int:
        return 0 if domain[0].node is None else self._topology.nodes[domain[0].node].free

    def _fewest_domains(self, domains: list[Group], threads: int) -> list[Group]:
        """A few threads do best together. The emptiest nodes come first, so neighbours spread."""
        count = 1
        while count < threads and sum(map(len, domains[:count])) <= threads:
            count += 1
        return domains[: max(count, (self._wishes.workers or 1) * (self._wishes.teams or 1))]

    def _place(self, groups: list[Group], go_far: bool) -> _Workers:
        if not self._wishes.gpus:
            groups = sorted(groups, key=_cpus_of)
        sizes, teams = [len(group) for group in groups], self._wishes.teams or 1
        if min(sizes) < teams:
            raise PlacementError(
                f"--tensor-parallel-size {teams} needs a core for each team, but the worker on "
                f"CPUs {format_list(_cpus_of(min(groups, key=len)))} has {min(sizes)}"
            )
        in_all = min(self._thread_limit or sum(sizes), sum(sizes))
        threads = splitting.apportion(in_all, sizes, least=teams)
        return self._memory.fit(list(map(self._teams, groups, threads)), go_far)

    def _teams(self, cores: Group, threads: int) -> list[ThreadCpus]:
        nodes = 1 if self._has_one_team else len(splitting.find_domains(cores))
        count = self._wishes.teams or min(nodes, threads)
        teams = splitting.into_teams(cores, count, self._topology)
        if not self._thread_limit:
            return [tuple(core.cpus for core in team) for team in teams]
        shares = splitting.apportion(threads, [len(team) for team in teams])
        return [(_cpus_of(team),) * share for team, share in zip(teams, shares, strict=True)]

    def _explain_count(self, workers: _Workers) -> None:
        cores = [self._hardware.cores(worker.cpus) for worker in workers]
        why = f"the best for --optimize {self._wishes.optimize}"
        if len(splitting.find_domains(chain(*cores))) == len(workers):
            is_hybrid = len({core.speed_class for core in chain(*cores)}) > 1
            why = "one for each NUMA node in use" + ", with fast and slow cores apart" * is_hybrid
        self._reasons.append(f"{counted(len(workers), 'worker')}: {why}")

    def _explain_teams(self, workers: _Workers) -> None:
        if teams := self._wishes.teams:
            self._reasons.append(
                f"{counted(teams, 'team')} a worker, as --tensor-parallel-size asks"
            )
        elif any(len(worker.teams) > 1 for worker in workers):
            self._reasons.append(
                "a worker has a team on each of its nodes, for a share of the model"
            )

    def _explain_memory(self, workers: _Workers) -> None:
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
            home = {core.node for core in self._hardware.cores(worker.cpus)}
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
