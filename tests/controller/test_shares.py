"""Keys with names: their shares under load, and their limits."""

import time

import pytest
from routers import Job, make_router, send, step
from servers import Server, assert_one_line_error, run_paddock

from paddock.contract.errors import RequestError
from paddock.controller.security.accounts import Account, Terms


def job_of(account, *arguments, **more):
    job = Job(*arguments, **more)
    job.account = account
    return job


def test_keys_that_both_flood_get_tokens_by_their_shares_whatever_their_priority():
    router, [worker] = make_router(1, places=4)
    accounts = {Account(Terms(share=3)): (5, 10), Account(): (-100, 40)}
    for account, (priority, tokens) in accounts.items():
        send(router, *(job_of(account, max_tokens=tokens, priority=priority) for _ in range(400)))
    served = dict.fromkeys(accounts, 0)
    for _ in range(800):
        for job in worker.jobs.values():
            served[job.account] += 1 + (not job.output)  # with the prompt
        step(router, worker, [j for j in worker.jobs.values() if len(j.output) + 1 == j.max_tokens])
    large, small = served.values()
    assert large / small == pytest.approx(3, rel=0.15)


def test_a_flood_fills_the_queue_and_another_key_still_goes_next():
    router, [worker] = make_router(1, places=2, max_queued=5)
    flooder, other = Account(), Account()
    send(router, *(flood := [job_of(flooder, priority=-100) for _ in range(7)]))
    with pytest.raises(RequestError, match="overloaded"):
        router.make_room(-100, 1, flooder)
    router.make_room(0, 1, other)
    assert flood[-1].error.code == "RESOURCE_EXHAUSTED"
    send(router, late := job_of(other))
    step(router, worker, flood[:1])
    assert late.worker is worker
    # Nor can the flood take its place in the worker.
    step(router, worker, flood[1:2])
    assert flood[2].engine_request().priority == late.engine_request().priority


def test_a_job_that_has_waited_long_goes_before_more_urgent_ones():
    router, [worker] = make_router(1, places=1)
    send(router, running := Job(), patient := Job(priority=9), first := Job(), Job())
    step(router, worker, [running])
    assert (first.worker, patient.worker) == (worker, None)
    patient.arrived = time.monotonic() - 61
    step(router, worker, [first])
    assert patient.worker is worker


def test_limits_hold_by_name_and_usage_is_counted(tiny_model, tmp_path):
    (keys := tmp_path / "keys").write_text(
        "old name=ann requests-per-minute=2  # about to be replaced\n"
        "new\tname=ann requests-per-minute=2\n"
        "b name=bob tokens_per_minute=10\n"
        "c name=cy models=x, y\n"
        "a plain key\n"
    )
    with Server(tiny_model, "--api-key-file", keys) as server:

        def ask(key):
            body = {"prompt": [5, 6, 7], "max_tokens": 9, "ignore_eos": True}
            with server.open("/v1/completions", body, {"x-api-key": key}) as reply:
                return reply.status, int(reply.headers.get("retry-after", 0))

        assert [ask(key)[0] for key in ("old", "new", "b", "a plain key")] == [200] * 4
        (first, seconds), (second, _) = ask("old"), ask("b")
        assert (first, second) == (429, 429)
        assert 1 < seconds <= 30
        assert ask("c")[0] == 404
        assert '"data":[]' in server.request("/v1/models", headers={"x-api-key": "c"})[1]
        assert server.metric('paddock_key_tokens_total{key="ann",kind="generated"}') == 18
        assert server.metric('paddock_key_requests_total{key="bob"}') == 1


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("secret nmae=a", "key 1 may be followed only by name="),
        ("secret\nsecret2 share=0", "the share of key 2"),
        ("secret name=a\nsecret2 name=a share=2", "must have the same limits"),
    ],
)
def test_a_faulty_key_file_is_refused_without_its_keys(tiny_model, tmp_path, lines, cause):
    (keys := tmp_path / "keys").write_text(lines)
    result = run_paddock("serve", tiny_model, "--api-key-file", keys)
    assert_one_line_error(result, cause)
    assert "secret" not in result.stderr.replace(str(keys), "")
