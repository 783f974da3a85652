"""What this CPU cannot show by itself: other instruction sets, and the sanitizers' verdict."""

import functools
import json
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
ROOT = HERE.parents[1]
ARM_COMPILER = "aarch64-linux-gnu-g++"
XEON_VM = Path(os.environ.get("XEON_VM", Path.home() / ".cache/xeon-vm"))
STATIC_RELEASE = "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_EXE_LINKER_FLAGS=-static"

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or "avx2" not in _kernels.instruction_sets(),
    reason="these builds are for an x86 host with AVX2",
)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@functools.cache
def build(name, *settings):
    folder = ROOT / "build/check" / name
    cmake = shutil.which("cmake") or Path(sys.executable).with_name("cmake")
    jobs = str(len(os.sched_getaffinity(0)))
    subprocess.run([cmake, "-S", HERE, "-B", folder, *settings], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", jobs], check=True)
    return folder / "check_kernels"


@functools.cache
def check(*command):
    """The digests of each instruction set's float and quantized results, best set first."""
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return {name: tuple(digests) for name, *digests in map(str.split, result.stdout.splitlines())}


@pytest.mark.skipif(not (XEON_VM / "ready").exists(), reason="needs `xeon_vm/run prepare`")
def test_x86_machine_code_on_an_emulated_xeon():
    sets = check(HERE / "xeon_vm/run", build("x86", *STATIC_RELEASE), "--one-thread")
    assert " ".join(sets) == "amx avx512-vnni avx512-bf16 avx512 avx2-vnni avx2 portable"
    assert sets["avx512"] == sets["avx2"]
    assert sets["avx512-vnni"] == sets["avx2-vnni"]
    assert sets["avx512-bf16"][1] == sets["avx512-vnni"][1]


def test_auto_passes_over_each_kind_of_broken_kernel():
    program = build("x86", *STATIC_RELEASE).with_name("check_step_down")
    during, *warnings, after = subprocess.check_output([program], text=True).splitlines()
    assert during == after == "a handler of the process got its fault"
    assert warnings == [
        f"the instruction set '{name}' fails its self-check: {defect}; using sound instead"
        for name, defect in [
            ("amx", "the kernel does not permit AMX, which takes Linux 5.16 or later"),
            ("illegal", "the fp4 linear kernel faults (Illegal instruction)"),
            ("wild", "the f16 attention kernel faults (Segmentation fault)"),
            ("confused", "the fp4 linear kernel disagrees with the portable one"),
            ("forgetful", "the f16 linear kernel depends on the batch"),
            ("one-bit", "the f16 linear kernel depends on the batch"),
            ("short-sighted", "the f16 attention kernel disagrees with the portable one"),
            ("inexact", "a row-wise kernel disagrees with the portable one"),
        ]
    ]


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_this_cpus_paths_under_a_sanitizer(sanitizer):
    flags = f"-DCMAKE_CXX_FLAGS=-Og -fsanitize={sanitizer} -fno-sanitize-recover=all"
    newer = {"avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx"}
    absent = ";".join(sorted(newer.difference(_kernels.instruction_sets()))).replace("-", "_")
    program = build(sanitizer.partition(",")[0], flags, f"-DPADDOCK_UNSANITIZED={absent}")
    # Newer kernels randomise addresses more than the sanitizers' shadow memory allows for.
    sets = check("setarch", "-R", program)
    assert list(sets) == _kernels.instruction_sets()


@needs(ARM_COMPILER, "qemu-aarch64")
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("cortex-a72", "portable"),
        ("neoverse-n1", "neon portable"),
        ("a64fx", "sve portable"),
        *(
            (f"max,sve-default-vector-length={bits // 8}", "sve-bf16-i8mm sve neon portable")
            for bits in (128, 256, 384, 512, 2048)
        ),
    ],
)
def test_arm_paths_in_qemu(cpu, expected):
    program = build(
        "arm",
        *STATIC_RELEASE,
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={ARM_COMPILER}",
    )
    sets = check("qemu-aarch64", "-cpu", cpu, program)
    assert " ".join(sets) == expected
    neon = check("qemu-aarch64", "-cpu", "neoverse-n1", program)["neon"]
    assert sets.get("sve", neon) == neon
    assert sets.get("sve-bf16-i8mm", neon)[1] == neon[1]


@needs("qemu-x86_64")
@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_one_build_runs_on_older_cpus(tiny_model, cpu, isa):
    script = (
        "import sys, engines\n"
        "for weights in ('bf16', 'int8', 'int4'):\n"
        "    engine = engines.make_engine(sys.argv[1], threads=2, weights=weights)\n"
        "    print(engine.backend.instruction_set, engines.prompt_logprobs(engine, range(40)))\n"
        "    engines.run(engine, [engines.make_request(2, [5], temperature=1, top_p=0.9)])"
    )
    result = subprocess.run(
        ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script, tiny_model],
        cwd=ROOT / "tests/support",
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for weights, line in zip(("bf16", "int8", "int4"), result.stdout.splitlines(), strict=True):
        here = make_engine(tiny_model, instruction_set=isa, weights=weights)
        name, _, logprobs = line.partition(" ")
        assert name == isa
        # QEMU does not reproduce the last bits.
        assert json.loads(logprobs) == pytest.approx(prompt_logprobs(here, range(40)), abs=0.2)
