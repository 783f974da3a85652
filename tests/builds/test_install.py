"""What an install gives."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kernel_builds import NEWER_SETS, installed_kernels, without_sets
from servers import ANY_PORTS, Server

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(3600)


def test_an_install_from_a_git_url_serves_without_torch(tiny_model, tmp_path):
    clone, venv = tmp_path / "clone", tmp_path / "venv"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".git", ".venv", "build", "dist"))
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
        subprocess.run([*git, *step], check=True)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    # Building the x86 sets or optimising again would take minutes, and show nothing of the package.
    quickly = os.environ | {"SKBUILD_CMAKE_BUILD_TYPE": "None", "CXXFLAGS": "-Og"}
    reused = f"-DCMAKE_CXX_STANDARD_LIBRARIES={installed_kernels()}"
    quickly["CMAKE_ARGS"] = f"-DPADDOCK_UNITY=ON {without_sets(NEWER_SETS | {'avx2'})} {reused}"
    install = [venv / "bin/pip", "install", "--quiet", "--no-compile", f"git+file://{clone}"]
    subprocess.run(install, check=True, env=quickly)
    shutil.rmtree(clone)
    [package] = venv.glob("lib/*/site-packages/paddock")
    for typed in ("py.typed", "proto/inference_pb2.pyi", "proto/inference_pb2_grpc.pyi"):
        assert (package / typed).exists()

    # A user's own files must not shadow ours.
    for name in ("worker", "proto", "paddock", "json"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    with Server(tiny_model, command=venv / "bin/paddock", cwd=tmp_path) as server:
        assert (
            server.client.generate("a", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        )
    command = [venv / "bin/paddock", "serve", tiny_model, "--backend", "torch", *ANY_PORTS]
    assert "needs PyTorch" in subprocess.run(command, capture_output=True, text=True).stderr
