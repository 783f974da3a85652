"""A model as clients see it, and the registry of those that a server has."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from blake3 import blake3

from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError, RequestError
from paddock.controller.requests.call import current_call
from paddock.controller.requests.inputs.pooler import Pooler
from paddock.controller.requests.inputs.processor import InputProcessor
from paddock.controller.routing.router import Router
from paddock.controller.settings import RequestSettings
from paddock.models.adapters.adapter import Adapter
from paddock.models.adapters.targets import Targets
from paddock.models.checkpoint import Checkpoint
from paddock.models.pooling import MODULES_FILE, read_pooling
from paddock.text.tokenizer import Tokenizer

Task = Literal["generate", "embed", "rerank"]


@dataclass
class Traffic:
    """The calls that use one version of a model, whatever their adapters."""

    # What a request must wait for first: the model's loading, or a rollout without room.
    gate: Callable[[], Awaitable[object]] | None = None
    is_idle: bool = False  # it has no workers until a request comes
    can_wake: Callable[[], bool] = lambda: True  # whether there is a host to start them on
    open_calls: int = 0
    last_used: float = field(default_factory=time.monotonic)
    requests_preparing: int = 0
    jobs_preparing: int = 0

    def release(self) -> None:
        self.open_calls, self.last_used = self.open_calls - 1, time.monotonic()

    async def emptied(self) -> None:
        while self.open_calls:
            await asyncio.sleep(0.02)


class ServedModel:
    """One version of a model: its text processing, and the router that has its workers."""

    def __init__(
        self,
        origin: str,
        checkpoint: Checkpoint,
        config: EngineConfig,
        settings: RequestSettings,
        router: Router,
        adapter: Adapter | None = None,
    ) -> None:
        """`origin` is the operator's name for the checkpoint."""
        self.origin, self.name = origin, settings.served_model_name or origin
        self.checkpoint, self.config, self.router = checkpoint, config, router
        self.vocab_size = checkpoint.config.vocab_size
        self.inputs = InputProcessor(checkpoint, config, settings)
        self.pooler = Pooler(origin, checkpoint, settings, self.inputs)
        self.metrics, self.traffic = router.metrics, Traffic()
        # Those on the same workers that differ from it only in their adapters, by name.
        self.adapted: dict[str, ServedModel] = {}
        self.parent: str | None = None  # if it is one of those
        self._states_pooling = settings.pooling != "auto"
        if adapter:
            self._put_on(adapter)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.inputs.tokenizer

    @property
    def digest(self) -> str:
        """Without the weights, it is empty until a host has joined."""
        own, adapter = self.checkpoint.digest, self.inputs.adapter
        return blake3(own.encode() + adapter.digest).hexdigest() if own and adapter else own

    @property
    def is_ready(self) -> bool:
        traffic = self.traffic
        return self.router.can_serve or (traffic.gate is not None and traffic.can_wake())

    def can(self, task: Task) -> bool:
        return self.checkpoint.generates if task == "generate" else self.pooler.purpose == task

    def with_adapters(self, adapters: Mapping[str, Adapter]) -> dict[str, "ServedModel"]:
        """For `offer`. It may take long enough for a thread."""
        return {name: self._adapt(name, one) for name, one in adapters.items() if name != self.name}

    def offer(self, adapted: dict[str, "ServedModel"]) -> None:
        """Open requests keep the adapters that they have."""
        self.adapted, models = adapted, (self, *adapted.values())
        self.router.keep_adapters(
            {one.inputs.adapter.digest for one in models if one.inputs.adapter}
        )

    def _adapt(self, name: str, adapter: Adapter) -> "ServedModel":
        if (known := self.adapted.get(name)) and known.inputs.adapter == adapter:
            return known
        made = copy.copy(self)
        made.name, made.parent, made.adapted = name, self.name, {}
        made.metrics = self.metrics.named(name)
        made._put_on(adapter)
        return made

    def _put_on(self, adapter: Adapter) -> None:
        base, folder = self.checkpoint, adapter.folder
        if adapter.others:
            Targets(base, base.graph).check_copies(adapter)
        has_own = (folder / MODULES_FILE).exists() and not self._states_pooling
        if has_own and read_pooling(folder, base.config.labels) != base.pooling:
            raise PaddockError(
                f"the adapter in {folder} pools otherwise than its base; choose with --pooling"
            )
        self.inputs = self.inputs.with_adapter(adapter)


class ModelRegistry:
    def __init__(self, *models: ServedModel) -> None:
        self.by_name = {model.name: model for model in models}
        # Versions that no new request gets, with their states.
        self.unlisted: dict[ServedModel, Literal["loading", "leaving"]] = {}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self.by_name.values())

    @property
    def versions(self) -> list[ServedModel]:
        return [*self, *self.unlisted]

    @property
    def named(self) -> list[ServedModel]:
        """With their adapters."""
        return [one for model in self for one in (model, *model.adapted.values())]

    @property
    def offered(self) -> list[ServedModel]:
        """To the current call's key."""
        account = current_call.get().account
        return [model for model in self.named if account.may_use(model.name)]

    @property
    def sole_digest(self) -> str:
        return next(iter(self)).digest if len(self.by_name) == 1 else ""

    def get(self, name: str | None = None, task: Task = "generate") -> ServedModel:
        """Without a name, the only one, or the only one that can do the task. Not an adapter."""
        offered = self.offered
        if name:
            found = [model for model in offered if model.name == name]
        else:
            bases = [model for model in offered if not model.parent] or offered
            found = [model for model in bases if len(bases) == 1 or model.can(task)]
        if len(found) == 1:
            return found[0]
        served = ", ".join(repr(model.name) for model in found or offered) or "none"
        if found:
            raise RequestError(f"several models can {task}; name one of {served}", field="model")
        cause = f"the model {name[:200]!r} is not served" if name else f"no model can {task}"
        raise RequestError(f"{cause} here; this server has {served}", "NOT_FOUND", "model")

    async def take(self, name: str | None, task: Task) -> ServedModel:
        """The current call keeps this version to its end."""
        if (call := current_call.get()).model is None:
            while gate := (model := self.get(name, task)).traffic.gate:
                await gate()
            call.model = model
            model.traffic.open_calls += 1
        return call.model
