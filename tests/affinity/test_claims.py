"""Several servers or engines in one process claim CPUs as if each had its own."""

import os
import subprocess
import sys

import pytest

from paddock.affinity.claims import Claims


@pytest.fixture(autouse=True)
def own_file(monkeypatch, tmp_path):
    monkeypatch.setenv("PADDOCK_CLAIMS_FILE", str(tmp_path / "claims"))


def seen_from_outside():
    script = "from paddock.affinity.claims import Claims; print(*Claims().holders(range(8)))"
    return set(map(int, subprocess.check_output([sys.executable, "-c", script]).split()))


def test_each_sees_the_others_claims_and_drops_only_its_own():
    first, second = Claims(), Claims()
    first.hold({0, 1})
    second.hold({1, 2})
    assert first.holders(range(8)) == {1: os.getpid(), 2: os.getpid()}
    first.hold(())
    assert second.holders(range(8)) == {}
    assert seen_from_outside() == {1, 2}
    del second
    assert (seen_from_outside(), first.holders(range(8))) == (set(), {})
