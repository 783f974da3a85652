"""The server's state, as the Status call, /status and /metrics report it."""

import asyncio
from pathlib import Path

import paddock
from paddock.affinity.cgroups import Cgroups
from paddock.affinity.observing import observe
from paddock.controller.deployment import Deployment
from paddock.controller.fleet.router import Router
from paddock.controller.fleet.worker import Worker
from paddock.controller.metrics import Metrics
from paddock.proto import inference_pb2 as api


class StatusReporter:
    def __init__(self, deployment: Deployment, router: Router, metrics: Metrics) -> None:
        self._router = router
        self._metrics = metrics
        self._constants = api.StatusResponse(
            model=deployment.model_name,
            version=paddock.__version__,
            backend=deployment.settings.backend,
            weights=deployment.weights,
            kv_cache_dtype=deployment.settings.kv_format,
            max_model_len=deployment.max_model_len,
        )

    def is_ready(self) -> bool:
        return self._router.can_serve

    async def status(self) -> api.StatusResponse:
        status = api.StatusResponse(
            ready=self.is_ready(),
            queued=self._router.queued,
            workers=map(_describe, self._router.workers),
        )
        status.MergeFrom(self._constants)
        await asyncio.to_thread(_add_the_kernels_view, status)
        return status

    async def fresh_metrics(self) -> Metrics:
        """Gauges are set when they are scraped, and cost a step nothing."""
        status, metrics = await self.status(), self._metrics
        metrics.clear_gauges()
        metrics.throttled.set(status.cpu_throttled_seconds)
        for worker in status.workers:
            metrics.worker_ready.labels(worker.id).set(worker.state == "ready")
            metrics.sequences.labels(worker.id, "running").set(worker.running)
            metrics.sequences.labels(worker.id, "waiting").set(worker.waiting)
            metrics.kv_blocks.labels(worker.id, "used").set(worker.kv_cache.used_blocks)
            metrics.kv_blocks.labels(worker.id, "cached").set(worker.kv_cache.cached_blocks)
            metrics.kv_blocks.labels(worker.id, "free").set(worker.kv_cache.free_blocks)
            metrics.threads.labels(worker.id).set(worker.threads)
            metrics.cpus.labels(worker.id, "planned").set(len(worker.cpus))
            metrics.cpus.labels(worker.id, "actual").set(len(worker.actual_cpus))
            stray = set(worker.actual_cpus).difference(worker.cpus)
            metrics.cpus.labels(worker.id, "outside_plan").set(len(stray))
            for share in worker.resident_memory:
                metrics.memory.labels(worker.id, share.node).set(share.bytes)
        return metrics


def _add_the_kernels_view(status: api.StatusResponse) -> None:
    status.cpu_throttled_seconds = Cgroups(Path("/")).throttled_seconds()
    for worker in status.workers:
        seen = observe(worker.pid)
        worker.actual_cpus.extend(sorted(seen.cpus))
        for node, size in seen.bytes_by_node.items():
            worker.resident_memory.add(node=node, bytes=size)


def _describe(worker: Worker) -> api.WorkerStatus:
    room, load = worker.room, worker.load
    return api.WorkerStatus(
        id=worker.id,
        pid=worker.pid,
        state=worker.state,
        cpus=worker.placement.cpus,
        threads=worker.placement.threads,
        memory_nodes=worker.placement.memory_nodes,
        instruction_set=worker.instruction_set,
        restarts=worker.restarts,
        running=room.running,
        waiting=room.waiting,
        kv_cache=api.KvCacheStatus(
            block_size=load.block_size,
            total_blocks=load.blocks,
            used_blocks=room.used_blocks,
            cached_blocks=load.blocks - room.used_blocks - room.free_blocks,
            free_blocks=room.free_blocks,
        ),
    )
