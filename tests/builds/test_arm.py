"""The Arm kernels, in QEMU."""

import pytest
from kernel_builds import STATIC_RELEASE, build, check, needs, on_avx2

ARM_COMPILER = "aarch64-linux-gnu-g++"

# The first test compiles.
pytestmark = [on_avx2, pytest.mark.timeout(3600)]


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
    # These two have the same machine code everywhere, so each runs only where it is the best.
    repeats = {"neon", "portable"} - {expected.split()[0]}
    sets = check("qemu-aarch64", "-cpu", cpu, program, *sorted(repeats))
    assert " ".join(sets) == expected
    neon = check("qemu-aarch64", "-cpu", "neoverse-n1", program, "portable")["neon"]
    assert len(neon) == 2
    assert sets.get("sve", neon) == neon
    assert sets.get("sve-bf16-i8mm", neon)[1] == neon[1]
