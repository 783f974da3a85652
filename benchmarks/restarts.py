"""How soon a killed worker serves again, and what its replacement reads and holds."""

import argparse
import re
import time
from pathlib import Path

import psutil
from fleets import serving

import paddock


def megabytes(pid: int, field: str) -> int:
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", text)[0]) * 1024 // 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", default="f32")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    settings = {"model": arguments.model, "weights": arguments.weights, "max_model_len": 4096}
    with (
        serving(**settings, workers=1, kv_cache_size="1GiB") as server,
        paddock.Client(server.grpc, api_key=server.api_key) as client,
    ):
        for _ in range(arguments.rounds):
            timings = client.generate("Hello", max_tokens=9, ignore_eos=True).timings
            worker = psutil.Process(pid := client.status().workers[0].pid)
            print(
                f"{8 / timings.decode_seconds:.1f} tokens/s; {megabytes(pid, 'Rss')} MB, of which "
                f"{megabytes(pid, 'AnonHugePages')} in huge pages; it has read "
                f"{worker.io_counters().read_chars / 1e6:.1f} MB; its keeper has "
                f"{megabytes(worker.ppid(), 'Private_Dirty')} MB more"
            )
            time.sleep(6)  # one that dies young is restarted with a back-off
            started = time.perf_counter()
            worker.kill()
            client.generate("Hello", max_tokens=1)
            print(f"killed; the next token came after {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
