"""What this CPU cannot show by itself: other x86 sets, and the sanitizers' verdict."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from engines import make_engine, prompt_logprobs
from kernel_builds import (
    NEWER_SETS,
    ROOT,
    SOURCE,
    STATIC_RELEASE,
    build,
    check,
    installed_kernels,
    needs,
    on_avx2,
    without_sets,
)

from paddock.worker import _kernels

XEON_VM = Path(os.environ.get("XEON_VM", Path.home() / ".cache/xeon-vm"))

pytestmark = [on_avx2, pytest.mark.timeout(3600)]


def build_on_the_installed_kernels():
    """It is the very machine code that serves, and need not be compiled again."""
    return build("x86", *STATIC_RELEASE, f"-DBUILT_KERNELS={installed_kernels()}")


@pytest.mark.skipif(not (XEON_VM / "ready").exists(), reason="needs `xeon_vm/run prepare`")
def test_x86_machine_code_on_an_emulated_xeon():
    command = build_on_the_installed_kernels(), "--one-thread"
    here = check(*command)  # only the sets that this CPU lacks need the emulator
    sets = check(SOURCE / "xeon_vm/run", *command, *here) | here
    assert " ".join(sets) == "amx avx512-vnni avx512-bf16 avx512 avx2-vnni avx2 portable"
    assert sets["avx512"] == sets["avx2"]
    assert sets["avx512-vnni"] == sets["avx2-vnni"]
    assert sets["avx512-bf16"][1] == sets["avx512-vnni"][1]


def test_auto_passes_over_each_kind_of_broken_kernel():
    program = build_on_the_installed_kernels().with_name("check_step_down")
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
    # The same checks as calls and traps, which compile in under half the time.
    flags += " --param asan-instrumentation-with-call-threshold=0"
    flags += " -fsanitize-undefined-trap-on-error"
    # Every set shares its work among threads through the same runners.
    built = NEWER_SETS.difference(() if sanitizer == "thread" else _kernels.instruction_sets())
    reused = [f"-DBUILT_KERNELS={installed_kernels()}", without_sets(built)] if built else []
    program = build(sanitizer.partition(",")[0], flags, *reused)
    # Newer kernels randomise addresses more than the sanitizers' shadow memory allows for.
    sets = check("env", "ASAN_OPTIONS=handle_sigill=1", "setarch", "-R", program)
    assert list(sets) == _kernels.instruction_sets()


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
        # It would make NumPy use the host's instructions.
        env={name: text for name, text in os.environ.items() if name != "OPENBLAS_CORETYPE"},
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
