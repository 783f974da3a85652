"""Builds an engine from a checkpoint."""

from collections.abc import Callable
from pathlib import Path

from paddock.affinity import Placement
from paddock.checkpoint import Checkpoint
from paddock.checkpoint.sizes import parameter_count, state_slots
from paddock.errors import PaddockError
from paddock.proto import worker_pb2 as pb
from paddock.worker._kernels import Runtime
from paddock.worker.engine.engine import Engine
from paddock.worker.engine.sampler import Sampler
from paddock.worker.models import FAMILIES
from paddock.worker.ops.interface import Backend
from paddock.worker.ops.native import NativeBackend, NativeOps
from paddock.worker.ops.stored import WeightReader


def load_engine(
    load: pb.Load,
    placement: Placement,
    report: Callable[[float], None] = lambda _: None,
) -> Engine:
    """The calling thread becomes the first compute thread, and must be the one that steps."""
    checkpoint = Checkpoint.open(Path(load.model_path))
    config = checkpoint.config
    family = FAMILIES[config.family]
    as_stored = checkpoint.tensors.is_quantized and load.weights == config.stored_format
    reader = WeightReader(parameter_count(config), report, as_stored)
    native, thread_cpus = load.backend == "native", placement.thread_cpus
    try:
        runtime = Runtime(load.instruction_set, thread_cpus if native else [[]])
        runtime.pin_caller()
    except (ValueError, RuntimeError) as error:
        raise PaddockError(str(error)) from None

    backend: Backend
    if native:
        if placement.leaves_home:
            weights, cache = (
                [(e.nodes, e.size) for e in part] for part in (placement.weights, placement.cache)
            )
            runtime.place(weights, cache)
        ops = NativeOps(runtime, reader, load, state_slots(config, load.blocks * load.block_size))
        backend = NativeBackend(ops, family(checkpoint, ops, load.max_model_len), load.token_budget)
    else:
        from paddock.worker.ops.reference import TorchBackend, TorchOps

        torch_ops = TorchOps(reader, load, len(thread_cpus))
        backend = TorchBackend(torch_ops, family(checkpoint, torch_ops, load.max_model_len))
    return Engine(backend, Sampler(runtime), load, checkpoint)
