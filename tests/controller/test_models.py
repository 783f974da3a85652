"""Several models behind one port, and changes to them while it serves."""

import contextlib
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from changing import ASKED, SMALL, paddock_plan, states, streamed, under_load
from servers import Server, assert_one_line_error, is_gone, run_paddock, wait_until
from tiny_encoders import save_embedder

from paddock.contract.errors import RequestError

ROUNDS = int(os.environ.get("PADDOCK_TEST_ROLLOUTS", "3"))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


def test_a_request_chooses_by_name_or_by_its_task(versions, embedder, answers, tmp_path):
    (file := tmp_path / "paddock.yaml").write_text(
        f"""
        max-model-len: 100000
        kv-cache-size: 4MiB
        models:
          - {{model: {versions[0]}, name: a}}
          - {{model: {versions[1]}, name: b, weights: int8, max-model-len: 64}}
          - {embedder}
        """
    )
    with Server(f"--config={file}") as server:
        assert streamed(server.client, "a") == answers[0]
        models = {one.name: one for one in server.client.status().models}
        assert (models["b"].weights, models["b"].max_model_len) == ("int8", 64)
        assert server.json("/v1/embeddings", {"input": "Hi"})["model"] == str(embedder)
        with server.open("/v1/completions", {"prompt": "Hi", "model": "b"}) as reply:
            assert reply.headers["x-model-digest"] == models["b"].digest != models["a"].digest
        assert "name one of" in server.request("/v1/completions", {"prompt": "Hi"})[1]
        assert server.request("/v1/rerank", {"query": "a", "documents": ["b"]})[0] == 404
        assert server.metric('paddock_generated_tokens_total{model="a"}') == 300
        assert sorted(one.model for one in server.workers) == sorted(models)

        # On two cores they take turns, and a frozen one's turn must not hold the others up.
        [frozen] = [one.pid for one in server.workers if one.model == "a"]
        waiting = server.client.stream([5, 6, 7], model="a", **ASKED)
        next(waiting)
        os.kill(frozen, signal.SIGSTOP)
        assert server.client.generate("Hi", model="b", max_tokens=20, timeout=7).choices
        os.kill(frozen, signal.SIGKILL)
        assert list(waiting)

        file.write_text(
            f"kv-cache-size: 4MiB\nport: 9\nmodels: [{{model: {versions[1]}, name: a}}]"
        )
        result = run_paddock("reload", "--grpc-port", server.grpc_port)
        assert result.stdout.splitlines() == [
            f"{embedder} is unloaded.",
            "b is unloaded.",
            "a has its new settings.",
        ]
        assert streamed(server.client, None) == answers[1]
        file.write_text("api-key: new\nmodels: [{name: a}]")
        assert_one_line_error(run_paddock("reload", "--grpc-port", server.grpc_port), "line 2")
        wait_until(lambda: states(server) == [("a", "ready")])


def test_changes_under_load_fail_no_request_and_leave_nothing(versions, answers, tmp_path):
    chance, pids = random.Random(0), set()
    with Server(versions[0], "--served-model-name", "m", *SMALL) as server:
        client, controller = server.client, psutil.Process(server.process.pid)
        with under_load(server.client, "m") as seen:
            for number in range(1, ROUNDS + 1):
                pids |= {one.pid for one in server.workers}
                client.load(str(versions[number % 2]), name="m")
                assert streamed(client, "m") == answers[number % 2]
                copy = shutil.copytree(versions[0], tmp_path / f"other-{number}")
                client.load(str(copy), name="other")
                with contextlib.suppress(ProcessLookupError):
                    os.kill(chance.choice([one.pid for one in server.workers if one.pid]), 9)
                assert streamed(client, "other") == answers[0]
                client.unload("other")
        assert all(one in answers for one in seen)
        assert all(one in seen for one in answers)
        wait_until(lambda: states(server) == [("m", "ready")])
        [worker] = server.workers
        assert set(worker.cpus) == os.sched_getaffinity(0) or worker.threads > 2
        assert all(map(is_gone, pids - {worker.pid, 0}))
        wait_until(lambda: not [one for one in controller.open_files() if "other-" in one.path])


@pytest.mark.parametrize("workers", [1, 2])
def test_without_room_for_two_copies_it_goes_worker_by_worker(versions, answers, workers):
    flags = ["--workers", workers, "--served-model-name", "m", *SMALL]
    planned = paddock_plan(versions[0], *flags)
    needed = planned["controller_bytes"] + sum(one["peak_bytes"] for one in planned["workers"])
    with Server(versions[0], *flags, "--memory", needed + (32 << 20)) as server:
        most = []
        with under_load(server.client, "m") as seen, ThreadPoolExecutor(1) as thread:
            with pytest.raises(RequestError, match="nonsense"):
                server.client.load(
                    str(versions[1]), name="m", settings={"instruction-set": "nonsense"}
                )
            assert streamed(server.client, "m") == answers[0]
            loading = thread.submit(server.client.load, str(versions[1]), name="m")
            wait_until(lambda: most.append(len(server.workers)) or loading.done())
            loading.result()
            assert streamed(server.client, "m") == answers[1]
        assert max(most) == workers
        assert all(one in answers for one in seen)
        wait_until(lambda: [one.state for one in server.workers] == ["ready"] * workers)


def test_a_model_is_loaded_on_demand_and_let_go(versions, answers, tmp_path):
    with Server(versions[0], "--load-on-demand", "--idle-timeout", "300ms", *SMALL) as server:
        assert not server.workers
        assert server.request("/health")[0] == 200
        for _ in range(2):
            with ThreadPoolExecutor(3) as threads:
                assert (
                    list(threads.map(streamed, [server.client] * 3, [None] * 3)) == answers[:1] * 3
                )
            wait_until(
                lambda: states(server) == [(str(versions[0]), "idle")] and not server.workers
            )
        # Only an admin can have a model loaded that is not listed.
        assert (
            server.request("/v1/completions", {"prompt": "a", "model": str(versions[1])})[0] == 404
        )
        port = "--grpc-port", server.grpc_port
        assert_one_line_error(run_paddock("load", tmp_path, *port), "config.json")
        assert_one_line_error(run_paddock("unload", "x", *port), "no model is called 'x'")
        result = run_paddock(
            "load", versions[1].name, "--no-load-on-demand", *port, cwd=versions[1].parent
        )
        assert result.stdout.startswith(f"{versions[1].name} is loaded")
        assert streamed(server.client, versions[1].name) == answers[1]


def test_plan_shows_each_model_and_refuses_what_is_ambiguous(versions):
    planned = paddock_plan(*versions, *SMALL)
    first, second = ({*one["workers"][0]["cpus"]} for one in planned["models"].values())
    assert first.isdisjoint(second)
    assert run_paddock("plan", *versions).stdout.count("by its cost") == 2
    assert_one_line_error(run_paddock("plan", *versions, "--revision", "a"), "is for one model")
    assert_one_line_error(run_paddock("plan", *versions[:1] * 2), "two models are called")
