"""Plans that take their rates from a report of `paddock doctor`."""

import json

import pytest
from machines import write_machine
from servers import assert_one_line_error, run_paddock

from paddock.affinity import Limits, ModelSize, Wishes, plan, read_topology
from paddock.affinity.planning.estimating import StepTimer
from paddock.affinity.planning.hardware import Hardware
from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import PaddockError
from paddock.host.footprint import Footprint
from paddock.host.measured import Measured, read_rates
from paddock.models.checkpoint import Checkpoint

# So slow that nothing else counts.
MEASURED = {
    "machine": {"processor": "", "cpus": 16, "nodes": [0, 1]},
    "instruction_set": "avx2",
    "node_bytes_per_second": {"0": 4e6, "1": 4e6},
    "core_bytes_per_second": 2e6,
    "core_products_per_second": {"bf16": 1e12},
    "barrier_seconds": 1e-6,
}


@pytest.fixture
def machine(tmp_path):
    return write_machine(tmp_path / "machine")


def report(folder, version=1, **changes):
    whole = {"format_version": version, "measured": MEASURED | changes, "findings": []}
    (folder / "report.json").write_text(json.dumps(whole))
    return folder / "report.json"


def test_an_estimate_follows_each_measured_rate(machine, tiny_model):
    model, config = Checkpoint.open(tiny_model), EngineConfig(weights="bf16")
    work = Footprint([model], config).work(100)

    def seconds(cpus, streams=1, **changes):
        topology, rates = read_topology(machine), Measured(**MEASURED | changes).rates
        wishes = Wishes(workers=1, kv_bytes=streams * work.held_bytes, rates=rates)
        [worker] = plan(topology, Limits(mask=frozenset(cpus)), wishes, ModelSize(1000)).workers
        return StepTimer(Hardware(topology, rates, "auto"), work, [worker]).seconds(worker, streams)

    read = work.dense_bytes + work.cache_bytes
    assert seconds([0]) == pytest.approx(read / 2e6, rel=0.02)
    assert seconds(range(4)) == pytest.approx(read / 4e6, rel=0.02)
    assert seconds(range(8)) == pytest.approx(read / 8e6, rel=0.02)
    slow = seconds(range(8), barrier_seconds=0.1) - seconds(range(8))
    assert slow == pytest.approx(0.1 * work.barriers, rel=0.01)
    fast = {"node_bytes_per_second": {"0": 1e12}, "core_bytes_per_second": 1e12}
    bound = seconds([0, 1], 16, core_products_per_second={"bf16": 2e6}, **fast)
    assert bound == pytest.approx(16 * work.products["bf16"] / 4e6, rel=0.02)
    # Another set's rates say nothing of these kernels.
    other = {"instruction_set": "amx", "core_products_per_second": {"bf16": 2e6}}
    assert seconds([0, 1], 16, **other, **fast) < bound / 10


def test_a_plan_takes_a_report_of_its_own_machine(machine, tiny_model, tmp_path):
    path = report(tmp_path)
    result = run_paddock(
        "plan", tiny_model, "--sysroot", machine, "--doctor-report", path, "--json"
    )
    found = json.loads(result.stdout)
    assert found["estimate"]["stream_tokens_per_second"] < 100
    assert "the estimates take bandwidth from the doctor's report" in found["reasons"]
    result = run_paddock("serve", tiny_model, "--doctor-report", path)
    assert_one_line_error(result, "a report of another machine", "16 CPUs and node 0-1")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "format_version 2 is not supported"),
        ({"core_bytes_per_second": 12.5}, "core_bytes_per_second should be greater than"),
        ({"core_bytes_per_second": float("nan")}, "core_bytes_per_second"),
        ({"instruction_set": None}, "measured.instruction_set is missing"),
        ({"node_bytes_per_second": {"7": 1e9}}, "node 7, which does not exist"),
    ],
)
def test_a_bad_report_is_refused_with_the_cause(machine, tmp_path, changes, cause):
    with pytest.raises(PaddockError, match=cause):
        read_rates(report(tmp_path, **changes), read_topology(machine))
