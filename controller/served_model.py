"""A model as clients see it, and the registry of those that a server has."""

from collections.abc import Iterator

from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import RequestError
from paddock.controller.requests.inputs.pooler import Pooler
from paddock.controller.requests.inputs.processor import InputProcessor
from paddock.controller.routing.router import Router
from paddock.controller.settings import RequestSettings
from paddock.models.checkpoint import Checkpoint


class ServedModel:
    """Its text processing, and the router that has its workers."""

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

    @property
    def digest(self) -> str:
        """Without the weights, it is empty until a host has joined."""
        return self.checkpoint.digest


class ModelRegistry:
    def __init__(self, *models: ServedModel) -> None:
        self._by_name = {model.name: model for model in models}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def get(self, name: str | None = None) -> ServedModel:
        """Without a name, the first."""
        if model := self._by_name.get(name) if name else next(iter(self)):
            return model
        served = ", ".join(map(repr, self._by_name))
        raise RequestError(
            f"the model {str(name)[:200]!r} is not served here; this server has {served}",
            "NOT_FOUND",
            "model",
        )
