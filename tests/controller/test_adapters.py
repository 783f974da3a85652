"""LoRA adapters on a real server, and in the router."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from changing import ASKED, SMALL, answer_of, paddock_plan, streamed, under_load
from routers import Job, make_router, send, step
from servers import Server, assert_one_line_error, run_paddock
from tiny_adapters import save_adapter
from tiny_models import TEMPLATE

import paddock
from paddock.contract.errors import PaddockError, RequestError
from paddock.controller.routing import adapter_slots
from paddock.controller.setting_sources import from_file, to_settings
from paddock.models.adapters.adapter import Adapter


@pytest.fixture(scope="module")
def tuned(versions, tmp_path_factory):
    """Each folder, with its answer."""
    folders = [tmp_path_factory.mktemp("tuned") for _ in range(3)]
    for seed, folder in enumerate(folders):
        save_adapter(versions[0], folder, seed, r=4 + 4 * (seed == 2))
    found = {folder: answer_of(folder) for folder in folders}
    assert len(set(map(tuple, found.values()))) == 3
    return found


def test_adapters_share_a_worker_and_outlive_it(versions, answers, tuned, tmp_path):
    (a, b, c), expected = tuned, dict(zip("abc", tuned.values(), strict=True))
    expected["m"] = expected[None] = answers[0]
    own = shutil.copytree(c, tmp_path / "c=1, copied")
    (own / "chat_template.jinja").write_text(f"Tuned. {TEMPLATE}")
    flags = ["--lora-modules", f"a={a}", f"b={b}", f"c={own}", "--max-loras", 2, *SMALL]
    with Server(versions[0], "--served-model-name", "m", *flags) as server:
        (own / "adapter_model.safetensors").write_bytes(b"training has gone on")
        cards = server.json("/v1/models")["data"]
        assert [(one["id"], one["parent"]) for one in cards][:2] == [("m", None), ("a", "m")]
        assert len({one["digest"] for one in cards}) == 4
        names = [*expected] * 3
        with ThreadPoolExecutor(len(names)) as threads:
            first = server.client.stream([5, 6, 7], model="a", **ASKED)
            with server.frozen():
                asked = threads.map(streamed, [server.client] * len(names), names)
            next(first)
            os.kill(server.workers[0].pid, signal.SIGKILL)
            assert list(asked) == [expected[name] for name in names]
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        replies = [server.json("/v1/chat/completions", chat | {"model": n}) for n in "mac"]
        assert [one["model"] for one in replies] == list("mac")
        plain, same, longer = (one["usage"]["prompt_tokens"] for one in replies)
        assert plain == same < longer
        assert server.metric('paddock_generated_tokens_total{model="b"}') == 900
        assert server.metric('vllm:lora_requests_info{max_lora="2"}')
        assert list(server.client.status().models[0].adapters) == list("abc")


def test_adapters_come_and_go_under_load(versions, answers, tuned, tmp_path):
    (a, b, c), (first, second, third) = tuned, tuned.values()
    stray = shutil.copytree(b, tmp_path / "stray")
    config = json.loads((file := stray / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": str(versions[1])}))
    with Server(versions[0], "--served-model-name", "m", *SMALL) as server:
        client, port = server.client, ("--grpc-port", server.grpc_port)
        with under_load(client, "m") as seen:
            assert run_paddock("load", a.name, "--name", "x", *port, cwd=a.parent).returncode == 0
            with under_load(client, "x") as adapted:
                [pid] = [one.pid for one in server.workers if one.id == 1]
                with pytest.raises(RequestError, match="put it on m with --base-model m"):
                    client.load(str(stray), name="x")
                client.load(str(stray), name="x", settings={"base-model": "m"})
                assert streamed(client, "x") == second
                assert server.workers[-1].pid == pid
                client.load(str(c), name="larger")
                assert [streamed(client, one) for one in ("larger", "x")] == [third, second]
            with pytest.raises(RequestError, match="'x' is the name of an adapter on m"):
                client.load(str(versions[1]), name="x")
            client.unload("x")
            with pytest.raises(RequestError, match="not served"):
                streamed(client, "x")
        assert all(one == answers[0] for one in seen)
        assert all(one in (first, second) for one in adapted)


def test_an_adapter_finds_its_base_or_says_why_not(versions, tuned, tiny_model, tmp_path):
    folder = next(iter(tuned))
    sizes = [
        paddock_plan(*more, *SMALL)["workers"][0]["peak_bytes"]
        for more in ([versions[0]], [folder, "--max-loras", 1], [versions[0], folder])
    ]
    assert sizes[0] < sizes[1] < sizes[2]
    lost = shutil.copytree(folder, tmp_path / "lost")
    config = json.loads((file := lost / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": "/gone"}), "utf-16")
    assert_one_line_error(run_paddock("plan", lost), "/gone, is not there", "--base-model")
    assert answer_of(lost, base_model=versions[0]) == tuned[folder]
    tokens = {"added_tokens": [{"id": 500, "content": "<|new|>"}]}
    (lost / "tokenizer.json").write_text(json.dumps(tokens))
    (lost / "chat_template.jinja").write_text(f"<|new|>{TEMPLATE}")
    with pytest.raises(PaddockError, match="which its base lacks"):
        paddock.Engine(lost, base_model=versions[0])
    with pytest.raises(PaddockError, match="is not an adapter"):
        paddock.Engine(versions[0], lora_modules={"a": tiny_model})


@pytest.mark.parametrize(
    "text",
    [
        "[a=x/1, 'b=y, z']",
        "{a: x/1, b: 'y, z'}",
        "[{name: a, path: x/1}, {name: b, path: 'y, z'}]",
    ],
)
def test_a_file_may_list_adapters_in_any_usual_way(tmp_path, text):
    (file := tmp_path / "paddock.yaml").write_text(f"lora-modules: {text}")
    assert to_settings(from_file(file).shared).models.lora_modules == (("a", "x/1"), ("b", "y, z"))


def adapted(adapter):
    job = Job(adapter=adapter.digest)
    job.adapter = adapter
    return job


def test_a_request_goes_where_its_adapter_is_and_follows_its_parts(tuned, monkeypatch):
    monkeypatch.setattr(adapter_slots, "ADAPTER_PART_BYTES", 10_000)
    a, b, _ = map(Adapter.open, tuned)
    router, workers = make_router(1, 1)
    router.keep_adapters({a.digest, b.digest})
    assert send(router, *(jobs := [adapted(a), adapted(b), Job()])) == [0, 1, 0]
    sent = []
    while not sent or not any(one.adapter for one in sent[-1].requests):
        sent.append(workers[0].take_work())
        assert not workers[0].take_work().adapter_parts  # one for each step
        step(router, workers[0])
    assert [one.id for one in sent[0].requests] == [jobs[2].id]
    pairs = [pair for work in sent for part in work.adapter_parts for pair in part.pairs]
    assert pairs == [pair.read() for pair in a.pairs]
    for worker in workers:
        step(router, worker, finishing=jobs)
    assert send(router, adapted(b), adapted(a)) == [1, 0]
    router.keep_adapters({b.digest})
    assert not workers[0].take_work().dropped_adapters
    step(router, workers[0], finishing=list(workers[0].jobs.values()))
    assert workers[0].take_work().dropped_adapters == [a.digest]


def test_busy_adapters_do_not_keep_another_out(tuned):
    a, b, c = map(Adapter.open, tuned)
    router, [worker] = make_router(1)
    worker.config = replace(worker.config, max_loras=2)
    step(router, worker)
    assert send(router, *(jobs := [adapted(one) for one in (a, b, b, c)])) == [0, 0, 0, None]
    assert send(router, later := adapted(a), adapted(b), Job()) == [None, 0, 0]
    step(router, worker, finishing=jobs[:1])
    assert (jobs[3].worker, later.worker) == (worker, None)
