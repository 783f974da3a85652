"""Builds tests/builds/check_kernels, and runs it."""

import functools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from paddock.worker import _kernels

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "tests/builds"
STATIC_RELEASE = "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_EXE_LINKER_FLAGS=-static"
NEWER_SETS = {"avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx"}

on_avx2 = pytest.mark.skipif(
    platform.machine() != "x86_64" or "avx2" not in _kernels.instruction_sets(),
    reason="these builds are for an x86 host with AVX2",
)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def installed_kernels():
    [library] = ROOT.glob(f"build/cp3{sys.version_info.minor}-*/worker/kernels/libkernels.a")
    return library


def without_sets(names):
    """For a build that links them from the installed kernels."""
    return "-DPADDOCK_BUILT_SETS=" + ";".join(sorted(names)).replace("-", "_")


@functools.cache
def build(name, *settings):
    folder = ROOT / "build/check" / name
    cmake = shutil.which("cmake") or Path(sys.executable).with_name("cmake")
    jobs = str(len(os.sched_getaffinity(0)))
    subprocess.run([cmake, "-S", SOURCE, "-B", folder, *settings], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", jobs], check=True)
    return folder / "check_kernels"


@functools.cache
def check(*command):
    """The digests of each instruction set's float and quantized results, best set first."""
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return {name: tuple(digests) for name, *digests in map(str.split, result.stdout.splitlines())}
