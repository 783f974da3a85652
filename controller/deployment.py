"""Fits a model to the machine: the plan, each worker's engine settings, and the context length."""

from dataclasses import dataclass
from importlib.util import find_spec

from paddock.affinity import Limits, ModelSize, Placement, Plan, Topology, plan
from paddock.affinity.notation import format_size
from paddock.checkpoint import Checkpoint, sizes
from paddock.controller.settings import Settings
from paddock.errors import PaddockError
from paddock.proto import worker_pb2 as pb

_PROCESS_BYTES = {"native": 128 << 20, "torch": 768 << 20}
# Unless the operator says otherwise, a cache holds at least this many tokens...
_LEAST_USEFUL_CONTEXT = 1024
# ...and at most this many full contexts.
_PLENTY_OF_CONTEXTS = 16


@dataclass(frozen=True)
class Deployment:
    settings: Settings
    checkpoint: Checkpoint
    plan: Plan
    weights: str
    max_model_len: int
    notes: tuple[str, ...]

    @property
    def model_name(self) -> str:
        return self.settings.served_model_name or self.settings.model

    def load_for(self, placement: Placement) -> pb.Load:
        settings = self.settings
        return pb.Load(
            model_path=str(self.checkpoint.folder),
            backend=settings.backend,
            weights=self.weights,
            kv_format=settings.kv_format,
            instruction_set=settings.instruction_set,
            block_size=settings.block_size,
            blocks=_blocks(settings, self.checkpoint, placement),
            max_model_len=self.max_model_len,
            token_budget=_token_budget(settings, placement.threads),
            max_sequences=settings.max_num_seqs,
            prefix_caching=settings.enable_prefix_caching,
        )


def fit(
    settings: Settings, checkpoint: Checkpoint, topology: Topology, limits: Limits
) -> Deployment:
    if settings.backend == "torch" and find_spec("torch") is None:
        raise PaddockError("--backend torch needs PyTorch, which is not installed")
    trained_length = checkpoint.config.context_length
    context = settings.max_model_len or trained_length
    if context > trained_length:
        raise PaddockError(
            f"--max-model-len {context} is more than the model's context of {trained_length} tokens"
        )
    weights = checkpoint.tensors.main_format if settings.weights == "auto" else settings.weights
    chosen = plan(
        topology, limits, settings.wishes, _model_size(settings, checkpoint, weights, context)
    )

    # Any worker must be able to take over any request.
    smallest = min(chosen.workers, key=lambda placement: placement.kv_bytes)
    capacity = _blocks(settings, checkpoint, smallest) * settings.block_size
    notes = list(topology.warnings)
    if capacity < context:
        holds = f"a KV cache of {format_size(smallest.kv_bytes)} holds {capacity} tokens"
        if settings.max_model_len or not capacity:
            needed = settings.max_model_len or settings.block_size
            raise PaddockError(
                f"not enough memory for the cache: {holds}, and {needed} tokens need "
                f"{format_size(_kv_bytes(settings, checkpoint, needed))}; raise --kv-cache-size"
            )
        notes.append(f"{holds}, so the context is {capacity} and not the model's {context}")
    return Deployment(settings, checkpoint, chosen, weights, min(context, capacity), tuple(notes))


def _token_budget(settings: Settings, threads: int) -> int:
    # Enough for the kernels to reach their peak; more only makes streams wait behind a prefill.
    return settings.max_num_batched_tokens or min(2048, max(256, 64 * threads))


def _blocks(settings: Settings, checkpoint: Checkpoint, placement: Placement) -> int:
    return placement.kv_bytes // _kv_bytes(settings, checkpoint, settings.block_size)


def _kv_bytes(settings: Settings, checkpoint: Checkpoint, tokens: int) -> int:
    in_whole_blocks = -(-tokens // settings.block_size) * settings.block_size
    return in_whole_blocks * sizes.kv_bytes_per_token(checkpoint.config, settings.kv_format)


def _model_size(
    settings: Settings, checkpoint: Checkpoint, weights: str, context: int
) -> ModelSize:
    config = checkpoint.config
    held_as = "f32" if settings.backend == "torch" else weights
    activations = (settings.max_num_batched_tokens or 512) * sizes.activation_bytes_per_token(
        config
    )
    least = settings.max_model_len or min(context, _LEAST_USEFUL_CONTEXT)
    return ModelSize(
        weights=sizes.weight_bytes(config, held_as),
        overhead=_PROCESS_BYTES[settings.backend] + activations,
        kv_minimum=_kv_bytes(settings, checkpoint, least),
        kv_one_context=_kv_bytes(settings, checkpoint, context),
        kv_plenty=_kv_bytes(settings, checkpoint, config.context_length) * _PLENTY_OF_CONTEXTS,
    )
