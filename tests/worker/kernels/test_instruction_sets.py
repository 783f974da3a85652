"""The paths that this CPU cannot show by itself: AVX-512 on a model, and older CPUs in QEMU."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from engines import make_engine, prompt_logprobs

from paddock.worker import _kernels

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
IN_MODEL = "PADDOCK_TEST_KERNELS" in os.environ

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 paths")


@pytest.mark.skipif("avx2" not in _kernels.instruction_sets(), reason="needs AVX2")
def test_avx2_and_avx512_give_the_same_bits(tiny_model):
    if "avx512" not in _kernels.instruction_sets():
        pytest.skip("runs on the software model of AVX-512 instead")
    tokens = [token * 7 % 400 for token in range(300)]
    narrow, wide = (make_engine(tiny_model, instruction_set=isa) for isa in ("avx2", "avx512"))
    assert prompt_logprobs(narrow, tokens) == prompt_logprobs(wide, tokens)


@pytest.mark.skipif(
    IN_MODEL or "avx512-bf16" in _kernels.instruction_sets(), reason="AVX-512 is being tested"
)
def test_avx512_on_a_software_model():
    build = ROOT / "build/avx512-model"
    cmake = shutil.which("cmake") or Path(sys.executable).with_name("cmake")
    settings = [
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DPADDOCK_AVX512_MODEL={HERE / 'avx512_model'}",
    ]
    subprocess.run([cmake, "-S", ROOT, "-B", build, *settings], check=True)
    subprocess.run([cmake, "--build", build, "--parallel", "2"], check=True)
    [library] = (build / "worker/kernels").glob("_kernels*.so")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", HERE.parent, "-k", "avx512 and not real_model"],
        env=os.environ | {"PADDOCK_TEST_KERNELS": str(library)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert int(result.stdout.splitlines()[-1].split()[0]) > 40


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_one_build_runs_on_older_cpus(tiny_model, cpu, isa):
    script = (
        "import sys, engines\n"
        "engine = engines.make_engine(sys.argv[1], threads=2)\n"
        "print(engine.backend.instruction_set, engines.prompt_logprobs(engine, range(40)))\n"
        "engines.run(engine, [engines.make_request(2, [5], temperature=1, top_p=0.9)])"
    )
    result = subprocess.run(
        ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script, tiny_model],
        cwd=ROOT / "tests/support",
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[0] == isa
    here = prompt_logprobs(make_engine(tiny_model, instruction_set="portable"), range(40))
    there = [float(word) for word in result.stdout.partition("[")[2].strip("]\n").split(",")]
    assert there == pytest.approx(here, abs=0.02)
