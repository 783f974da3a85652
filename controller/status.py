"""The server's state, as the Status call, /status and /metrics report it."""

import paddock
from paddock.controller.deployment import Deployment
from paddock.controller.fleet.router import Router
from paddock.controller.fleet.worker import Worker
from paddock.controller.metrics import Metrics
from paddock.proto import inference_pb2 as api


class StatusReporter:
    def __init__(self, deployment: Deployment, router: Router, metrics: Metrics) -> None:
        self._deployment = deployment
        self._router = router
        self._metrics = metrics
        self._version = paddock.__version__

    def is_ready(self) -> bool:
        return self._router.can_serve

    def status(self) -> api.StatusResponse:
        deployment = self._deployment
        return api.StatusResponse(
            model=deployment.model_name,
            ready=self.is_ready(),
            version=self._version,
            backend=deployment.settings.backend,
            weights=deployment.weights,
            kv_cache_dtype=deployment.settings.kv_format,
            max_model_len=deployment.max_model_len,
            queued=self._router.queued,
            workers=map(_describe, self._router.workers),
        )

    def fresh_metrics(self) -> Metrics:
        """Gauges are set when they are scraped, and cost a step nothing."""
        metrics = self._metrics
        for worker in self.status().workers:
            metrics.worker_ready.labels(worker.id).set(worker.state == "ready")
            metrics.sequences.labels(worker.id, "running").set(worker.running)
            metrics.sequences.labels(worker.id, "waiting").set(worker.waiting)
            metrics.kv_blocks.labels(worker.id, "used").set(worker.kv_cache.used_blocks)
            metrics.kv_blocks.labels(worker.id, "cached").set(worker.kv_cache.cached_blocks)
            metrics.kv_blocks.labels(worker.id, "free").set(worker.kv_cache.free_blocks)
        return metrics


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
