"""The measurements. Each pins its process and sets its memory policy, so it needs its own."""

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from paddock.affinity import Placement, apply_placement
from paddock.affinity.machine.mempolicy import prefer_nodes
from paddock.affinity.observing import observe
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.contract.sampling import SamplingParams
from paddock.doctor.bandwidth import fastest_reader
from paddock.doctor.random_models import random_backend
from paddock.models.graph.measure import products
from paddock.worker import _kernels
from paddock.worker._kernels import Runtime, Sampling
from paddock.worker.backends.interface import Segment
from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.teams import start_runtime

FORMATS = "f32", "f16", "bf16", "int8", "int4"
# With less of its buffer on a node, a figure is not that node's.
_LEAST_ON_NODE = 0.95
_PRODUCT_ROWS, _BARRIERS = 256, 1000


class StepSeconds(NamedTuple):
    prefill: float  # of a whole token budget
    stream: float
    batch: float


def is_policy_denied(node: int) -> bool:
    try:
        prefer_nodes([node])
    except PermissionError:
        return True
    return False


def read_node(placement: Placement, isa: str, node: int, size: int, seconds: float) -> float:
    """Bytes a second."""
    with contextlib.suppress(OSError):  # first touch may do as well
        prefer_nodes([node])
    runtime, before = _start(placement, isa), observe(os.getpid()).bytes_by_node
    read = fastest_reader(runtime, size, rounds=2)
    gained = {n: now - before.get(n, 0) for n, now in observe(os.getpid()).bytes_by_node.items()}
    if gained and (share := gained.get(node, 0) / sum(gained.values())) < _LEAST_ON_NODE:
        raise PaddockError(f"Linux put {max(0, share):.0%} of the buffer on node {node}")
    return _median(read, seconds)


def time_barrier(placement: Placement, isa: str) -> float:
    return _kernels.time_barrier(_start(placement, isa), _BARRIERS)


def time_products(
    placement: Placement, isa: str, shapes: Mapping[str, Any], seconds: float
) -> dict[str, float]:
    """Multiply-adds a second, by format. Short prompts leave attention almost nothing to do."""
    base = EngineConfig(max_model_len=16, max_num_batched_tokens=_PRODUCT_ROWS)
    segments = [Segment(0, 16, [[page]]) for page in range(_PRODUCT_ROWS // 16)]
    tokens = [row % shapes["vocab_size"] for row in range(_PRODUCT_ROWS)]

    def rate(form: str) -> float:
        config = replace(base, weights=form, blocks=len(segments))
        backend = random_backend(shapes, config, _start(placement, isa))
        step = _time(lambda: backend.forward(tokens, segments), seconds)
        return _PRODUCT_ROWS * products(backend.graph.body) / step

    return {form: rate(form) for form in FORMATS}


def time_steps(
    placement: Placement,
    shapes: Mapping[str, Any],
    config: EngineConfig,
    context: int,
    batch: int,
    seconds: float,
) -> StepSeconds:
    runtime = _start(placement, config.instruction_set)
    backend, chance = random_backend(shapes, config, runtime), np.random.default_rng(0)
    store, greedy = backend.store, (Sampling(SamplingParams(0)), 0.0, -1, -1, None)
    cache, budget = BlockManager(store.spec, config, store.stripes), config.max_num_batched_tokens
    prompt, *tables = (
        cache.allocate([], tokens // config.block_size) for tokens in [budget, *[context] * batch]
    )

    def forward(segments: list[Segment]) -> None:
        # New tokens each time, or the same experts would stay in the cache.
        rows = sum(segment.tokens for segment in segments)
        backend.forward(chance.integers(shapes["vocab_size"], size=rows).tolist(), segments)

    def time_decode(streams: int) -> float:
        segments = [Segment(context - 1, 1, [table]) for table in tables[:streams]]

        def step() -> None:
            forward(segments)
            runtime.sample(backend.logits(list(range(streams))), [greedy] * streams)

        return _time(step, seconds)

    prefill = _time(lambda: forward([Segment(0, budget, [prompt])]), seconds)
    # Pages that were never written would all be Linux's one page of zeros.
    for page in itertools.chain(*tables):
        store.entry(False, page)[0][...] = store.entry(False, prompt[0])[0]
    return StepSeconds(prefill, time_decode(1), time_decode(batch))


def _start(placement: Placement, isa: str) -> Runtime:
    apply_placement(placement)
    return start_runtime(isa, placement)


def _time(work: Callable[[], object], seconds: float) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return _median(once, seconds)


def _median(measure: Callable[[], float], seconds: float) -> float:
    """Over so many seconds. The first turn warms up, unless it takes them all."""
    end, values = time.monotonic() + seconds, [measure()]
    while time.monotonic() < end:
        values.append(measure())
    return statistics.median(values[1:] or values)
