"""The server's state, as the Status call, /status and /metrics report it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

from prometheus_client import Counter

import paddock
from paddock.affinity.machine.cgroups import Cgroups
from paddock.controller.fleet.host import Host
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.routing.job import Job
from paddock.controller.routing.worker import Worker
from paddock.controller.served_model import ModelRegistry, ServedModel
from paddock.proto import inference_pb2 as api

# Gateways scrape many times a second, and a walk over a worker's pages is not free.
_KERNELS_VIEW_SECONDS = 1.0


class StatusReporter:
    def __init__(self, models: ModelRegistry, metrics: Metrics) -> None:
        self.is_draining = False
        self.hosts: Callable[[], Iterable[api.HostStatus]] = list
        self.observers: list[Callable[[], None]] = []
        self._models, self._metrics = models, metrics
        self._observed, self._observed_at = api.StatusResponse(), 0.0
        self._counted = WeakKeyDictionary[Counter, int]()

    def is_ready(self) -> bool:
        """One model's failure must not take the others out of a load balancer."""
        return any(model.is_ready for model in self._models) and not self.is_draining

    def notify(self) -> None:
        """Readiness may have changed."""
        for observer in self.observers:
            observer()

    async def status(self) -> api.StatusResponse:
        """Our own view, and that of each host's kernel."""
        status, by_host = self.own_view(), defaultdict[Host, list[api.WorkerStatus]](list)
        for worker, described in zip(self._workers(), status.workers, strict=True):
            if worker.host:
                by_host[worker.host].append(described)
        await asyncio.gather(*(_add_the_kernels_view(*pair) for pair in by_host.items()))
        status.hosts.extend(self.hosts())
        status.cpu_throttled_seconds = await asyncio.to_thread(_throttled_seconds)
        return status

    async def fresh_metrics(self) -> Metrics:
        """Gauges are set when they are scraped, and cost a step nothing."""
        if time.monotonic() - self._observed_at > _KERNELS_VIEW_SECONDS:
            self._observed, self._observed_at = await self.status(), time.monotonic()
        status, metrics = self.own_view(), self._metrics
        metrics.clear_gauges()
        for catch_up in metrics.before_scrape:
            catch_up()
        metrics.throttled.set(self._observed.cpu_throttled_seconds)
        for worker in status.workers:
            self._export(worker)
        for worker in self._observed.workers:
            stray = set(worker.actual_cpus).difference(worker.cpus)
            metrics.cpus.labels(worker.id, "actual").set(len(worker.actual_cpus))
            metrics.cpus.labels(worker.id, "outside_plan").set(len(stray))
            for share in worker.resident_memory:
                metrics.memory.labels(worker.id, share.node).set(share.bytes)

        for model in self._models:
            self._export_model(model, [one for one in status.workers if one.model == model.name])
            if model.adapted:
                self._export_adapters(model)
        return metrics

    def own_view(self) -> api.StatusResponse:
        """The fields that describe one model are of the first."""
        status = api.StatusResponse(
            ready=self.is_ready(),
            draining=self.is_draining,
            version=paddock.__version__,
            queued=sum(model.router.queued for model in self._models.versions),
            workers=(_describe(*pair) for pair in self._workers().items()),
            models=map(self._describe_model, self._models.versions),
        )
        for first in status.models[:1]:
            status.model, status.model_digest = first.name, first.digest
            status.backend, status.weights = first.backend, first.weights
            status.kv_cache_dtype, status.max_model_len = first.kv_cache_dtype, first.max_model_len
        return status

    def _workers(self) -> dict[Worker, ServedModel]:
        found = {worker: one for one in self._models.versions for worker in one.router.workers}
        return dict(sorted(found.items(), key=lambda pair: pair[0].id))

    def _describe_model(self, model: ServedModel) -> api.ModelStatus:
        state = (
            "ready" if model.router.can_serve else "idle" if model.traffic.is_idle else "not ready"
        )
        return api.ModelStatus(
            name=model.name,
            state=self._models.unlisted.get(model, state),
            digest=model.digest,
            backend="torch" if model.config.uses_torch else "native",
            weights=model.config.weights,
            kv_cache_dtype=model.config.kv_format,
            max_model_len=model.config.max_model_len,
            queued=model.router.queued,
            adapters=model.adapted,
        )

    def _export_model(self, model: ServedModel, workers: list[api.WorkerStatus]) -> None:
        metrics, name, queued = self._metrics, model.name, model.router.queued
        running = sum(worker.running for worker in workers)
        sent = sum(len(worker.jobs) for worker in model.router.workers)
        caches = [worker.kv_cache for worker in workers if worker.state == "ready"]
        used, total = sum(c.used_blocks for c in caches), sum(c.total_blocks for c in caches)
        metrics.queued.labels(name).set(queued)
        metrics.model_ready.labels(name).set(model.is_ready)
        metrics.gateway_running.labels(name).set(running)
        metrics.gateway_waiting.labels(name).set(queued + max(0, sent - running))
        metrics.gateway_kv_usage.labels(name).set(
            used / total if total else 1 - model.traffic.is_idle
        )

    def _export_adapters(self, model: ServedModel) -> None:
        def names(jobs: Iterable[Job]) -> str:
            busy = {job.adapter.digest for job in jobs if job.adapter}
            adapters = ((name, one.inputs.adapter) for name, one in model.adapted.items())
            return ",".join(name for name, one in adapters if one and one.digest in busy)

        router = model.router
        running = names(job for worker in router.workers for job in worker.jobs.values())
        slots = model.config.max_loras * len(router.workers)
        self._metrics.gateway_adapters.labels(slots, running, names(router.waiting)).set(
            time.time()
        )

    def _export(self, worker: api.WorkerStatus) -> None:
        metrics, cache = self._metrics, worker.kv_cache
        metrics.worker_ready.labels(worker.id).set(worker.state == "ready")
        metrics.worker_info.labels(
            worker.id, worker.host, worker.instruction_set, worker.model
        ).set(1)
        metrics.sequences.labels(worker.id, "running").set(worker.running)
        metrics.sequences.labels(worker.id, "waiting").set(worker.waiting)
        metrics.kv_blocks.labels(worker.id, "used").set(cache.used_blocks)
        metrics.kv_blocks.labels(worker.id, "cached").set(cache.cached_blocks)
        metrics.kv_blocks.labels(worker.id, "free").set(cache.free_blocks)
        metrics.threads.labels(worker.id).set(worker.threads)
        metrics.cpus.labels(worker.id, "planned").set(len(worker.cpus))

        place = worker.id, ",".join(map(str, worker.memory_nodes))
        slots = cache.used_blocks * cache.block_size
        metrics.kv_usage.labels(*place).set(cache.used_blocks / cache.total_blocks)
        metrics.kv_waste.labels(*place).set(cache.empty_slots / slots if slots else 0)
        metrics.token_seconds.labels(*place).set(worker.token_seconds)
        for family, total in [
            (metrics.worker_generated, worker.generated_tokens),
            (metrics.worker_prompt, worker.prompt_tokens),
            (metrics.prefix_hits, worker.cached_tokens),
            (metrics.restored, worker.restored_tokens),
        ]:
            counter = family.labels(*place)
            counter.inc(total - self._counted.get(counter, 0))
            self._counted[counter] = total


