import json
import statistics
from itertools import pairwise

import pytest
from servers import Server, assert_one_line_error, run_paddock

from paddock.bench.datasets import read_tasks
from paddock.bench.report import summarise
from paddock.bench.targets import Timing
from paddock.bench.workloads import WORKLOADS, Task, arrival_times
from paddock.contract.errors import PaddockError

HI = [{"role": "user", "content": "Hi é"}]
RECORDS = [
    {"prompt": "café\u2028", "max_tokens": 3},
    {"prompt": [5, 6], "output_tokens": 4.0},
    {"messages": [*HI, {"role": "assistant", "content": "12345678"}]},
    {"conversations": [{"from": "gpt", "value": "x"}, {"from": "human", "value": "Hi é"}]},
    {"conversations": []},
]
TASKS = [Task("café\u2028", 3), Task([5, 6], 4), Task(HI, 2), Task(HI, 128)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def test_a_seed_changes_a_workloads_tokens_and_not_its_shape():
    one, other = (WORKLOADS["prefix"].tasks(1000, seed) for seed in (1, 2))
    assert {(len(task.prompt), task.output_tokens) for task in one + other} == {(800, 32)}
    assert len({tuple(task.prompt[:768]) for task in one + other}) == 8
    one, other = (WORKLOADS["chat"].tasks(1000, seed) for seed in (1, 2))
    assert [(len(p), n) for p, n in one] == [(len(p), n) for p, n in other]


@pytest.mark.parametrize("cv", [0, 1, 2])
def test_arrivals_have_the_rate_and_variation_asked_for(cv):
    gaps = [b - a for a, b in pairwise(arrival_times(20_000, 4, cv, seed=0))]
    assert statistics.mean(gaps) == pytest.approx(0.25, rel=0.05)
    assert statistics.stdev(gaps) / 0.25 == pytest.approx(cv, abs=0.1)


def test_the_arithmetic_of_a_report():
    summary = summarise(
        [
            Timing(sent=0, arrivals=[1, 2, 5], ended=5, input_tokens=10, output_tokens=3),
            Timing(sent=2, arrivals=[5], ended=5, input_tokens=20, output_tokens=1),
            Timing(sent=0, arrivals=[9], ended=10, input_tokens=99, error="lost"),
        ]
    )
    assert (summary["completed"], summary["failed"], summary["errors"]) == (2, 1, {"lost": 1})
    assert (summary["input_tokens_per_second"], summary["output_tokens_per_second"]) == (3, 0.4)
    assert summary["time_to_first_token_ms"] == pytest.approx(
        {"mean": 2000, "median": 2000, "p99": 2980}
    )
    assert summary["time_per_output_token_ms"]["mean"] == summary["token_gap_ms"]["mean"] == 2000
    assert summary["latency_ms"]["median"] == 4000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["\n".join(LINES), "\r\n\r\n".join(["", *LINES, ""]), json.dumps(RECORDS, indent=2)]
)
def test_a_dataset_is_read_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "data").write_bytes(text.encode(encoding))
    assert read_tasks(tmp_path / "data") == TASKS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "has no prompts"),
        (b'{"prompt": "a"}\n\n{"question": "b"}', "line 3: the record has none of the keys"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2"),
        (b'[{"prompt": "a", "max_tokens": -1}]', "record 1: max_tokens must be"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_dataset_names_the_place(tmp_path, data, cause):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(PaddockError, match=cause):
        read_tasks(tmp_path / "data")


@pytest.fixture(params=["grpc", "http"])
def target(request, server):
    return ["--url", server.url] if request.param == "http" else ["--grpc-port", server.grpc_port]


def test_counts_are_the_servers(target, tmp_path):
    flags = "--workload random --requests 6 --prompt-tokens 20 --output-tokens 7 --rate 200 --cv 2"
    result = run_paddock("bench", *target, *flags.split(), "--output", tmp_path / "out.json")
    assert "6 completed and 0 failed" in result.stdout
    summary = json.loads((tmp_path / "out.json").read_text())
    assert (summary["input_tokens"], summary["output_tokens"]) == (120, 42)


def test_failures_are_counted_and_shown(target, tmp_path):
    (tmp_path / "data").write_text("\n".join([*LINES, '{"prompt": "a", "max_tokens": 9000}']))
    result = run_paddock("bench", *target, "--dataset", tmp_path / "data", "--json")
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["completed"], summary["output_tokens"]) == (1, 4, 137)
    assert ["maximum context length" in error for error in summary["errors"]] == [True]


def test_it_warns_when_lookup_guesses_the_answers_to_random_prompts(server, tiny_model):
    flags = ["--workload", "single", "--extra-body", '{"logit_bias": {"70": 100}}']
    assert not run_paddock("bench", "--grpc-port", server.grpc_port, *flags).stderr
    with Server(tiny_model, plain=False) as usual:
        result = run_paddock("bench", "--grpc-port", usual.grpc_port, *flags)
    assert "--no-prompt-lookup" in result.stderr


def test_extra_fields_reach_the_server(target):
    result = run_paddock("bench", *target, "--requests", 2, "--extra-body", '{"top_p": 7}')
    assert "2 failed" in result.stdout
    assert "top_p must be" in result.stdout


@pytest.mark.parametrize(
    "flags", [["--rate", "nan"], ["--prompt-tokens", "9-3"], ["--extra-body", "{"]]
)
def test_bad_flags(target, flags):
    assert_one_line_error(run_paddock("bench", *target, *flags), flags[0])
