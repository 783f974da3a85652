"""What `paddock serve` shows while it starts."""

import json
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import Progress

from paddock.affinity.notation import format_size
from paddock.cli.displays.logs import TextFormat, start_logging
from paddock.cli.displays.plan import describe_placement
from paddock.controller.routing.worker import Worker
from paddock.controller.served_model import ServedModel
from paddock.controller.server import Started
from paddock.controller.settings import ListenSettings

_LOG_EVERY_SECONDS = 2
_QUESTION = "Why is the sky blue?"
_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "complete": ("completions", {"prompt": "The sky is blue because"}),
    "embed": ("embeddings", {"input": _QUESTION}),
    "rerank": ("rerank", {"query": _QUESTION, "documents": ["Bees hum.", "Air scatters light."]}),
}


class StartupDisplay:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(console=self._console, transient=True)
        self._task = self._bar.add_task("Loading", total=1)
        self._started = time.monotonic()
        self._last_logged: float | None = None
        self._is_ready = False

    def __enter__(self) -> Self:
        start_logging(TextFormat())
        return self

    def __exit__(self, *_: object) -> None:
        self._hide_bar()

    def say(self, line: str) -> None:
        self._console.print(line)

    def warn(self, line: str) -> None:
        self._console.print(f"Warning: {line}", style="yellow")

    def loading(self, workers: list[Worker]) -> None:
        if self._is_ready or not workers:
            return
        fraction = sum(worker.loaded_fraction for worker in workers) / len(workers)
        if self._console.is_terminal:
            self._bar.start()
            self._bar.update(self._task, completed=fraction)
        elif self._last_logged is None:
            self._last_logged = time.monotonic()
        elif fraction and time.monotonic() - self._last_logged > _LOG_EVERY_SECONDS:
            self._last_logged = time.monotonic()
            self.say(f"Loading: {fraction:.0%}")

    def ready(self, started: Started) -> None:
        models, settings, grpc, http = started
        workers = [worker for model in models for worker in model.router.workers]
        self._is_ready, url = True, f"{settings.http_scheme}://{http}"
        self._hide_bar()
        for model, reasons in models.items():
            self._describe_model(model, reasons)
        if kernels := sorted({worker.instruction_set for worker in workers}):
            self.say(f"Instruction set: {', '.join(kernels)}")
        self._console.print(
            f"Ready in {time.monotonic() - self._started:.1f} s: gRPC on {grpc}, HTTP on {url}",
            style="bold green",
        )
        first, *others = models
        usual = "chat" if first.tokenizer.has_chat_template else "complete"
        purpose, name = first.pooler.purpose or usual, first.name if others else ""
        line = (
            _chat_line(grpc, settings, name)
            if purpose == "chat"
            else _curl_line(url, purpose, settings, name)
        )
        self.say(f"Try it:\n  {line}")

    def _describe_model(self, model: ServedModel, reasons: Sequence[str]) -> None:
        config, workers = model.config, model.router.workers
        verb = "Will load on demand" if model.traffic.is_idle else "Loaded"
        self.say(
            f"{verb} {model.name}: {config.weights} weights, "
            f"{config.kv_format} KV cache, a context of {config.max_model_len} tokens"
        )
        if model.adapted:
            self.say(f"Adapters: {', '.join(model.adapted)}")
        if model.traffic.is_idle:
            return
        self.say("Plan" if workers else "It has no workers of its own, and waits for hosts to join")
        for worker in workers:
            self.say(f"  {_describe(worker)}")
        for reason in reasons:
            self._console.print(f"  - {reason}", style="dim")

    def _hide_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def _describe(worker: Worker) -> str:
    placement, config = worker.placement, worker.config
    where = f" on {worker.host_name}" if worker.host_name else ""
    return (
        f"worker {worker.id}{where}: {describe_placement(placement)}, "
        f"KV cache {format_size(placement.kv_bytes)} ({config.blocks * config.block_size} tokens)"
    )


def _chat_line(address: str, settings: ListenSettings, model: str) -> str:
    """Works as it stands, also where the virtual environment is not activated."""
    script = Path(sys.executable).with_name("paddock")
    on_path = shutil.which("paddock") == str(script) or not script.exists()
    words = ["paddock" if on_path else str(script), "chat"]
    host, _, port = address.rpartition(":")
    if host != ListenSettings.host:
        words += ["--host", host]
    if int(port) != ListenSettings.grpc_port:
        words += ["--grpc-port", port]
    words += ["--model", model] if model else []
    words += ["--tls"] if settings.ssl_certfile else []
    words += ["--api-key", "KEY"] if settings.api_key or settings.api_key_file else []
    return shlex.join([*words, _QUESTION])


def _curl_line(url: str, purpose: str, settings: ListenSettings, model: str) -> str:
    route, body = _EXAMPLES[purpose]
    key = ["-H", "Authorization: Bearer KEY"] if settings.api_key or settings.api_key_file else []
    return shlex.join(
        [
            "curl",
            f"{url}/v1/{route}",
            *key,
            "-d",
            json.dumps(body | ({"model": model} if model else {})),
        ]
    )
