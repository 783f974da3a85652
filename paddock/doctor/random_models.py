"""Models with real shapes and random weights, which need no checkpoint."""

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paddock.contract.engine_config import EngineConfig
from paddock.models.config import parse_config
from paddock.models.files.held import HeldFile, HeldPath
from paddock.models.files.stored import StoredTensor
from paddock.models.files.tensors import TensorIndex
from paddock.models.graph import ops
from paddock.models.graph.measure import parameters
from paddock.models.graph.weights import Weight
from paddock.models.model import Model
from paddock.worker._kernels import Runtime
from paddock.worker.backends.native import NativeBackend
from paddock.worker.backends.weights import WeightReader

# As in config.json. For a smaller model, change `num_hidden_layers` and `vocab_size`.
LLAMA_3_8B: dict[str, Any] = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
}
QWEN3_30B_A3B: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

_BLOCK_VALUES = 1 << 22
# Tensors start anywhere among the first so many values of a block, so that no two are alike.
_STARTS = 1 << 18
_ORIGIN = Path("random weights")


def weightless_model(config: Mapping[str, Any]) -> Model:
    """For its graph and sizes."""
    return Model(parse_config(dict(config), _ORIGIN), TensorIndex({}), "bf16")


def random_model(config: Mapping[str, Any]) -> Model:
    """Stored in bf16, and the same every time. Its tensors are all cut from a few small blocks."""
    model, chance = weightless_model(config), np.random.default_rng(0)
    tables = {op.table.parts[0].name for op in model.graph.find(ops.Embed)}
    tensors: dict[str, StoredTensor] = {}
    for weight in model.graph.find(Weight):
        # With small embeddings, attention would make all rows alike, and so their experts too.
        deviation = 1.0 if weight.name in tables else 0.02
        is_gain = len(weight.shape) == 1 and not weight.name.endswith("bias")
        block = _block(float(is_gain), deviation)
        tensors |= {name: _cut(block, weight.shape, chance) for name in weight.names}
    return replace(model, tensors=TensorIndex(tensors, HeldPath(_ORIGIN, {})))


def random_backend(
    config: Mapping[str, Any], engine: EngineConfig, runtime: Runtime
) -> NativeBackend:
    """Holds its weights as `engine.weights` says."""
    model = random_model(config)
    graph = model.graph_in(engine.weights)
    reader = WeightReader(model.tensors, parameters(graph), lambda _: None)
    return NativeBackend(graph, reader, engine, runtime)


@functools.cache
def _block(mean: float, deviation: float) -> HeldFile:
    values = np.random.default_rng(0).standard_normal(_BLOCK_VALUES, np.float32) * deviation + mean
    file = HeldFile(_ORIGIN, os.memfd_create(_ORIGIN.name))
    os.write(file.descriptor, (values.view(np.uint32) >> 16).astype(np.uint16).tobytes())
    return file


def _cut(block: HeldFile, shape: tuple[int, ...], chance: np.random.Generator) -> StoredTensor:
    """A matrix that is larger than the block repeats its rows, in a random order."""
    outputs, width = shape[0], math.prod(shape[1:])
    stored = min(outputs, (_BLOCK_VALUES - _STARTS) // width)
    rows = chance.integers(stored, size=outputs).tolist() if stored < outputs else ()
    offset = 64 * int(chance.integers(_STARTS // 32))
    return StoredTensor(block, offset, 2 * stored * width, "bf16", (stored, *shape[1:]), rows=rows)
