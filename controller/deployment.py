"""Fits a model to the machine: the plan, each worker's engine settings, and the context length."""

from dataclasses import dataclass, replace
from importlib.util import find_spec

from paddock.affinity import Limits, ModelSize, Placement, Plan, Topology, Wishes, plan
from paddock.affinity.claims import Claims
from paddock.affinity.notation import format_size
from paddock.checkpoint import Checkpoint, sizes
from paddock.checkpoint.config import ModelConfig
from paddock.controller.settings import Settings
from paddock.errors import PaddockError
from paddock.proto import worker_pb2 as pb

_PROCESS_BYTES = {"native": 128 << 20, "torch": 768 << 20}
# Unless the operator says otherwise, a cache holds at least this many tokens...
_LEAST_USEFUL_CONTEXT = 1024
# ...and at most this many full contexts.
_PLENTY_OF_CONTEXTS = 16
# A longer one needs so large a cache that the tables of its ropes no longer matter.
_LONGEST_LIKELY_CONTEXT = 1 << 18


@dataclass(frozen=True)
class Deployment:
    """What was found and decided at start."""

    settings: Settings
    checkpoint: Checkpoint
    topology: Topology
    limits: Limits
    size: ModelSize
    plan: Plan
    max_model_len: int
    notes: tuple[str, ...]

    @property
    def model_name(self) -> str:
        return self.settings.served_model_name or self.settings.model

    @property
    def weights(self) -> str:
        return self.settings.weights_for(self.checkpoint.tensors.main_format)

    @property
    def size_with_context(self) -> ModelSize:
        """Any later worker must hold the context that clients were promised."""
        least = _kv_bytes(self.settings, self.checkpoint.config, self.max_model_len)
        return replace(self.size, kv_minimum=least)

    def load_for(self, placement: Placement) -> pb.Load:
        settings = self.settings
        return pb.Load(
            model_path=str(self.checkpoint.folder),
            backend=settings.backend,
            weights=self.weights,
            kv_format=settings.kv_format,
            instruction_set=settings.instruction_set,
            block_size=settings.block_size,
            blocks=_blocks(settings, self.checkpoint.config, placement),
            max_model_len=self.max_model_len,
            token_budget=token_budget(settings, placement.threads),
            max_sequences=settings.max_num_seqs,
            prefix_caching=settings.enable_prefix_caching,
            target_token_gap=settings.target_token_gap,
        )


def fit(
    settings: Settings, checkpoint: Checkpoint, topology: Topology, limits: Limits, claims: Claims
) -> Deployment:
    if settings.backend == "torch" and find_spec("torch") is None:
        raise PaddockError("--backend torch needs PyTorch, which is not installed")
    config = checkpoint.config
    size = model_size(settings, config, checkpoint.tensors.main_format)
    context = settings.max_model_len or config.context_length
    notes = checkpoint.notes(settings.weights_for(checkpoint.tensors.main_format))
    if not settings.has_own_workers:
        empty = Plan((), tuple(sorted(limits.allowed(topology.cpus))), (), ())
        return Deployment(settings, checkpoint, topology, limits, size, empty, context, notes)
    chosen = plan_and_claim(topology, limits, settings.wishes, size, claims)

    # Any worker must be able to take over any request.
    smallest = min(chosen.workers, key=lambda placement: placement.kv_bytes)
    capacity = _blocks(settings, config, smallest) * settings.block_size
    notes += chosen.warnings
    if capacity < context:
        holds = f"a KV cache of {format_size(smallest.kv_bytes)} holds {capacity} tokens"
        if settings.max_model_len or not capacity:
            needed = settings.max_model_len or settings.block_size
            raise PaddockError(
                f"not enough memory for the cache: {holds}, and {needed} tokens need "
                f"{format_size(_kv_bytes(settings, config, needed))}; raise --kv-cache-size"
            )
        notes += (f"{holds}, so the context is {capacity} and not the model's {context}",)
    context = min(context, capacity)
    return Deployment(settings, checkpoint, topology, limits, size, chosen, context, notes)


def plan_and_claim(
    topology: Topology, limits: Limits, wishes: Wishes, size: ModelSize, claims: Claims
) -> Plan:
    if wishes.cores and claims.problem:
        raise PaddockError(f"--cores cannot tell which cores are free: {claims.problem}")
    with claims.turn():
        chosen = plan(
            topology, replace(limits, claimed=claims.holders(topology.cpus)), wishes, size
        )
        claims.hold({cpu for worker in chosen.workers for cpu in worker.cpus})
    return chosen


def model_size(settings: Settings, config: ModelConfig, stored_format: str) -> ModelSize:
    context = settings.max_model_len or config.context_length
    if context > config.context_length:
        raise PaddockError(
            f"--max-model-len {context} is more than the model's context of "
            f"{config.context_length} tokens"
        )
    held_as = "f32" if settings.backend == "torch" else settings.weights_for(stored_format)
    step_tokens = settings.max_num_batched_tokens or 512
    least = settings.max_model_len or min(context, _LEAST_USEFUL_CONTEXT)
    return ModelSize(
        weights=sizes.weight_bytes(config, held_as),
        overhead=_PROCESS_BYTES[settings.backend]
        + sizes.fixed_bytes(config, min(context, _LONGEST_LIKELY_CONTEXT))
        + step_tokens * sizes.activation_bytes_per_token(config),
        kv_minimum=_kv_bytes(settings, config, least),
        kv_one_context=_kv_bytes(settings, config, context),
        kv_plenty=_kv_bytes(settings, config, config.context_length) * _PLENTY_OF_CONTEXTS,
    )


def token_budget(settings: Settings, threads: int) -> int:
    # Enough for the kernels to reach their peak; more only makes streams wait behind a prefill.
    return settings.max_num_batched_tokens or min(2048, max(256, 64 * threads))


def _blocks(settings: Settings, config: ModelConfig, placement: Placement) -> int:
    return placement.kv_bytes // _kv_bytes(settings, config, settings.block_size)


def _kv_bytes(settings: Settings, config: ModelConfig, tokens: int) -> int:
    in_whole_blocks = -(-tokens // settings.block_size) * settings.block_size
    return in_whole_blocks * sizes.kv_bytes_per_token(config, settings.kv_format)
