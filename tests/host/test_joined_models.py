"""Several models, and changes to them, on real joined hosts."""

import contextlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from changing import answer_of, room_for_one, states, streamed, under_load
from hosts import Host, controller, free_port, serving_hosts
from servers import is_gone, wait_until
from tiny_adapters import save_adapter

from paddock.contract.errors import RequestError


def placed(server):
    return sorted((one.model, one.host) for one in server.workers if one.state == "ready")


def test_each_host_runs_the_models_as_they_change(versions, answers, tmp_path):
    save_adapter(versions[0], tuned := tmp_path / "tuned")
    (file := tmp_path / "paddock.yaml").write_text(
        f"""
        max-model-len: 512
        models:
          - {{model: {versions[0]}, name: a, lora-modules: [tuned={tuned}]}}
          - {{model: {versions[1]}, name: b, kv-cache-size: 2MiB}}
          - {{model: {versions[1]}, name: lazy, load-on-demand: true, idle-timeout: 300ms}}
        """
    )
    port, everywhere = free_port(), [(model, host) for model in "ab" for host in "xy"]
    with controller(f"--config={file}", port) as main, Host(port, "x") as x, Host(port, "y"):
        x.wait_until(lambda: placed(main) == everywhere)
        client, by_model = main.client, {one.model: one for one in main.workers if one.host == "x"}
        assert set(by_model["a"].cpus).isdisjoint(by_model["b"].cpus)
        assert by_model["b"].kv_cache.total_blocks < by_model["a"].kv_cache.total_blocks
        assert streamed(client, "tuned") == answer_of(tuned)
        assert streamed(client, "lazy") == answers[1]
        wait_until(lambda: placed(main) == everywhere)

        with under_load(client, "b") as seen:
            with pytest.raises(RequestError, match=r"on [xy]: .*nonsense"):
                client.load(str(versions[0]), name="b", settings={"instruction-set": "nonsense"})
            assert streamed(client, "b") == answers[1]
            os.kill(by_model["b"].pid, signal.SIGKILL)
            client.load(str(versions[0]), name="b")
            assert streamed(client, "b") == answers[0]
            client.unload("a")
        assert all(one in answers for one in seen)
        wait_until(lambda: placed(main) == everywhere[2:] and is_gone(by_model["a"].pid))
        assert states(main) == [("b", "ready"), ("lazy", "idle")]
        wait_until(lambda: all(len(one.cpus) > 1 for one in main.workers))


def test_a_host_closes_the_files_of_what_is_replaced_unloaded_or_refused(versions, tmp_path):
    def held():
        files = psutil.Process(host.process.pid).open_files()
        return {Path(one.path).parent.name for one in files} & {"old", "other", "wrong"}

    old, other, wrong = (
        str(shutil.copytree(versions[0], tmp_path / name)) for name in ("old", "other", "wrong")
    )
    port = free_port()
    with controller(old, port, "--served-model-name", "m") as main, Host(port, "x") as host:
        host.wait_until(lambda: serving_hosts(main))
        main.client.load(other, name="other")
        assert held() == {"old", "other"}
        main.client.load(str(versions[1]), name="m")
        wait_until(lambda: held() == {"other"})
        main.client.unload("other")
        wait_until(lambda: not held())
        with pytest.raises(RequestError, match="nonsense"):
            main.client.load(wrong, name="m", settings={"instruction-set": "nonsense"})
        wait_until(lambda: not held())


def test_an_idle_model_is_ready_only_while_a_host_could_load_it(versions):
    with controller(versions[0], port := free_port(), "--load-on-demand") as main:
        assert main.request("/health")[0] == 503
        with Host(port, "x") as host:
            host.wait_until(lambda: main.request("/health")[0] == 200)
            assert not main.workers
        wait_until(lambda: main.request("/health")[0] == 503)


@pytest.mark.parametrize("names", ["x", "xy"])
def test_hosts_without_room_for_two_copies_take_turns(versions, answers, names):
    flags, port = ["--max-model-len", 512], free_port()
    tight = room_for_one(versions[0], *flags)
    with contextlib.ExitStack() as stack:
        main = stack.enter_context(
            controller(versions[0], port, "--served-model-name", "m", *flags)
        )
        hosts = [stack.enter_context(Host(port, name, *tight)) for name in names]
        hosts[0].wait_until(lambda: serving_hosts(main) == list(names))
        counts, wrong = [], {"instruction-set": "nonsense"}
        with under_load(main.client, "m") as seen, ThreadPoolExecutor(1) as thread:
            with pytest.raises(RequestError, match="nonsense"):
                main.client.load(str(versions[1]), name="m", settings=wrong)
            wait_until(lambda: serving_hosts(main) == list(names))
            loading = thread.submit(main.client.load, str(versions[1]), name="m")
            wait_until(lambda: counts.append(len(main.workers)) or loading.done())
            loading.result()
            assert streamed(main.client, "m") == answers[1]
        assert len(names) - 1 <= min(counts) <= max(counts) <= len(names)
        assert all(one in answers for one in seen)
        wait_until(lambda: serving_hosts(main) == list(names) and states(main) == [("m", "ready")])