def _throttled_seconds() -> float:
    return Cgroups(Path("/")).throttled_seconds()


async def _add_the_kernels_view(host: Host, workers: list[api.WorkerStatus]) -> None:
    whereabouts = await host.observe()
    for worker in workers:
        if not (seen := whereabouts.get(worker.pid)):
            continue
        worker.actual_cpus.extend(sorted(seen.cpus))
        for node, size in seen.bytes_by_node.items():
            worker.resident_memory.add(node=node, bytes=size)


def _describe(worker: Worker, model: ServedModel) -> api.WorkerStatus:
    stats, config = worker.stats, worker.config
    return api.WorkerStatus(
        id=worker.id,
        model=model.name,
        host=worker.host_name,
        pid=worker.pid,
        state="drained" if worker.is_drained and worker.state == "ready" else worker.state,
        cpus=worker.placement.cpus,
        threads=worker.placement.threads,
        memory_nodes=worker.placement.memory_nodes,
        teams=[
            api.TeamStatus(
                cpus=one.cpus, threads=one.threads, memory_nodes=one.memory_nodes, share=one.share
            )
            for one in worker.placement.teams
        ],
        instruction_set=worker.instruction_set,
        restarts=worker.restarts,
        running=stats.running,
        waiting=stats.waiting,
        generated_tokens=worker.generated_tokens,
        prompt_tokens=worker.prompt_tokens,
        cached_tokens=worker.cached_tokens,
        restored_tokens=worker.restored_tokens,
        token_seconds=worker.token_seconds,
        kv_cache=api.KvCacheStatus(
            block_size=config.block_size,
            total_blocks=config.blocks,
            used_blocks=stats.used_blocks,
            cached_blocks=config.blocks - stats.used_blocks - stats.free_blocks,
            free_blocks=stats.free_blocks,
            empty_slots=stats.empty_slots,
        ),
    )
