"""What the hardware can do at best, measured between the turns of what it is compared with."""

import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

Probe = Callable[[Literal["bandwidth", "flops"]], float]


@contextlib.contextmanager
def probing() -> Iterator[Probe]:
    """Gives GB/s or f32 GFLOP/s. Start it before an engine has pinned this thread."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        source, program = Path(__file__).with_suffix(".cpp"), Path(scratch, "limits")
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        pipe = subprocess.PIPE
        with subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True) as child:

            def probe(wish: str) -> float:
                assert child.stdout
                print(wish, file=child.stdin, flush=True)
                return float(child.stdout.readline())

            probe("bandwidth")  # by when it has found the fastest way to read
            yield probe
