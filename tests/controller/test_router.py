"""Routing and replay, without processes."""

from dataclasses import replace

import pytest
from engines import spec_of
from routers import Job, hashes_of, make_router, send, step

from paddock.contract.errors import RequestError
from paddock.contract.outputs import RequestOutput, StepOutput
from paddock.contract.requests import Content, Insert

PREFIX = [7] * 640


@pytest.mark.parametrize(
    ("routing", "shares"), [("cost", [4, 12]), ("least-loaded", [4, 12]), ("round-robin", [8, 8])]
)
def test_load_follows_the_size_of_each_worker(routing, shares):
    router, workers = make_router(1, 3, routing=routing)
    send(router, *(Job([n] * 100) for n in range(16)))
    assert [len(worker.jobs) for worker in workers] == pytest.approx(shares, abs=1)


def test_a_worker_that_is_measured_to_be_slow_gets_less():
    router, workers = make_router(1, 1)
    for worker, seconds in zip(workers, (0.04, 0.01), strict=True):
        step(router, worker, progress=1, least_seconds=seconds, token_seconds=seconds)
    send(router, *(Job([n] * 50) for n in range(20)))
    assert [len(worker.jobs) for worker in workers] == pytest.approx([4, 16], abs=1)


def test_an_evicted_prefix_draws_requests_while_its_tier_has_room_for_it():
    router, workers = make_router(1, 1)
    workers[1].learn_tiers(400, False, workers)
    step(router, workers[1], blocks=((), hashes_of(PREFIX)))
    step(router, workers[1], blocks=(hashes_of(PREFIX), ()))
    assert send(router, first := Job(PREFIX)) == [1]
    step(router, workers[1], [first], blocks=((), hashes_of([8] * 16_000)))
    assert send(router, Job(PREFIX)) == [0]


def test_a_prefix_is_known_from_block_events_until_it_is_evicted():
    router, workers = make_router(1, 1)
    step(router, workers[1], blocks=((), hashes_of(PREFIX)))
    assert send(router, first := Job(PREFIX)) == [1]
    step(router, workers[1], [first], blocks=(hashes_of(PREFIX), ()))
    assert send(router, Job(PREFIX)) == [0]


def test_a_prefix_is_known_from_what_was_just_sent():
    router, _ = make_router(1, 1)
    jobs = [Job([*prefix, n]) for n, prefix in enumerate([PREFIX, [8] * 640, [8] * 640, PREFIX])]
    assert send(router, *jobs) == [0, 1, 1, 0]


def test_a_job_waits_for_its_prefix_and_blocks_nobody():
    router, workers = make_router(1, 1, places=4)
    step(router, workers[0], blocks=((), hashes_of(long := [7] * 4000)))
    running = [Job([*long, n]) for n in range(4)]
    assert send(router, *running) == [0] * 4
    assert send(router, waiting := Job([*long, 9]), Job()) == [None, 1]
    step(router, workers[0], running[:1])
    assert waiting.worker is workers[0]


def test_a_hot_prefix_spreads_when_its_worker_is_full():
    router, workers = make_router(1, 1, places=4)
    send(router, *(Job([*PREFIX, n]) for n in range(8)))
    assert len(workers[0].jobs) == 4
    assert workers[1].jobs


def test_patience_for_a_prefix_ends():
    router, workers = make_router(1, 1, places=1)
    send(router, Job(long := [7] * 4000))
    step(router, workers[0])
    assert send(router, waiting := Job(long)) == [None]
    waiting.patient_until = 0
    router.dispatch()
    assert waiting.worker is workers[1]


def test_jobs_wait_in_the_controller_while_blocks_are_short():
    router, [worker] = make_router(1, blocks=40)
    assert send(router, first := Job(PREFIX), second := Job([8] * 640)) == [0, None]
    step(router, worker, [first])
    assert second.worker is worker


