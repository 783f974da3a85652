"""What the router believes of a model's states or windows is what the engine then does."""

import pytest
from engines import SMALL, make_engine, make_request
from tiny_families import save_family

from paddock.affinity import Placement
from paddock.contract.block_hash import extend_hashes
from paddock.controller.metrics.prometheus import Metrics
from paddock.controller.routing import job
from paddock.controller.routing.router import Router
from paddock.controller.routing.worker import Worker


class Job(job.Job):
    def __init__(self, number, prompt):
        request = make_request(number, prompt, 3)
        extend_hashes(hashes := [], prompt, 16, request.namespace)
        super().__init__(request, hashes)

    def accept(self, output):
        self.output.extend(output.tokens)
        return not output.finish


@pytest.fixture
def routed(tmp_path, request):
    engine = make_engine(save_family(tmp_path, request.param), max_model_len=512)
    worker = Worker(0, Placement.of_threads([[0]]), SMALL, engine.backend.store.spec)
    worker.state, router = "ready", Router(Metrics())
    router.workers.append(worker)

    def serve(*jobs):
        router.submit(jobs)
        most = len(worker.jobs)
        while worker.jobs:
            engine.take(worker.take_work())
            router.take_step(worker, engine.step())
        return most

    def believed_and_real(prompt):
        one = Job(0, prompt)
        believed = len(prompt) - worker.need(one, len(prompt)).tokens
        serve(one)
        return believed, one.cached_tokens

    return serve, believed_and_real


@pytest.mark.parametrize("routed", ["gemma3", "mistral"], indirect=True)
def test_the_router_knows_its_windows(routed):
    serve, believed_and_real = routed
    shared = list(range(3, 163))
    assert believed_and_real(shared + [7] * 200) == (0, 0)
    assert believed_and_real(shared + [8] * 5) == (160, 160)  # while there is room, all is kept
    assert believed_and_real([5] * 400) == (0, 0)
    serve(*(Job(n, [n + 6] * 400) for n in range(11)))
    assert believed_and_real([5] * 300) == (0, 0)
    assert believed_and_real(shared + [7] * 200) == (352, 352)


@pytest.mark.parametrize("routed", ["qwen3.5"], indirect=True)
def test_the_router_knows_its_slots_and_snapshots(routed):
    serve, believed_and_real = routed
    shared = list(range(3, 67))
    assert believed_and_real(shared + [7] * 40) == (0, 0)
    assert believed_and_real(shared + [7] * 40) == (96, 96)
    assert believed_and_real(shared + [8] * 40) == (0, 0)  # the blocks are there, but no state
    assert believed_and_real(shared + [9] * 40) == (64, 64)
    assert serve(*(Job(n, [n + 3]) for n in range(20))) == 12
    assert believed_and_real(shared + [9] * 40) == (0, 0)
