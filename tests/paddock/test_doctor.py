"""`paddock doctor` on this machine, with tiny shapes."""

import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import checkups
import pytest
from servers import assert_one_line_error, run_paddock

from paddock.worker import _kernels

SUPPORT = Path(checkups.__file__).parent


def doctor(folder, *flags, fault="", prefix=()):
    """`fault` is Python that runs first."""
    imports = "import os, runpy, time; from paddock.doctor import measurements"
    script = f"{imports}\n{fault}\nrunpy.run_path({checkups.__file__!r}, run_name='__main__')"
    command = [*prefix, sys.executable, "-c", script, *flags]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    return result, json.loads((folder / "paddock-doctor.json").read_text())


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doctor")
    return folder, *doctor(folder, "--weights", "int8")


def test_everything_is_measured_from_one_core_to_all(examined):
    _, result, report = examined
    assert (result.returncode, report["failures"], report["format_version"]) == (0, [], 1)
    sets = _kernels.instruction_sets()
    assert [(one["instruction_set"], one["defect"]) for one in report["kernels"]] == [
        (name, "") for name in sets
    ]
    assert report["instruction_set"] == sets[0]
    assert len(report["measured"]["core_products_per_second"]) == 5
    [worker] = json.loads(run_paddock("plan", "--json", "--workers", "1").stdout)["workers"]
    assert set(worker["memory_nodes"]) <= {one["node"] for one in report["bandwidths"]}
    assert bool(report["barriers"]) == (worker["threads"] > 1)
    for model in checkups.TINY.models:
        points = [one for one in report["scaling"] if one["model"] == model]
        assert {1, worker["threads"]} <= {one["threads"] for one in points}
        assert all(min(one["stream"].values()) > 0 < min(one["batch"].values()) for one in points)
        assert f"{model} in int8" in result.stdout


def test_the_plot_has_a_dot_for_each_figure(examined):
    folder, _, report = examined
    drawing = ElementTree.parse(folder / "paddock-doctor.svg")
    assert len(drawing.findall(".//{*}circle")) == 7 * len(report["scaling"]) > 0
    assert "experts, prefill: tokens/s" in [one.text for one in drawing.findall(".//{*}text")]


def test_the_report_names_no_host_user_or_folder(examined):
    folder, _, _ = examined
    for file in folder.iterdir():
        assert not {socket.gethostname(), getpass.getuser(), folder.name} & {
            *re.findall(r"[\w.-]+", file.read_text())
        }


def test_a_plan_takes_its_bandwidth(examined, tiny_model):
    report = examined[0] / "paddock-doctor.json"
    result = run_paddock("plan", tiny_model, "--doctor-report", report)
    assert "the doctor's report" in result.stdout, result.stderr


def test_an_illegal_instruction_loses_only_its_own_measurement(tmp_path):
    best, second, *_ = _kernels.instruction_sets()
    fault = f"""
check = measurements._kernels.check_instruction_set
measurements._kernels.check_instruction_set = lambda name: (
    os.kill(os.getpid(), {int(signal.SIGILL)}) if name == {best!r} else check(name)
)"""
    result, report = doctor(tmp_path, fault=fault)
    cause = "it crashed: Illegal instruction"
    assert report["failures"] == [
        {"measurement": f"the check of the {best} kernels", "cause": cause}
    ]
    assert report["measured"]["instruction_set"] == second
    assert report["scaling"]
    assert (result.returncode, cause in result.stdout) == (1, True)


def test_measurements_that_hang_end_at_the_time_limit(tmp_path):
    fault = "measurements.is_policy_denied = measurements.time_products = lambda *_, **__: "
    fault += "time.sleep(999)\nmeasurements._kernels.instruction_sets = lambda: ['portable'] * 4"
    result, report = doctor(tmp_path, "--time-limit", "1s", fault=fault)
    assert "did not end" in report["failures"][0]["cause"]
    assert "raise --time-limit" in report["failures"][-1]["cause"]
    assert (result.returncode, report["measured"]) == (1, None)


def test_one_core_without_the_memory_policy_calls(tmp_path):
    cpu = str(max(os.sched_getaffinity(0)))
    prefix = ["taskset", "-c", cpu, sys.executable, SUPPORT / "deny_mempolicy.py"]
    _, report = doctor(tmp_path, "--instruction-set", "portable", prefix=prefix)
    assert (report["system"]["allowed_cpus"], report["instruction_set"]) == (cpu, "portable")
    assert [one["threads"] for one in report["scaling"]] == [1, 1]
    assert report["measured"]["barrier_seconds"] is None


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--output", "{}/kept.json"], "kept.json exists"),
        (["--output", "{}/drawn.json"], "drawn.svg exists"),
        (["--output", "{}/absent/report.json"], "cannot write"),
        (["--output", "{}/kept.json/report.json"], "cannot write"),
        (["--output", "{}", "--force"], "cannot write"),
        (["--output", "{}/report.svg"], "cannot end in .svg"),
        (["--output", "{}/new.json", "--instruction-set", "mmx"], "it offers"),
        (["--time-limit", "0"], "more than 0"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_lost(tmp_path, flags, words):
    for name in ("kept.json", "drawn.svg"):
        (tmp_path / name).write_text("mine")
    assert_one_line_error(run_paddock("doctor", *(one.format(tmp_path) for one in flags)), words)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine", "mine"]
