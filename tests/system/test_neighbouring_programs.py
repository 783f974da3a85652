"""What stands around a server: a real gateway, a real Prometheus, and checkers of our files."""

import json
import re
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path

import pytest
from hosts import Program
from networks import Network, events
from servers import PADDOCK

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy/monitoring"
URL, GATEWAY, PROMETHEUS = (f"http://127.0.0.1:{port}" for port in (8000, 30000, 9090))


@pytest.fixture(scope="module")
def network(real_model):
    """With a server in it."""
    flags = ["--served-model-name", "smol", "--kv-cache-size", "64MiB", "--workers", 1]
    with Network() as made, Program(*made.prefix, PADDOCK, "serve", real_model, *flags) as server:
        server.wait_until(lambda: made.answers(f"{URL}/health"))
        yield made


def test_the_smg_gateway_streams_a_chat(network, real_model):
    chat = {"model": "smol", "messages": [{"role": "user", "content": "Name a colour."}]}
    chat |= {"temperature": 0, "max_tokens": 24}
    direct = network.json(f"{URL}/v1/chat/completions", chat)
    with Program(
        *(*network.prefix, Path(sys.executable).with_name("smg"), "launch"),
        *("--host", "127.0.0.1", "--port", 30000, "--prometheus-host", "127.0.0.1"),
        *("--worker-urls", "grpc://127.0.0.1:50051", "--tokenizer-path", real_model),
        env={"HF_HUB_OFFLINE": "1"},
    ) as gateway:
        gateway.wait_until(lambda: network.answers(f"{GATEWAY}/readiness"))
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = events(network.open(f"{GATEWAY}/v1/chat/completions", chat | streaming))
        whole = network.json(f"{GATEWAY}/v1/chat/completions", chat)
        [expected], choices = direct["choices"], [chunk["choices"][0] for chunk in chunks]
        texts = [choice["delta"].get("content") or "" for choice in choices]
        assert len(texts) > 3
        assert "".join(texts) == expected["message"]["content"]
        assert whole["choices"][0]["message"]["content"] == expected["message"]["content"]
        assert choices[-1]["finish_reason"] == expected["finish_reason"]
        for count in ("prompt_tokens", "completion_tokens"):
            assert last["usage"][count] == whole["usage"][count] == direct["usage"][count]


def test_prometheus_has_data_for_every_panel_and_every_rule(network, tmp_path):
    scrape = {"job_name": "paddock", "static_configs": [{"targets": ["127.0.0.1:8000"]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
    config["rule_files"] = [str(MONITORING / "alerts.yaml")]
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]

    def ask(query):
        query = re.sub(r"\$job|\$instance", ".*", query).replace("$__rate_interval", "1m")
        address = f"{PROMETHEUS}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        return network.json(address)["data"]["result"]

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with Program(
        *network.prefix, *command, "--web.listen-address=127.0.0.1:9090", cwd=tmp_path
    ) as prometheus:
        prometheus.wait_until(lambda: network.answers(f"{PROMETHEUS}/-/ready"))
        prometheus.wait_until(lambda: ask("paddock_worker_ready == 1") or time.sleep(0.5))
        network.json(f"{URL}/v1/completions", {"prompt": "The river", "max_tokens": 4})
        rate = "rate(paddock_generated_tokens_total[1m]) > 0"
        prometheus.wait_until(lambda: ask(rate) or time.sleep(0.5))
        assert queries and [query for query in queries if not ask(query)] == []

        [group] = network.json(f"{PROMETHEUS}/api/v1/rules")["data"]["groups"]
        texts = [*queries, *(rule["query"] for rule in group["rules"])]
        texts.append((ROOT / "deploy/helm/paddock/templates/autoscaler.yaml").read_text())
        names = set(re.findall(r"paddock_\w+", " ".join(texts)))
        assert [name for name in names if not ask(name)] == []


def test_every_alert_fires_when_it_should():
    cases = Path(__file__).with_name("alert_cases.yaml")
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    alerts = set(re.findall(r"- alert: (\w+)", (MONITORING / "alerts.yaml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", cases.read_text()))


def test_the_systemd_units_are_valid(tmp_path):
    for unit in (ROOT / "deploy/systemd").iterdir():
        (copy := tmp_path / unit.name).write_text(
            unit.read_text().replace("/opt/paddock/bin/paddock", PADDOCK)
        )
        result = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
        assert result.returncode == 0 and unit.name not in result.stderr, result.stderr


def test_the_release_workflow_is_valid():
    subprocess.run(["actionlint", ROOT / ".github/workflows/release.yaml"], check=True)
