"""The server's log, as text or as one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self

from paddock.affinity import PlacementError
from paddock.contract.errors import PaddockError
from paddock.controller.routing.worker import Worker

if TYPE_CHECKING:
    from paddock.controller.server import Started

_log = logging.getLogger("paddock")


class TextFormat(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        # As JSON, so that a client's text cannot start a line or steer a terminal.
        details = getattr(record, "details", {}).items()
        return " ".join(
            [super().formatMessage(record), *(f"{k}={json.dumps(v)}" for k, v in details)]
        )


class JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "details", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(formatter: logging.Formatter) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    _log.setLevel(logging.INFO)


class JsonOnlooker:
    """Logs the start-up, and the error that ends it."""

    def __enter__(self) -> Self:
        start_logging(JsonFormat())
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, PaddockError | PlacementError):
            _log.critical("%s", error)
            sys.exit(1)

    def say(self, line: str) -> None:
        _log.info("%s", line)

    def warn(self, line: str) -> None:
        _log.warning("%s", line)

    def loading(self, workers: list[Worker]) -> None:
        """Progress is for a person to watch, so it is not logged."""

    def ready(self, started: "Started") -> None:
        (model, *_), settings, grpc, http = started
        workers = [worker for one in started.models for worker in one.router.workers]
        details = {
            "model": model.name,
            "models": [one.name for one in started.models],
            "grpc": grpc,
            "http": f"{settings.http_scheme}://{http}",
            "max_model_len": model.config.max_model_len,
            "workers": [
                {"id": one.id, "cpus": one.placement.cpus, "instruction_set": one.instruction_set}
                for one in workers
            ],
        }
        _log.info("ready", extra={"details": details})
