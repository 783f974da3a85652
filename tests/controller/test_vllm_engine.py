"""vllm.grpc.engine.VllmEngine against our own API. tests/system has a real gateway before it."""

import json
import re

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto import vllm_engine_pb2_grpc
from tiny_models import END, VOCAB_SIZE

PROMPT = [5, 60, 300, 17]


@pytest.fixture
def engine(server):
    with grpc.insecure_channel(server.address) as channel:
        yield vllm_engine_pb2_grpc.VllmEngineStub(channel)


def generate(engine, stream=False, name="", **sampling):
    tokens = vllm.TokenizedInput(input_ids=PROMPT)
    return engine.Generate(
        vllm.GenerateRequest(
            request_id=name, tokenized=tokens, sampling_params=sampling, stream=stream
        )
    )


def test_whole_and_streamed_answers_are_those_of_our_own_api(engine, server):
    options = {"n": 2, "seed": 0, "max_tokens": 12, "ignore_eos": True, "temperature": 0.5}
    options |= {"top_k": 40, "logprobs": 2, "prompt_logprobs": 0}
    ours = server.client.generate(PROMPT, **options).choices
    wholes = [response.complete for response in generate(engine, **options)]
    streamed = list(generate(engine, stream=True, **options))
    assert len(wholes) == sum(response.HasField("complete") for response in streamed) == 2
    for choice, whole in zip(ours, wholes, strict=True):
        assert (whole.output_ids, whole.finish_reason) == (choice.token_ids, "length")
        assert (whole.prompt_tokens, whole.completion_tokens) == (4, 12)
        assert whole.output_logprobs.token_logprobs == [one.logprob for one in choice.logprobs]
        assert [len(top.values) for top in whole.output_logprobs.top_logprobs] == [2] * 12
        scores = whole.input_logprobs.token_logprobs
        assert [one.HasField("value") for one in scores] == [False, True, True, True]
        chunks = [one.chunk for one in streamed if one.chunk.index == whole.index]
        assert [token for chunk in chunks for token in chunk.token_ids] == choice.token_ids


def test_a_temperature_of_zero_is_greedy(engine, server):
    [greedy] = server.client.generate(PROMPT, temperature=0, max_tokens=12).choices
    [response] = generate(engine, temperature=0, max_tokens=12)
    assert response.complete.output_ids == greedy.token_ids

    stop = greedy.token_ids[3]
    [response] = generate(engine, temperature=0, stop_token_ids=[stop])
    assert (response.complete.finish_reason, response.complete.matched_token_id) == ("stop", stop)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}"}, r"\d{3}"),
        ({"choice": {"choices": ["yes", "no"]}}, "yes|no"),
        ({"json_schema": '{"type": "boolean"}'}, r"\s*(true|false)\s*"),
    ],
)
def test_constraints_hold(engine, server, constraint, pattern):
    [response] = generate(engine, seed=1, max_tokens=99, **constraint)
    *tokens, end = response.complete.output_ids
    assert end == END
    assert re.fullmatch(pattern, server.client.detokenize(tokens))


def test_an_abort_ends_its_request_alone(engine, server):
    options = {"stream": True, "max_tokens": 8000, "ignore_eos": True}
    doomed, spared = (generate(engine, name=name, **options) for name in ("a b", "c"))
    next(doomed), next(spared)
    engine.Abort(vllm.AbortRequest(request_ids=["a b", "unknown"]))
    with pytest.raises(grpc.RpcError, match="aborted"):
        list(doomed)
    assert engine.GetServerInfo(vllm.GetServerInfoRequest()).active_requests == 1
    spared.cancel()
    server.wait_until_idle()


def test_what_would_change_the_answer_is_refused_by_name(engine):
    with pytest.raises(grpc.RpcError, match="structural_tag is not supported"):
        list(generate(engine, structural_tag="{}"))
    with pytest.raises(grpc.RpcError, match="mm_inputs is not supported"):
        list(engine.Generate(vllm.GenerateRequest(text="a", mm_inputs={})))
    with pytest.raises(grpc.RpcError, match="the prompt is empty"):
        list(engine.Generate(vllm.GenerateRequest()))


def test_it_describes_itself(engine, server):
    assert engine.HealthCheck(vllm.HealthCheckRequest()).healthy
    model = engine.GetModelInfo(vllm.GetModelInfoRequest())
    assert (model.served_model_name, model.vocab_size) == ("tiny", VOCAB_SIZE)
    assert (model.eos_token_ids, model.max_context_length) == ([END], 8192)
    assert json.loads(model.default_sampling_params_json)["temperature"] == 1
    [load] = engine.GetLoads(vllm.GetLoadsRequest()).loads
    assert load.max_total_num_tokens == sum(w.kv_cache.total_blocks * 16 for w in server.workers)
