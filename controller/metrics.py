"""The Prometheus series. Their names are public."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._labelled_gauges: list[Gauge] = []

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"paddock_{name}", meaning, labels, registry=self.registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            made = Gauge(f"paddock_{name}", meaning, labels, registry=self.registry)
            self._labelled_gauges += [made] if labels else []
            return made

        self.requests = counter("requests", "Accepted requests that have ended.", "outcome")
        for outcome in ("completed", "cancelled", "failed"):
            self.requests.labels(outcome)
        self.prompt_tokens = counter("prompt_tokens", "Tokens in prompts that were processed.")
        self.generated_tokens = counter("generated_tokens", "Tokens sent to clients.")
        self.failovers = counter("failovers", "Sequences replayed because their worker was lost.")
        self.time_to_first_token = Histogram(
            "paddock_time_to_first_token_seconds",
            "From accepting a request to its first token.",
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.restarts = counter("worker_restarts", "Times that a worker was restarted.", "worker")
        self.preemptions = counter(
            "preemptions", "Sequences that gave up their KV blocks, to be recomputed.", "worker"
        )
        self.worker_ready = gauge("worker_ready", "1 if the worker can serve.", "worker")
        self.sequences = gauge("sequences", "Sequences in a worker's engine.", "worker", "state")
        self.kv_blocks = gauge("kv_blocks", "Blocks in a worker's KV cache.", "worker", "state")
        self.threads = gauge("worker_threads", "A worker's compute threads.", "worker")
        self.cpus = gauge("worker_cpus", "CPUs in a worker's plan or real mask.", "worker", "kind")
        self.memory = gauge("worker_memory_bytes", "Resident on a NUMA node.", "worker", "node")
        self.throttled = gauge("cpu_throttled_seconds", "Time that CPU quotas have withheld.")

    def clear_gauges(self) -> None:
        """Forgets workers that a new plan has retired."""
        for gauge in self._labelled_gauges:
            gauge.clear()
