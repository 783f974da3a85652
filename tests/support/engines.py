"""Engines in the test's own process. `run` talks to them through the link's codec."""

from collections import defaultdict
from dataclasses import dataclass, field, fields, replace

from paddock.affinity import Placement
from paddock.contract import wire
from paddock.contract.engine_config import EngineConfig
from paddock.contract.requests import EngineRequest, Generate, Work
from paddock.contract.sampling import SAMPLING_TYPES, SamplingParams
from paddock.contract.supervision import ModelAddress
from paddock.models.graph.cache import CacheSpec
from paddock.worker.loading import load_engine

SMALL = EngineConfig(
    weights="bf16",
    blocks=256,
    max_model_len=2048,
    max_num_batched_tokens=512,
    max_num_seqs=64,
    prompt_lookup=False,
    draft_head=False,
)


def make_engine(folder, threads=1, draft=None, **changes):
    """`threads` may be a number for each team."""
    teams = [threads] if isinstance(threads, int) else threads
    unpinned = Placement.of_threads(*([()] * count for count in teams))
    models = [
        one if isinstance(one, ModelAddress) else ModelAddress(str(one))
        for one in filter(None, [folder, draft])
    ]
    return load_engine(replace(SMALL, **changes), models, unpinned)


def spec_of(*windows):
    """For a cache without a model."""
    return CacheSpec("f16", 16, windows or (0,), 1, 64, {}, {}, 0)


def make_request(number, prompt, max_tokens=8, temperature=0.0, **more):
    def taken(names):
        return {name: more.pop(name) for name in names if name in more}

    sampling = SamplingParams(temperature, **taken(SAMPLING_TYPES))
    task = Generate(max_tokens, sampling, **taken(one.name for one in fields(Generate)))
    return EngineRequest(number, list(prompt), task, **more)


def biased(request, biases):
    task = request.task
    tokens, values = [*task.biased_tokens, *biases], [*task.biases, *biases.values()]
    return replace(request, task=replace(task, biased_tokens=tokens, biases=values))


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    vector: list = field(default_factory=list)
    finish: str = ""
    error: str = ""
    cached_tokens: int = field(default=0, compare=False)
    steps: int = field(default=0, compare=False)  # in which it gained tokens


def run(engine, requests, arrivals=None, contents=None):
    """Returns each request's outcome by id, and the number of preemptions."""
    pending = sorted(
        zip(arrivals or [0] * len(requests), requests, strict=True), key=lambda p: p[0]
    )
    outcomes, preemptions, step = defaultdict(Outcome), 0, 0
    while pending or not engine.is_idle():
        while pending and pending[0][0] <= step:
            work = Work([pending.pop(0)[1]], contents=contents or {})
            engine.take(wire.decode_work(wire.encode_work(work)))
        report = wire.decode_step(wire.encode_step(engine.step()))
        engine.scheduler.audit()
        step += 1
        preemptions += report.preemptions
        for output in report.outputs:
            outcome = outcomes[output.id]
            outcome.tokens += output.tokens
            outcome.steps += 1
            outcome.scores += output.logprobs or ()
            outcome.prompt_scores += output.prompt_logprobs or ()
            outcome.vector += output.vector
            outcome.cached_tokens += output.cached_tokens
            outcome.finish, outcome.error = output.finish, output.error
    assert engine.stats().used_blocks == 0
    return dict(outcomes), preemptions


def prompt_logprobs(engine, tokens):
    outcomes, _ = run(engine, [make_request(1, tokens, max_tokens=0, prompt_logprobs=0)])
    return [score.logprob for score in outcomes[1].prompt_scores]
