"""What the hardware can do at best, measured between the turns of what it is compared with."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from paddock.doctor.bandwidth import fastest_reader
from paddock.worker._kernels import Runtime

Probe = Callable[[Literal["bandwidth", "flops"]], float]
BYTES_A_THREAD = 512 << 20


@contextlib.contextmanager
def probing() -> Iterator[Probe]:
    """Gives GB/s or f32 GFLOP/s. Start it before an engine has pinned this thread."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        source, program = Path(__file__).with_name("peak_flops.cpp"), Path(scratch, "peak_flops")
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        pipe = subprocess.PIPE
        with subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True) as child:
            cpus = sorted(os.sched_getaffinity(0))
            runtime = Runtime("auto", [[cpu] for cpu in cpus])
            runtime.pin_caller()
            read = fastest_reader(runtime, len(cpus) * BYTES_A_THREAD, rounds=6)

            def probe(wish: str) -> float:
                if wish == "bandwidth":
                    return read() / 1e9
                assert child.stdout
                print(file=child.stdin, flush=True)
                return float(child.stdout.readline())

            yield probe
