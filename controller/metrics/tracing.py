"""OpenTelemetry traces, by the GenAI conventions. They hold no prompt and no answer."""

import contextlib
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

import paddock
from paddock.controller.metrics.request_log import RequestLog
from paddock.controller.requests.outputs.generation import Generation
from paddock.controller.requests.outputs.running import RunningRequest
from paddock.text.conversation import Conversation

_EXPORT_SECONDS = 3


@contextlib.contextmanager
def tracing(endpoint: str, requests: RequestLog) -> Iterator[None]:
    """Spans are made when a request ends, so its tokens cost nothing."""

    def record(request: RunningRequest) -> None:
        call, (job, end) = request.call, request.last_job
        offset = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((moment + offset) * 1e9)

        parent = TraceContextTextMapPropagator().extract(call.trace_headers, Context())
        attributes = _attributes(request)
        name = f"{attributes['gen_ai.operation.name']!s} {request.model.name}"
        whole = tracer.start_span(
            name, parent, SpanKind.SERVER, attributes, start_time=nanoseconds(call.arrived)
        )
        for kind, start, until, worker in job.timeline.phases(end) if whole.is_recording() else ():
            own = {} if worker is None else {"paddock.worker": worker}
            inside = set_span_in_context(whole)
            span = tracer.start_span(kind, inside, attributes=own, start_time=nanoseconds(start))
            span.end(nanoseconds(until))
        if request.error_code:
            whole.set_attribute("error.type", request.error_code)
            whole.set_status(StatusCode.ERROR)
        whole.end(nanoseconds(time.monotonic()))

    ours = Resource({"service.name": "paddock", "service.version": paddock.__version__})
    resource = Resource.create()  # OTEL_SERVICE_NAME and its like
    is_named = not str(resource.attributes["service.name"]).startswith("unknown_service")
    provider = TracerProvider(resource=ours.merge(resource) if is_named else resource.merge(ours))
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    tracer, requests.on_end = provider.get_tracer("paddock", paddock.__version__), record
    try:
        yield
    finally:
        provider.shutdown()


def _exporter(endpoint: str) -> SpanExporter:
    """OTLP's HTTP form has a path, and its gRPC form has none."""
    if urlsplit(endpoint).path.strip("/"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    is_plain = not endpoint.startswith("https:")
    return over_grpc.OTLPSpanExporter(endpoint, is_plain, timeout=_EXPORT_SECONDS)


def _attributes(request: RunningRequest) -> dict[str, AttributeValue]:
    usage, model, timings = request.usage, request.model, request.timings
    found: dict[str, AttributeValue | None] = {
        "gen_ai.operation.name": "rerank" if model.can("rerank") else "embeddings",
        "gen_ai.provider.name": "paddock",
        "gen_ai.request.model": model.name,
        "gen_ai.response.model": model.name,
        "gen_ai.response.id": request.id,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "paddock.outcome": request.outcome,
        "paddock.preemptions": timings.preemptions,
        "paddock.failovers": timings.failovers,
    }
    if isinstance(request, Generation):
        asked = request.request
        is_chat = isinstance(asked.prompts[0], Conversation)
        found |= {
            "gen_ai.operation.name": "chat" if is_chat else "text_completion",
            "gen_ai.request.choice.count": asked.n if asked.n > 1 else None,
            "gen_ai.request.max_tokens": asked.max_tokens,
            "gen_ai.request.seed": asked.seed,
            "gen_ai.response.finish_reasons": request.finish_reasons,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
        }
        for name in ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty"):
            found[f"gen_ai.request.{name}"] = asked.sampling.get(name)
    # A whole number in OTLP has 64 bits, with a sign.
    return {
        name: value
        for name, value in found.items()
        if value is not None and not (isinstance(value, int) and value >= 2**63)
    }