def test_the_queue_is_bounded_and_keeps_the_most_urgent():
    router, [worker] = make_router(1, max_queued=2)
    worker.state = "restarting"
    send(router, ordinary := Job(), idle := Job(priority=5))
    with pytest.raises(RequestError, match="overloaded") as raised:
        router.make_room(5)
    assert (raised.value.code, raised.value.retry_after) == ("RESOURCE_EXHAUSTED", 1)
    router.make_room(-1)
    send(router, urgent := Job(priority=-1))
    worker.state = "ready"
    router.stop_refusing()
    assert (idle.error.code, list(worker.jobs.values())) == (
        "RESOURCE_EXHAUSTED",
        [urgent, ordinary],
    )


def test_an_urgent_job_is_sent_to_a_worker_that_is_full_of_idle_ones():
    router, _ = make_router(1, places=2)
    assert send(router, *(Job(priority=level) for level in (9, 9, 9, 0))) == [0, 0, None, 0]


def test_a_stale_attempts_tokens_are_dropped():
    router, [worker] = make_router(1)
    send(router, one := Job())
    router.worker_lost(worker)
    outputs = [RequestOutput(one.id, n, one.length, [5 + n]) for n in range(2)]
    router.take_step(worker, StepOutput(outputs))
    assert list(one.output) == [6]


def test_a_job_waits_for_a_worker_unless_it_is_cancelled():
    router, [worker] = make_router(1)
    worker.state = "restarting"
    send(router, kept := Job(), cancelled := Job())
    router.withdraw(cancelled)
    assert (router.queued, worker.jobs) == (1, {})
    worker.state = "ready"
    router.stop_refusing()
    assert (router.queued, list(worker.jobs.values())) == (0, [kept])


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("place", [0, 3, 6])
def test_only_the_job_that_kills_workers_fails(count, place):
    router, workers = make_router(*[1] * count)
    jobs = [Job([n]) for n in range(7)]
    send(router, *jobs)
    for worker in workers * 40:
        if jobs[place].worker is worker:
            worker.state = "restarting"
            router.worker_lost(worker)
        elif worker.state == "restarting":
            worker.state = "ready"
            router.stop_refusing()
        else:
            worker.ready_at -= 10
            step(router, worker, [one for one in jobs if len(one.output) >= 5])
    assert "kills the worker" in str(jobs.pop(place).error)
    assert [(one.error, len(one.output)) for one in jobs] == [(None, 6)] * 6


def test_nobody_is_blamed_while_workers_die_young_by_themselves():
    router, [worker] = make_router(1)
    send(router, one := Job())
    for _ in range(20):
        router.worker_lost(worker)
    worker.ready_at -= 10
    step(router, worker)
    assert (one.error, one.worker) == (None, worker)


def test_a_job_that_advances_survives_any_number_of_losses():
    router, [worker] = make_router(1)
    send(router, one := Job())
    for _ in range(20):
        step(router, worker)
        router.worker_lost(worker)
    assert (one.error, one.worker) == (None, worker)


def test_a_replay_prefers_the_instruction_set_that_began_it():
    router, workers = make_router(1, 8, 1)
    for worker, kernels in zip(workers, ["avx2", "sve256", "avx2"], strict=True):
        worker.instruction_set = kernels
    workers[0].start(begun := Job())
    step(router, workers[0])
    for lost, heir in [(0, 2), (2, 1)]:
        workers[lost].state = "restarting"
        router.worker_lost(workers[lost])
        assert begun.worker is workers[heir]


def test_a_suspect_is_tried_on_the_instruction_set_that_began_it():
    router, [stepped_down, *others] = make_router(1, 1, 1, 1)
    stepped_down.instruction_set = "avx512-vnni"
    for worker in others:
        worker.instruction_set = "amx"
    others[0].start(begun := Job())
    step(router, others[0])
    for _ in range(2):
        lost, lost.state = begun.worker, "restarting"
        router.worker_lost(lost)
    assert (begun.losses, begun.worker.instruction_set) == (2, "amx")


