"""The check at start, in a process whose machine code has really been damaged."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from engines import make_engine, prompt_logprobs

from paddock.worker import _kernels

# It overwrites the start of each set's norm, the first entry of a KernelSet, but for portable's.
DAMAGED = """
import ctypes, json, subprocess, sys, warnings
import paddock, engines
from paddock.worker import _kernels

lines = subprocess.check_output(["nm", "-C", _kernels.__file__], text=True).splitlines()
offsets = {line[19:]: line[:16] for line in lines}
base = ctypes.cast(ctypes.CDLL(_kernels.__file__).PyInit__kernels, ctypes.c_void_p).value
base -= int(offsets["PyInit__kernels"], 16)
with open("/proc/self/mem", "r+b", buffering=0) as memory:
    for name in ("paddock::kAvx2", "paddock::kAvx512"):
        memory.seek(ctypes.c_size_t.from_address(base + int(offsets[name], 16)).value)
        memory.write(bytes.fromhex(sys.argv[2]))

with warnings.catch_warnings(record=True) as warned:
    engine = engines.make_engine(sys.argv[1], threads=2)
try:
    paddock.Engine(sys.argv[1], instruction_set="avx2", kv_cache_size="16MiB")
except paddock.PaddockError as error:
    refusal = str(error)
verdict = _kernels.check_instruction_set("avx2")
logprobs = engines.prompt_logprobs(engine, range(9))
print(json.dumps([verdict, [str(one.message) for one in warned], refusal, logprobs]))
"""


@pytest.mark.parametrize("isa", _kernels.instruction_sets())
def test_every_set_of_this_cpu_passes(isa):
    assert _kernels.check_instruction_set(isa) == ""


def test_the_best_set_is_the_default():
    runtime = _kernels.Runtime("auto", [[]])
    assert (runtime.instruction_set, runtime.warnings) == (_kernels.instruction_sets()[0], [])


@pytest.mark.skipif(
    platform.machine() != "x86_64" or "avx2" not in _kernels.instruction_sets(), reason="needs AVX2"
)
@pytest.mark.parametrize(
    ("code", "defect"),
    [
        pytest.param("0f0b", "faults (Illegal instruction)", id="ud2"),
        pytest.param("c3", "disagrees with the portable one", id="ret"),
    ],
)
def test_a_damaged_set_is_passed_over_or_refused(tiny_model, code, defect):
    support = Path(__file__).parents[2] / "support"
    output = subprocess.check_output([sys.executable, "-c", DAMAGED, tiny_model, code], cwd=support)
    verdict, warnings, refusal, logprobs = json.loads(output)
    assert verdict == f"a row-wise kernel {defect}"
    assert refusal == f"the instruction set 'avx2' fails its self-check: {verdict}"
    assert warnings[-1] == f"{refusal}; using portable instead"
    portable = make_engine(tiny_model, instruction_set="portable")
    assert logprobs == prompt_logprobs(portable, range(9))
