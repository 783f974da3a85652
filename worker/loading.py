"""Builds an engine from a checkpoint."""

import gc
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec

from paddock.affinity import Placement
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.contract.supervision import ModelAddress
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.content import ATTEMPTS, keeps_changing
from paddock.models.files.handover import receive
from paddock.models.graph.measure import parameters, products
from paddock.worker.backends.interface import Backend, Segment
from paddock.worker.backends.native import NativeBackend
from paddock.worker.backends.weights import WeightReader
from paddock.worker.cache.tiers.opening import open_tiers
from paddock.worker.engine.engine import Engine
from paddock.worker.engine.sampler import Sampler
from paddock.worker.engine.speculation.draft_model import DraftModel
from paddock.worker.teams import start_runtime


def load_engine(
    config: EngineConfig,
    addresses: Sequence[ModelAddress],
    placement: Placement,
    report: Callable[[float], None] = lambda _: None,
    warn: Callable[[str], None] = warnings.warn,
) -> Engine:
    """The second model, if any, drafts.

    The calling thread becomes the first compute thread, and must be the one that steps.
    """
    cpus = placement.cpus
    models = [receive(address, digest, cpus) for address, digest in addresses]
    for _ in range(ATTEMPTS):
        try:
            engine = _build(config, placement, report, warn, *models)
        except PaddockError:
            _verify(models, cpus)  # an overwrite would be the cause
            raise
        if not (touched := [file for one in models for file in one.content.touched()]):
            return engine
        # Even if the files are right now, they may not have been as they were read.
        del engine
        gc.collect()
        _verify(models, cpus)
    raise keeps_changing(touched[0])


def _verify(models: Sequence[Checkpoint], cpus: Sequence[int]) -> None:
    for model in models:
        model.content.verify(cpus)


def _build(
    config: EngineConfig,
    placement: Placement,
    report: Callable[[float], None],
    warn: Callable[[str], None],
    served: Checkpoint,
    draft: Checkpoint | None = None,
) -> Engine:
    native = not config.uses_torch
    try:
        threads = placement if native else Placement.of_threads([()])
        runtime = start_runtime(config.instruction_set, threads)
    except (ValueError, RuntimeError) as error:
        raise PaddockError(str(error)) from None
    for warning in runtime.warnings:
        warn(warning)

    def lower(model: Checkpoint, config: EngineConfig, report: Callable[[float], None]) -> Backend:
        graph = model.graph_in(config.weights, config.draft_head and not draft)
        reader = WeightReader(model.tensors, parameters(graph), report)
        if native:
            return NativeBackend(graph, reader, config, runtime)
        if find_spec("torch") is None:
            raise PaddockError("this worker needs PyTorch, which is not installed")
        from paddock.worker.backends.twin.backend import TorchBackend

        try:
            return TorchBackend(graph, reader, config, placement.threads)
        except RuntimeError as error:
            raise MemoryError if type(error).__name__ == "OutOfMemoryError" else error from None

    backend, sampler, draft_model = lower(served, config, report), Sampler(runtime), None
    if draft:
        own = replace(
            config,
            weights=config.draft_weights(draft.stored_format),
            max_model_len=min(config.max_model_len, draft.context_length),
        )
        drafter = lower(draft, own, lambda _: None)
        draft_model = DraftModel(
            drafter,
            sampler,
            own,
            draft.config.vocab_size,
            statistics.median(_time_step(drafter) / _time_step(backend) for _ in range(3)),
            products(draft.graph.body, draft.graph.features)
            / products(served.graph.body, served.graph.features),
        )
    tiers = []
    if isinstance(backend, NativeBackend):
        tiers = open_tiers(config, placement, backend, lambda: served.digest, warn)
    readers = min(placement.threads, backend.store.spec.most_readers)
    return Engine(backend, sampler, config, served, draft_model, tiers, readers)


def _time_step(backend: Backend) -> float:
    """Before any sequence has the first page, or the first slot of state."""
    started = time.perf_counter()
    backend.forward([0], [Segment(0, 1, [[0] for _ in backend.store.spec.windows], state=0)])
    backend.logits([0])
    return time.perf_counter() - started
