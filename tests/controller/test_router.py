"""Routing and replay, without processes."""

from engines import make_request

from paddock.affinity import Placement
from paddock.block_hash import extend_hashes
from paddock.controller.fleet.router import Router
from paddock.controller.fleet.worker import Worker
from paddock.controller.metrics import Metrics
from paddock.proto import worker_pb2 as pb


class Job:
    def __init__(self, number, prompt=(1,)):
        self.request = make_request(number, prompt)
        self.error = None

    def accept(self, update):
        self.request.output.extend(update.tokens)
        return True

    def fail(self, error):
        self.error = error


def make_router(*threads):
    workers = []
    for count in threads:
        placement = Placement(cpus=(0,), thread_cpus=((0,),) * count, memory_nodes=(0,))
        workers.append(Worker(len(workers), placement, pb.Load(block_size=16, blocks=10)))
        workers[-1].state = "ready"
    return Router(workers, Metrics()), workers


def test_load_follows_the_size_of_each_worker():
    router, workers = make_router(1, 3)
    for number in range(8):
        router.submit(Job(number))
    assert [len(worker.jobs) for worker in workers] == [2, 6]


def test_among_equals_the_worker_with_the_prefix_wins():
    router, workers = make_router(1, 1)
    hashes = []
    extend_hashes(hashes, [7] * 40, 16)
    workers[1].apply(pb.Step(gained_blocks=hashes))
    router.submit(Job(1, [7] * 40))
    assert list(workers[1].jobs) == [1]


def test_a_stale_attempts_tokens_are_dropped():
    router, [worker] = make_router(1)
    router.submit(job := Job(1))
    router.worker_lost(worker)
    updates = [pb.Update(id=1, attempt=0, tokens=[5]), pb.Update(id=1, attempt=1, tokens=[6])]
    worker.apply(pb.Step(updates=updates))
    assert job.request.output == [6]


def test_a_job_waits_for_a_worker_unless_it_is_cancelled():
    router, [worker] = make_router(1)
    worker.state = "restarting"
    kept, cancelled = Job(1), Job(2)
    router.submit(kept)
    router.submit(cancelled)
    router.cancel(cancelled)
    assert (router.queued, worker.jobs) == (1, {})
    worker.state = "ready"
    router.worker_ready()
    assert (router.queued, worker.jobs) == (0, {1: kept})


def test_only_a_job_that_never_advances_is_given_up():
    router, [worker] = make_router(1)
    stuck, advancing = Job(1), Job(2)
    router.submit(stuck)
    router.submit(advancing)
    for _ in range(20):
        advancing.request.output.append(1)
        router.worker_lost(worker)
    assert (stuck.error.code, advancing.error, list(worker.jobs)) == ("UNAVAILABLE", None, [2])
