"""Engines in the test's own process."""

from collections import defaultdict
from dataclasses import dataclass, field

from paddock.affinity import Placement
from paddock.proto import worker_pb2 as pb
from paddock.worker.loading import load_engine


def make_engine(folder, threads=1, **changes):
    settings = {
        "backend": "native",
        "weights": "bf16",
        "kv_format": "f16",
        "instruction_set": "auto",
        "block_size": 16,
        "blocks": 256,
        "max_model_len": 2048,
        "token_budget": 512,
        "max_sequences": 64,
        "prefix_caching": True,
    }
    unpinned = Placement(cpus=(), thread_cpus=((),) * threads, memory_nodes=())
    return load_engine(pb.Load(model_path=str(folder), **settings | changes), unpinned)


def make_request(number, prompt, max_tokens=8, temperature=0.0, top_k=0, top_p=1.0, seed=0, **more):
    sampling = pb.Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    return pb.Request(id=number, prompt=prompt, max_tokens=max_tokens, sampling=sampling, **more)


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    vector: list = field(default_factory=list)
    finish: int = 0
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
            engine.add(pending.pop(0)[1], contents)
        report = engine.step()
        engine.scheduler.audit()
        step += 1
        preemptions += report.preemptions
        for update in report.updates:
            outcome = outcomes[update.id]
            outcome.tokens += update.tokens
            outcome.steps += 1
            outcome.scores += update.scores
            outcome.prompt_scores += update.prompt_scores
            outcome.vector += update.vector
            outcome.cached_tokens += update.cached_tokens
            outcome.finish, outcome.error = update.finish, update.error
    assert engine.room().used_blocks == 0
    return dict(outcomes), preemptions


def prompt_logprobs(engine, tokens):
    outcomes, _ = run(engine, [make_request(1, tokens, max_tokens=0, prompt_logprobs=0)])
    return [score.logprob for score in outcomes[1].prompt_scores]
