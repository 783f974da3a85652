"""A model as clients see it, and the registry of those that a server has."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Literal

from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import RequestError
from paddock.controller.requests.call import current_call
from paddock.controller.requests.inputs.pooler import Pooler
from paddock.controller.requests.inputs.processor import InputProcessor
from paddock.controller.routing.router import Router
from paddock.controller.settings import RequestSettings
from paddock.models.checkpoint import Checkpoint

Task = Literal["generate", "embed", "rerank"]


class ServedModel:
    """One version of a model: its text processing, and the router that has its workers."""

    def __init__(
        self,
        origin: str,
        checkpoint: Checkpoint,
        config: EngineConfig,
        settings: RequestSettings,
        router: Router,
    ) -> None:
        """`origin` is the operator's name for the checkpoint."""
        self.origin, self.name = origin, settings.served_model_name or origin
        self.checkpoint, self.config, self.router = checkpoint, config, router
        self.vocab_size = checkpoint.config.vocab_size
        self.inputs = InputProcessor(checkpoint, config, settings)
        self.tokenizer = self.inputs.tokenizer
        self.pooler = Pooler(origin, checkpoint, settings, self.inputs)
        # What a request must wait for first: the model's loading, or a rollout without room.
        self.gate: Callable[[], Awaitable[object]] | None = None
        self.is_idle = False  # it has no workers until a request comes
        self.open_calls, self.last_used = 0, time.monotonic()
        self.requests_preparing = self.jobs_preparing = 0

    @property
    def digest(self) -> str:
        """Without the weights, it is empty until a host has joined."""
        return self.checkpoint.digest

    @property
    def is_ready(self) -> bool:
        return self.router.can_serve or self.gate is not None

    def can(self, task: Task) -> bool:
        return self.checkpoint.generates if task == "generate" else self.pooler.purpose == task

    def release(self) -> None:
        self.open_calls, self.last_used = self.open_calls - 1, time.monotonic()

    async def emptied(self) -> None:
        while self.open_calls:
            await asyncio.sleep(0.02)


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
    def offered(self) -> list[ServedModel]:
        """To the current call's key."""
        return [model for model in self if current_call.get().account.may_use(model.name)]

    @property
    def sole_digest(self) -> str:
        return next(iter(self)).digest if len(self.by_name) == 1 else ""

    def get(self, name: str | None = None, task: Task = "generate") -> ServedModel:
        """Without a name, the only one, or the only one that can do the task."""
        offered = self.offered
        found = [model for model in offered if model.name == name or (not name and model.can(task))]
        if len(found := found if name or len(offered) > 1 else offered) == 1:
            return found[0]
        served = ", ".join(repr(model.name) for model in found or offered) or "none"
        if found:
            raise RequestError(f"several models can {task}; name one of {served}", field="model")
        cause = f"the model {name[:200]!r} is not served" if name else f"no model can {task}"
        raise RequestError(f"{cause} here; this server has {served}", "NOT_FOUND", "model")

    async def take(self, name: str | None, task: Task) -> ServedModel:
        """The current call keeps this version to its end."""
        if (call := current_call.get()).model is None:
            while (model := self.get(name, task)).gate:
                await model.gate()
            call.model = model
            model.open_calls += 1
        return call.model
