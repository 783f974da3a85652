"""Timings, traces, and what the server says of itself."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import jsonschema
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from servers import FAULTS, Server, wait_until

import paddock
from paddock.controller.routing.timeline import Timeline
from paddock.proto import inference_pb2 as api
from paddock.proto.inference_pb2_grpc import InferenceServiceStub

SECRET = "a prompt that nobody else may read"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "model": "tiny"}
TIMINGS = {field.name for field in api.Timings.DESCRIPTOR.fields}


def test_a_timeline_adds_up_however_often_it_is_preempted():
    line = Timeline(0)
    for start in range(1, 400, 4):
        line.enter("prefill", start)
        line.enter("decode", start + 1)
        line.enter("preempted" if start > 1 else "failover", start + 3)
    assert line.timings(401, 7) == (101, 100, 200, 99, 1, 7)
    assert len(list(line.phases(401))) < 100


@pytest.mark.parametrize("route", ["chat/completions", "completions", "messages", "responses"])
def test_every_reply_has_its_timings(server, route):
    body = {"completions": {"prompt": "a"}, "responses": {"input": "a", "max_output_tokens": 16}}
    body = body.get(route, CHAT) | {"ignore_eos": True}
    timings = server.json(f"/v1/{route}", body)["timings"]
    assert timings.keys() == TIMINGS and min(timings.values()) >= 0
    assert '"prefill_seconds"' in server.request(f"/v1/{route}", body | {"stream": True})[1]


def test_preemptions_and_cached_tokens_are_counted(tiny_model):
    flags = "--workers", 1, "--max-model-len", 512, "--max-num-seqs", 1
    with Server(tiny_model, *flags) as server, ThreadPoolExecutor() as pool:
        prompt, long = list(range(5, 45)), {"max_tokens": 400, "ignore_eos": True}
        with server.frozen():
            meek = pool.submit(server.client.generate, prompt, **long)
            wait_until(lambda: server.metric("vllm:num_requests_waiting"))
            urgent = pool.submit(server.client.generate, "a", priority=-1, **long)
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 2)
        assert meek.result().timings.queue_seconds > urgent.result().timings.decode_seconds / 2
        assert server.client.generate(prompt, max_tokens=1).timings.cached_tokens == 32
        counted = sum(one.result().timings.preemptions for one in (meek, urgent))
        assert counted == server.metric("paddock_preemptions_total")


@pytest.fixture
def receiver():
    """Its address, and the spans that it gets."""
    spans = queue.Queue()

    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            for scope in (one for part in request.resource_spans for one in part.scope_spans):
                for span in scope.spans:
                    spans.put(span)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"http://127.0.0.1:{port}", spans.queue
    server.stop(None)


def test_one_trace_goes_from_the_caller_through_a_failover(tiny_model, receiver):
    def parent(digit, flags="01"):
        return f"00-{digit * 32}-{'c' * 16}-{flags}"

    endpoint, spans = receiver
    flags = "--otlp-traces-endpoint", endpoint, "--enable-log-requests", "--log-format", "json"
    with Server(tiny_model, "--served-model-name", "tiny", *flags, env=FAULTS) as server:
        body = {"prompt": SECRET, "max_tokens": 60, "ignore_eos": True, "cache_salt": "half-way"}
        text = server.request("/v1/completions", body, headers={"traceparent": parent("a")})[1]
        assert json.loads(text)["timings"]["failovers"] == 1
        with grpc.insecure_channel(server.address) as channel:
            request = api.GenerateRequest(text=SECRET, max_tokens=3)
            for header in (parent("b"), parent("d", "00"), "nonsense"):
                InferenceServiceStub(channel).Generate(request, metadata=[("traceparent", header)])
        lines = [json.loads(line) for line in server.log.splitlines() if "prefill_seconds" in line]
        assert lines[0].keys() >= TIMINGS and lines[0]["failovers"] == 1
    traces = {}
    for span in sorted(spans, key=lambda one: (one.start_time_unix_nano, -one.end_time_unix_nano)):
        traces.setdefault(span.trace_id.hex(), []).append(span)
    assert len(traces) == 3 and "b" * 32 in traces and "d" * 32 not in traces
    whole, *phases = traces["a" * 32]
    assert (whole.name, whole.parent_span_id.hex()) == ("text_completion tiny", "c" * 16)
    assert {one.parent_span_id for one in phases} == {whole.span_id}
    names = [one.name for one in phases]
    assert names == ["queue", "prefill", "decode", "failover", "prefill", "decode"]
    values = {one.key: one.value for one in whole.attributes}
    assert values["gen_ai.usage.output_tokens"].int_value == 60
    assert not any(b"nobody" in span.SerializeToString() for span in spans)


def test_it_describes_its_routes(server):
    assert server.json("/version") == {"version": paddock.__version__}
    document = server.json("/openapi.json")
    assert {"/v1/messages", "/embed", "/health", "/version"} <= document["paths"].keys()
    content = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    jsonschema.validate(CHAT, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(CHAT | {"max_tokens": "many"}, schema)
