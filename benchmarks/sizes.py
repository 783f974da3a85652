"""The sizes that a plan takes from a model's graph, beside what an engine really has resident.

Each engine fills its cache with steps of 2,048 tokens, in a process of its own.
"""

import argparse
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from steps import CPUS

from paddock.affinity import Placement
from paddock.contract.engine_config import EngineConfig
from paddock.contract.requests import EngineRequest, Generate
from paddock.contract.supervision import ModelAddress
from paddock.host.footprint import Footprint
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub.locate import locate
from paddock.worker.loading import load_engine

BUDGET, BLOCKS = 2048, 136


def resident() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def compare(path: Path, weights: str) -> tuple[int, int]:
    config = EngineConfig(
        weights=weights, blocks=BLOCKS, max_model_len=BUDGET, max_num_batched_tokens=BUDGET
    )
    footprint = Footprint([Checkpoint.open(path)], config)
    [sizes], [spec] = footprint.sizes, footprint.specs
    cache = BLOCKS * spec.block_bytes + 4 * spec.state_slots(0) * spec.state_floats
    before, placement = resident(), Placement.of_threads([[cpu] for cpu in CPUS])
    engine = load_engine(footprint.config, [ModelAddress(str(path))], placement)
    for number in range(BLOCKS // 2):
        engine.add(EngineRequest(number, random.choices(range(400), k=32), Generate(1)))
    while not engine.is_idle():
        engine.step()
    return sizes.weights + cache + sizes.working(BUDGET, BUDGET), resident() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["f32", "bf16", "int8", "int4"])
    arguments = parser.parse_args()
    print("| weights | planned, MiB | resident, MiB | ratio |\n" + "| --- " * 4 + "|")
    for weights in arguments.weights:
        with ProcessPoolExecutor(1) as process:
            planned, held = process.submit(compare, locate(arguments.model), weights).result()
        print(f"| {weights} | {planned >> 20} | {held >> 20} | {planned / held:.3f} |")


if __name__ == "__main__":
    main()
