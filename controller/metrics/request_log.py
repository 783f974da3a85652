"""Keeps count of the requests under way, and reports each to the metrics and the log."""

import logging
import time
from collections.abc import Callable

from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.requests.outputs.running import RunningRequest
from paddock.controller.settings import ServiceSettings
from paddock.text.detokenizer import decode

_log = logging.getLogger("paddock")

# They are decoded on the event loop.
_MOST_LOGGED_TOKENS = 1 << 18


class RequestLog:
    def __init__(self, settings: ServiceSettings, metrics: Metrics) -> None:
        self._open: dict[RunningRequest, int] = {}  # with the tokens that the metrics have counted
        self.on_end: Callable[[RunningRequest], None] | None = None
        self._settings = settings
        self._metrics = metrics
        metrics.before_scrape.append(self._count_all_tokens)

    def __len__(self) -> int:
        return len(self._open)

    def note(self, request: RunningRequest) -> None:
        """A request has started, had its first output, or ended."""
        metrics = request.model.metrics
        if request.outcome:
            self._count_tokens(request)
            del self._open[request]
            metrics.requests[request.outcome].inc()
            seconds = time.monotonic() - request.started
            if request.is_finished:
                metrics.duration.observe(seconds)
            if self._settings.enable_log_requests or self._settings.log_prompts:
                self._log(request, seconds)
            if self.on_end:
                self.on_end(request)
        elif request.first_output_at:
            metrics.time_to_first_token.observe(request.first_output_at - request.started)
            metrics.prompt_tokens.inc(tokens := request.usage.prompt_tokens)
            self._metrics.key_tokens.labels(*_payer(request), "prompt").inc(tokens)
        else:
            self._metrics.key_requests.labels(*_payer(request)).inc()
            self._open[request] = request.completion_tokens  # which it may have resumed with

    def _count_all_tokens(self) -> None:
        for request in self._open:
            self._count_tokens(request)

    def _count_tokens(self, request: RunningRequest) -> None:
        tokens = request.completion_tokens - self._open[request]
        request.model.metrics.generated_tokens.inc(tokens)
        self._metrics.key_tokens.labels(*_payer(request), "generated").inc(tokens)
        self._open[request] = request.completion_tokens

    def _log(self, request: RunningRequest, seconds: float) -> None:
        details = {"request_id": request.id, **request.usage._asdict(), "model": request.model.name}
        details |= {"key": request.account.name} if request.account.name else {}
        details |= {"seconds": round(seconds, 3), **request.timings._asdict()}
        if self._settings.log_prompts:
            details["prompts"] = self._prompts(request)
        _log.info("request %s", request.outcome, extra={"details": details})

    def _prompts(self, request: RunningRequest) -> list[str]:
        texts, room = [], _MOST_LOGGED_TOKENS
        for tokens in request.prompts:
            texts.append(decode(request.model.tokenizer.vocabulary, tokens[:room]))
            room = max(0, room - len(tokens))
        return texts


def _payer(request: RunningRequest) -> tuple[str, str]:
    return request.account.name, request.model.name
