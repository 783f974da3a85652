"""A router whose workers are only what a test says of them."""

import itertools
from dataclasses import replace

from engines import SMALL, make_request, spec_of

from paddock.affinity import Placement
from paddock.contract.block_hash import extend_hashes
from paddock.contract.outputs import CacheEvents, EngineStats, RequestOutput, StepOutput
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.routing import job
from paddock.controller.routing.router import Router
from paddock.controller.routing.worker import Worker

numbers = itertools.count(1)


def hashes_of(tokens):
    hashes = []
    extend_hashes(hashes, tokens, 16)
    return hashes


class Job(job.Job):
    def __init__(self, prompt=(1,), **more):
        super().__init__(make_request(next(numbers), prompt, **more), hashes_of(prompt))
        self.error = None

    def accept(self, output):
        self.output.extend(output.tokens)
        return not output.finish

    def fail(self, error):
        self.error = error


def make_router(*threads, places=64, blocks=10_000, spec=None, **options):
    router = Router(Metrics(), **options)
    config = replace(SMALL, blocks=blocks, max_num_batched_tokens=1024, max_num_seqs=places)
    for number, count in enumerate(threads):
        placement = Placement.of_threads([[0]] * count)
        router.workers.append(Worker(number, placement, config, spec or spec_of()))
        router.workers[-1].state = "ready"
    return router, router.workers


def send(router, *jobs):
    for one in jobs:
        router.submit([one])
    return [one.worker and one.worker.id for one in jobs]


def step(router, worker, finishing=(), blocks=((), ()), tails=((), ()), **stats):
    """The worker has started all its jobs, and gives each a token."""
    outputs = [
        RequestOutput(number, one.attempt, one.length, [1], finish="length" * (one in finishing))
        for number, one in worker.jobs.items()
    ]
    events = CacheEvents(*blocks), CacheEvents(*tails)
    router.take_step(worker, StepOutput(outputs, EngineStats(**stats), list(worker.jobs), *events))
