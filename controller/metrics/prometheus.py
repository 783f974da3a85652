"""The Prometheus series. Their names are public."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, disable_created_metrics
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_GAP_SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 10)


class Times:
    """A histogram that takes many equal values at once, as a step's streams have."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = (*bounds, float("inf"))
        self._counts = [0] * len(self._bounds)
        self.sum = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += count
        self.sum += seconds * count

    def buckets(self) -> list[tuple[str, int]]:
        return list(zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True))


class _TimesByModel(Collector):
    def __init__(self, name: str, meaning: str, bounds: tuple[float, ...]) -> None:
        self._name, self._meaning = name, meaning
        self.of = defaultdict[str, Times](lambda: Times(bounds))

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=["model"])
        for model, times in self.of.items():
            family.add_metric([model], times.buckets(), times.sum)
        yield family


class ModelMetrics:
    """The series of one name, which its versions share."""

    def __init__(self, metrics: "Metrics", name: str) -> None:
        self._metrics, outcomes = metrics, ("completed", "cancelled", "failed")
        self.requests = {one: metrics.requests.labels(name, one) for one in outcomes}
        self.prompt_tokens = metrics.prompt_tokens.labels(name)
        self.generated_tokens = metrics.generated_tokens.labels(name)
        self.failovers, self.rejected = (
            metrics.failovers.labels(name),
            metrics.rejected.labels(name),
        )
        self.time_to_first_token = metrics.time_to_first_token.of[name]
        self.token_gap, self.queue_time = metrics.token_gap.of[name], metrics.queue_time.of[name]
        self.duration = metrics.duration.of[name]

    def named(self, name: str) -> "ModelMetrics":
        return ModelMetrics(self._metrics, name)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        # What is counted for every token is only brought up to date for a scrape.
        self.before_scrape: list[Callable[[], None]] = []
        self._labelled_gauges: list[Gauge] = []
        self._worker_counters: list[Counter] = []

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            made = Counter(f"paddock_{name}", meaning, labels, registry=self.registry)
            self._worker_counters += [made] if "worker" in labels else []
            return made

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            made = Gauge(f"paddock_{name}", meaning, labels, registry=self.registry)
            self._labelled_gauges += [made] if labels else []
            return made

        def times(name: str, meaning: str, bounds: tuple[float, ...] = _SECONDS) -> _TimesByModel:
            self.registry.register(
                made := _TimesByModel(f"paddock_{name}_seconds", meaning, bounds)
            )
            return made

        self.requests = counter(
            "requests", "Accepted requests that have ended.", "model", "outcome"
        )
        self.prompt_tokens = counter("prompt_tokens", "Tokens in processed prompts.", "model")
        self.generated_tokens = counter("generated_tokens", "Tokens sent to clients.", "model")
        self.failovers = counter("failovers", "Sequences replayed for a lost worker.", "model")
        self.rejected = counter("rejected_requests", "Requests that met a full queue.", "model")
        self.key_requests = counter("key_requests", "Accepted requests.", "key", "model")
        self.key_tokens = counter("key_tokens", "Prompt and generated.", "key", "model", "kind")
        self.refused = counter("refused_requests", "Requests refused for any reason.", "reason")
        self.request_memory = gauge("request_memory_bytes", "What is charged to --request-memory.")
        self.time_to_first_token = times(
            "time_to_first_token", "From accepting a request to its first token."
        )
        self.token_gap = times("token_gap", "Between two tokens of a sequence.", _GAP_SECONDS)
        self.queue_time = times("queue_time", "From accepting a sequence to its joining a batch.")
        self.duration = times("request_duration", "From accepting a request to completing it.")
        self.queued = gauge("queued_sequences", "Sequences that wait in the controller.", "model")
        self.model_ready = gauge("model_ready", "1 if it can serve, or load on demand.", "model")
        self.restarts = counter("worker_restarts", "Times that a worker was restarted.", "worker")
        self.preemptions = counter(
            "preemptions", "Sequences that gave up their KV blocks, to be recomputed.", "worker"
        )
        self.drafted = counter("draft_tokens", "Guessed tokens that were checked.", "worker")
        self.accepted = counter("accepted_draft_tokens", "Of those, the right ones.", "worker")
        self.worker_ready = gauge("worker_ready", "1 if the worker can serve.", "worker")
        self.worker_info = gauge(
            "worker_info", "Always 1.", "worker", "host", "instruction_set", "model"
        )
        self.sequences = gauge("sequences", "Sequences in a worker's engine.", "worker", "state")
        self.kv_blocks = gauge("kv_blocks", "Blocks in a worker's KV cache.", "worker", "state")
        self.threads = gauge("worker_threads", "A worker's compute threads.", "worker")
        self.cpus = gauge("worker_cpus", "CPUs in a worker's plan or real mask.", "worker", "kind")
        self.memory = gauge("worker_memory_bytes", "Resident on a NUMA node.", "worker", "node")
        self.throttled = gauge("cpu_throttled_seconds", "Time that CPU quotas have withheld.")

        place = "worker", "node"
        self.worker_generated = counter("worker_generated_tokens", "Tokens generated.", *place)
        self.worker_prompt = counter("worker_prompt_tokens", "Tokens in its prompts.", *place)
        self.prefix_hits = counter("prefix_hit_tokens", "Of those, taken from the cache.", *place)
        self.restored = counter("restored_tokens", "Read from a tier or another worker.", *place)
        self.kv_usage = gauge("kv_usage_ratio", "The share of KV blocks in use.", *place)
        self.kv_waste = gauge("kv_waste_ratio", "The share of used blocks that is empty.", *place)
        self.token_seconds = gauge("worker_token_seconds", "Its time for a prompt's token.", *place)

        # Kubernetes inference gateways look for these names.
        self.gateway_waiting, self.gateway_running, self.gateway_kv_usage = (
            Gauge(f"vllm:{name}", meaning, ["model_name"], registry=self.registry)
            for name, meaning in [
                ("num_requests_waiting", "Sequences that wait, anywhere in the server."),
                ("num_requests_running", "Sequences in the workers' batches."),
                ("kv_cache_usage_perc", "The share of all KV blocks in use, from 0 to 1."),
            ]
        )
        self.gateway_adapters = Gauge(
            "vllm:lora_requests_info",
            "The time of the scrape. Its labels list the adapters that have requests.",
            ["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
            registry=self.registry,
        )
        self._labelled_gauges += self.gateway_waiting, self.gateway_running, self.gateway_kv_usage
        self._labelled_gauges.append(self.gateway_adapters)

    def forget_worker(self, worker_id: int) -> None:
        """Hosts come and go, and their workers' ids are never used again."""
        for counter in self._worker_counters:
            counter.remove_by_labels({"worker": str(worker_id)})

    def clear_gauges(self) -> None:
        """Forgets workers that a new plan has retired."""
        for gauge in self._labelled_gauges:
            gauge.clear()
