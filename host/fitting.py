"""Plans for a model, and if it does not fit, finds what would. It claims and starts nothing."""

import contextlib
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

from paddock.affinity import Limits, ModelSize, PlacementError, Plan, Topology, Wishes, plan
from paddock.affinity.notation import format_size
from paddock.affinity.planning.memory_plan import DoesNotFit
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.host.footprint import Footprint
from paddock.models.model import Model

# A shorter context is not worth suggesting.
_SHORTEST_CONTEXT = 512


class CacheTooSmall(PaddockError):
    pass


class Reserve(NamedTuple):
    """Bytes for the process that the agent runs in."""

    once: int
    per_worker: int = 0
    common: int = 0  # the part of `once` that does not grow with the models

    def added_to(self, size: ModelSize) -> ModelSize:
        return replace(size, controller=self.once, requests=size.requests + self.per_worker)


class Fitted(NamedTuple):
    footprint: Footprint
    plan: Plan
    context: int  # that every worker can hold

    @property
    def contexts(self) -> int:
        """How many fit at once, in all workers."""
        sizes = (
            (w.kv_bytes, self.footprint.kv_bytes(self.context, w.threads))
            for w in self.plan.workers
        )
        return sum(cache // one for cache, one in sizes)


class _Change(NamedTuple):
    flag: str
    config: dict[str, Any]
    wishes: dict[str, Any]


def fit(
    models: Sequence[Model],
    config: EngineConfig,
    topology: Topology,
    limits: Limits,
    wishes: Wishes,
    reserve: Reserve,
) -> Fitted:
    """A draft head gives way, if a worker or some of the context would have to."""
    fitted = _fit(models, replace(config, draft_head=False), topology, limits, wishes, reserve)
    if not (config.draft_head and len(models) == 1):
        return fitted
    notes = models[0].head_notes()
    if models[0].drafting_graph:
        with contextlib.suppress(PlacementError, PaddockError):
            drafting = _plan_once(models, config, topology, limits, wishes, reserve)
            has_all = len(drafting.plan.workers) >= len(fitted.plan.workers)
            if has_all and drafting.context >= fitted.context:
                return drafting
        notes = ("the model's draft head is not used, since there is no memory to spare for it",)
    return fitted._replace(plan=replace(fitted.plan, warnings=fitted.plan.warnings + notes))


def _fit(
    models: Sequence[Model],
    config: EngineConfig,
    topology: Topology,
    limits: Limits,
    wishes: Wishes,
    reserve: Reserve,
) -> Fitted:
    def attempt(*changes: _Change) -> Fitted:
        own_config, own_wishes = config, wishes
        for change in changes:
            own_config = replace(own_config, **change.config)
            own_wishes = replace(own_wishes, **change.wishes)
        return _plan_once(models, own_config, topology, limits, own_wishes, reserve)

    def fits(*changes: _Change) -> bool:
        with contextlib.suppress(PlacementError, PaddockError):
            return bool(attempt(*changes))
        return False

    try:
        return attempt()
    except DoesNotFit as error:
        ways = list(_ways_to_shrink(Footprint(models, config), wishes))
        for count in range(1, len(ways) + 1):
            found = []
            # If the most that some ways can save is enough, each then saves as little as it may.
            for some in combinations(ways, count):
                if fits(*(changes := [way[-1] for way in some])):
                    for index, way in enumerate(some):
                        others = changes[:index] + changes[index + 1 :]
                        changes[index] = next(one for one in way if fits(one, *others))
                    found.append(" and ".join(change.flag for change in changes))
            if found:
                raise DoesNotFit(f"{error}; it would fit with {', or with '.join(found)}") from None
        raise


def _plan_once(
    models: Sequence[Model],
    config: EngineConfig,
    topology: Topology,
    limits: Limits,
    wishes: Wishes,
    reserve: Reserve,
) -> Fitted:
    """Any worker must be able to take over any request, so the smallest cache decides."""
    footprint = Footprint(models, config)
    chosen = plan(topology, limits, wishes, reserve.added_to(footprint.size()))
    config, smallest = footprint.config, min(chosen.workers, key=footprint.capacity)
    if (capacity := footprint.capacity(smallest)) == footprint.context:
        return Fitted(footprint, chosen, capacity)
    holds = f"a KV cache of {format_size(smallest.kv_bytes)} holds {capacity} tokens"
    if config.max_model_len or not capacity:
        needed = config.max_model_len or config.block_size
        raise CacheTooSmall(
            f"not enough memory for the cache: {holds}, and {needed} tokens need "
            f"{format_size(footprint.kv_bytes(needed, smallest.threads))}; raise --kv-cache-size"
        )
    cut = f"{holds}, so the context is {capacity} and not the model's {footprint.context}"
    return Fitted(footprint, replace(chosen, warnings=(*chosen.warnings, cut)), capacity)


def _bits(weights: str) -> int:
    return int(weights.lstrip(string.ascii_letters))


def _ways_to_shrink(footprint: Footprint, wishes: Wishes) -> Iterator[list[_Change]]:
    """Each way has its steps, the mildest first."""
    config = footprint.config
    narrower = [f"int{bits}" for bits in (8, 6, 5, 4) if bits < _bits(config.weights)]
    if narrower and not config.uses_torch:
        yield [_Change(f"--weights {form}", {"weights": form}, {}) for form in narrower]
    powers = (1 << power for power in reversed(range((footprint.context - 1).bit_length())))
    if lengths := [length for length in powers if length >= _SHORTEST_CONTEXT]:
        yield [_Change(f"--max-model-len {n}", {"max_model_len": n}, {}) for n in lengths]
    if config.adapter_size and (fewer := [n for n in (4, 2, 1) if n < config.max_loras]):
        yield [_Change(f"--max-loras {n}", {"max_loras": n}, {}) for n in fewer]
    if wishes.kv_bytes:
        yield [_Change("no --kv-cache-size", {}, {"kv_bytes": None})]
    if wishes.memory_nodes is not None:
        yield [_Change("no --memory-nodes", {}, {"memory_nodes": None})]
    if (wishes.workers or 1) > 1 and not wishes.gpus:
        counts = range((wishes.workers or 1) - 1, 0, -1)
        yield [_Change(f"--workers {count}", {}, {"workers": count}) for count in counts]
