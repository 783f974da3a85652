"""The tiers that a worker's config and placement give it."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

from blake3 import blake3

import paddock.models
import paddock.worker
from paddock.affinity import Placement
from paddock.contract.cache_dir import open_private_folder
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.worker import _kernels
from paddock.worker.backends.native import NativeBackend
from paddock.worker.cache.tiers.disk import DiskTier
from paddock.worker.cache.tiers.memory import MemoryTier
from paddock.worker.cache.tiers.tier import Tier

# For a model that has states and no pages.
_USUAL_UNIT = 1 << 20


def open_tiers(
    config: EngineConfig,
    placement: Placement,
    backend: NativeBackend,
    digest: Callable[[], str],
    warn: Callable[[str], None],
) -> list[Tier]:
    """The fastest first. `digest` is the model's."""
    tiers: list[Tier] = []
    if not config.enable_prefix_caching or backend.graph.is_bidirectional:
        return tiers
    if spill := placement.spill:
        memory = _kernels.allocate_on(spill.nodes, spill.size)
        tiers.append(MemoryTier(memory, backend.store.entry_bytes(False) or _USUAL_UNIT))
    if config.cache_dir:
        try:
            folder = open_private_folder(config.cache_dir)
            key = blake3(f"{digest()} {cache_format(config, backend)}".encode()).digest()
            tiers.append(DiskTier(folder, config.cache_dir_size, key))
        except PaddockError as error:  # its agent found it in order, and serving comes first
            warn(str(error))
    return tiers


def cache_format(config: EngineConfig, backend: NativeBackend) -> str:
    """A digest of what decides a block's bytes, besides the model and the block's name."""
    store = backend.store
    facts = [
        *(_digest_of_code(), backend.instruction_set, bool(backend.graph.head)),
        *(config.weights, config.kv_format, config.block_size, store.spec.windows),
        *map(store.entry_bytes, (False, True)),
    ]
    return blake3(json.dumps(facts).encode()).hexdigest()


@cache
def _digest_of_code() -> str:
    """Any other build may round otherwise."""
    code = blake3(Path(_kernels.__file__).read_bytes())
    for package in (paddock.models, paddock.worker):
        for file in sorted(one for place in package.__path__ for one in Path(place).rglob("*.py")):
            code.update(file.read_bytes())
    return code.hexdigest()
