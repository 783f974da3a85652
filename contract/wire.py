"""The plain types to protobuf and back, for the link between a controller and its workers.

Messages and types have the same field names, so only what changes its form is spelt out here.
"""

from array import array
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from paddock.contract.outputs import CacheEvents, EngineStats, Logprobs, RequestOutput, StepOutput
from paddock.contract.requests import (
    AdapterPart,
    Content,
    EngineRequest,
    Generate,
    Insert,
    LoraPair,
    Pool,
    ThinkingBudget,
    Vocabulary,
    Work,
)
from paddock.contract.sampling import SamplingParams
from paddock.proto import worker_pb2 as pb

VERSION = max(pb.ProtocolVersion.values())
_GENERATE_ARRAYS = {"stop_tokens": "I", "biased_tokens": "I", "biases": "f"}


def fields_of(message: Message) -> dict[str, Any]:
    """With lists as tuples, and without the optional ones that are absent."""
    return {
        field.name: tuple(value) if field.is_repeated else value
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
        for value in [getattr(message, field.name)]
    }


def encode_work(work: Work) -> pb.Work:
    return pb.Work(
        requests=map(_encode_request, work.requests),
        aborts=work.aborts,
        contents=[pb.Content(**one._asdict()) for one in work.contents.values()],
        vocabulary=work.vocabulary and pb.Vocabulary(**work.vocabulary._asdict()),
        dropped_adapters=work.dropped_adapters,
        adapter_parts=[
            pb.AdapterPart(digest=digest, pairs=[pb.LoraPair(**one._asdict()) for one in pairs])
            for digest, pairs in work.adapter_parts
        ],
    )


def decode_work(work: pb.Work) -> Work:
    return Work(
        list(map(_decode_request, work.requests)),
        work.aborts[:],
        {one.digest: Content(**fields_of(one)) for one in work.contents},
        Vocabulary(**fields_of(work.vocabulary)) if work.HasField("vocabulary") else None,
        work.dropped_adapters[:],
        [
            AdapterPart(part.digest, [LoraPair(**fields_of(one)) for one in part.pairs])
            for part in work.adapter_parts
        ],
    )


def _encode_request(request: EngineRequest) -> pb.Request:
    fields: dict[str, Any] = vars(request) | {
        "prompt": _pack("I", request.prompt),
        "output": _pack("I", request.output),
        "inserts": [one._asdict() for one in request.inserts],
    }
    if isinstance(task := fields.pop("task"), Pool):
        return pb.Request(**fields, pool=pb.Pool(**vars(task)))
    own: dict[str, Any] = {
        name: _pack(code, getattr(task, name)) for name, code in _GENERATE_ARRAYS.items()
    }
    inner: dict[str, Any] = {
        "sampling": vars(task.sampling),
        "thinking": task.thinking and task.thinking._asdict(),
    }
    return pb.Request(**fields, generate=pb.Generate(**vars(task) | own | inner))


def _decode_request(request: pb.Request) -> EngineRequest:
    fields: dict[str, Any] = fields_of(request) | {
        "prompt": array("I", request.prompt),
        "output": array("I", request.output),
        "inserts": [Insert(**fields_of(one)) for one in request.inserts],
    }
    if "pool" in fields:
        return EngineRequest(task=Pool(**fields_of(fields.pop("pool"))), **fields)
    task = fields_of(fields.pop("generate"))
    task |= {name: array(code, task[name]) for name, code in _GENERATE_ARRAYS.items()}
    task["sampling"] = SamplingParams(**fields_of(task["sampling"]))
    if "thinking" in task:
        task["thinking"] = ThinkingBudget(**fields_of(task["thinking"]))
    return EngineRequest(task=Generate(**task), **fields)


def encode_step(step: StepOutput) -> pb.StepOutput:
    message = pb.StepOutput(
        stats=pb.EngineStats(**step.stats._asdict()),
        admitted=step.admitted,
        blocks=pb.CacheEvents(**step.blocks._asdict()) if any(step.blocks) else None,
        tails=pb.CacheEvents(**step.tails._asdict()) if any(step.tails) else None,
        preempted=step.preempted,
        seconds=step.seconds,
        preemptions=step.preemptions,
        drafted_tokens=step.drafted_tokens,
        accepted_tokens=step.accepted_tokens,
    )
    plain = array("Q")
    for one in step.outputs:
        has_more = one.finish or one.cached_tokens or one.logprobs or one.prompt_logprobs
        if len(one.tokens) == 1 and not has_more:
            plain.extend((one.id, one.attempt, one.position, one.tokens[0]))
            continue
        fields = {name: getattr(one, name) for name in one.__slots__}
        for name in ("logprobs", "prompt_logprobs"):
            if (arrays := fields[name]) is not None:
                fields[name] = {key: getattr(arrays, key).tobytes() for key in arrays.__slots__}
        message.outputs.add(**fields | {"vector": _pack("f", one.vector)})
    message.plain_outputs = plain.tobytes()
    return message


def decode_step(step: pb.StepOutput) -> StepOutput:
    numbers = iter(array("Q", step.plain_outputs))
    outputs = [
        RequestOutput(request_id, attempt, position, [token])
        for request_id, attempt, position, token in zip(*[numbers] * 4, strict=True)
    ]
    stats = step.stats
    return StepOutput(
        outputs + list(map(_decode_output, step.outputs)),
        EngineStats(*[getattr(stats, name) for name in EngineStats._fields]),
        step.admitted[:],
        CacheEvents(step.blocks.lost[:], step.blocks.gained[:]),
        CacheEvents(step.tails.lost[:], step.tails.gained[:]),
        step.preempted[:],
        step.drafted_tokens,
        step.accepted_tokens,
        step.seconds,
        step.preemptions,
    )


def _decode_output(output: pb.RequestOutput) -> RequestOutput:
    fields: dict[str, Any] = fields_of(output) | {
        "tokens": output.tokens[:],
        "vector": array("f", output.vector),
    }
    for name in fields.keys() & {"logprobs", "prompt_logprobs"}:
        sent, fields[name] = fields[name], Logprobs()
        for key in Logprobs.__slots__:
            getattr(fields[name], key).frombytes(getattr(sent, key))
    return RequestOutput(**fields)


def _pack(code: str, numbers: Sequence[Any]) -> bytes:
    return (numbers if isinstance(numbers, array) else array(code, numbers)).tobytes()