def image_job(digest, first_token):
    """Its text differs from the first token on, so no block of it is shared."""
    insert = Insert(position=1, tokens=3000, digest=digest)
    one = Job([first_token] * 3010, inserts=[insert])
    one.contents, one.encoder_costs = (
        [Content(digest, b"")],
        {digest + one.request.namespace: 50_000},
    )
    return one


def test_an_image_goes_where_it_has_been_encoded():
    router, workers = make_router(1, 1)
    first = [image_job(b"cat", 1), image_job(b"dog", 2)]
    assert send(router, *first) == [0, 1]
    for worker in workers:
        step(router, worker, finishing=first)
    assert send(router, image_job(b"dog", 3), image_job(b"dog", 4)) == [1, 1]
    assert list(workers[1].take_work().contents) == [b"dog"]


def test_text_does_not_queue_behind_an_image():
    router, _ = make_router(1)
    assert send(router, image_job(b"cat", 1), Job()) == [0, 0]


RECURRENT = replace(spec_of(), states={None: slice(16)}, state_floats=16)


def test_a_worker_without_a_free_state_slot_has_no_room():
    router, workers = make_router(8, 1, blocks=63, spec=RECURRENT)
    jobs = [Job([n]) for n in range(17)]
    assert sorted(send(router, *jobs), key=str) == [*[0] * 8, *[1] * 8, None]
    step(router, workers[1], list(workers[1].jobs.values())[:1])
    assert jobs[-1].worker is workers[1]


def test_a_recurrent_prefix_is_a_hit_only_up_to_its_last_snapshot():
    router, workers = make_router(1, 1, spec=RECURRENT)
    names, prompt = hashes_of(PREFIX), [*PREFIX, 1]
    step(router, workers[0], blocks=((), names))
    step(router, workers[1], blocks=((), names[:20]), tails=((), [names[9]]))
    assert [worker.need(Job(prompt), 641).tokens for worker in workers] == [641, 481]
    assert send(router, first := Job(prompt)) == [1]
    assert workers[1].need(Job(prompt), 641).tokens == 1  # it is about to have that snapshot
    step(router, workers[1], tails=([names[9]], ()))
    assert (first.worker, workers[1].need(Job(prompt), 641).tokens) == (workers[1], 641)


def test_large_requests_wait_until_the_worker_has_memory_for_them():
    router, [worker] = make_router(1, places=256, blocks=1000)
    jobs = [Job(grammar="a" * (1 << 20)) for _ in range(100)]
    router.submit(jobs)
    for _ in range(20):
        worker.take_work()
        step(router, worker)
    assert 40 < (held := len(worker.jobs)) < 50
    assert send(router, Job(priority=-1)) == [0]
    step(router, worker, jobs[:5])
    assert (router.queued, any(one.error for one in jobs)) == (100 - held - 5, False)


def test_a_worker_that_is_left_stays_until_its_jobs_have_read_their_blocks():
    def leave(worker):
        step(router, worker)
        worker.is_drained = True
        router.evacuate(worker)

    def donors(worker):
        return [(one.donor, one.donor_ticket) for one in worker.take_work().requests]

    router, workers = make_router(1, 1, 1, 1)
    (first, unlike, far, sibling), jobs = workers, [Job(range(n, 999)) for n in range(2)]
    for worker, host, kind in zip(workers, "xxyx", "abaa", strict=True):
        worker.host, worker.cache_format = host, kind
        worker.cache_address, worker.ticket = f"cache {worker.id}", f"ticket {worker.id}"
        worker.is_drained = worker is not first
    send(router, *jobs)
    for worker in workers:
        worker.is_drained = False
    leave(first)
    assert donors(sibling) == [("cache 0", "")] * 2
    router.withdraw(jobs[0])
    assert first.is_donating
    leave(sibling)
    assert (first.is_donating, sibling.is_donating) == (False, True)
    assert donors(far) == [("", "ticket 3")]
    leave(far)
    assert donors(unlike) == [("", "")]
    assert not far.is_donating
