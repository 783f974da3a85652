"""How steps would run on 96 cores and on several nodes, by the model in replay.py."""

import argparse
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from replay import Server, Step
from sizes import resident

from paddock.affinity import Placement
from paddock.contract.engine_config import EngineConfig
from paddock.doctor.random_models import LLAMA_3_8B, QWEN3_30B_A3B, random_backend, random_model
from paddock.host.footprint import PROCESS_BYTES, Footprint
from paddock.worker._kernels import TracedJob, instruction_sets
from paddock.worker.backends.interface import Segment
from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.teams import start_runtime

SHAPES = {"8B": LLAMA_3_8B, "30B-A3B": QWEN3_30B_A3B}
PREFILL, CONTEXT, VOCABULARY = 2048, 1024, 4096
# Their tiles have six rows, like those of every set but AMX.
INSTRUCTION_SET = next((one for one in instruction_sets() if one in ("avx2", "neon")), "auto")
# For how busy threads are: none can draw more than a 96th of 600 GB/s, and barriers are free.
EVEN = Server(node_bytes=float("inf"), core_bytes=600e9 / 96)


class PretendWorker:
    """So many threads on whatever cores there are.

    A body ends with its last attention, so it has one more of those than it has whole layers.
    """

    def __init__(
        self,
        shape: Mapping[str, Any],
        weights: str,
        teams: Sequence[int],
        tokens: int,
        layers: int = 1,
    ) -> None:
        config = EngineConfig(
            weights=weights,
            blocks=tokens // 16,
            max_model_len=min(tokens, shape["max_position_embeddings"]),
            max_num_batched_tokens=PREFILL,
        )
        self.teams = teams
        self.runtime = start_runtime(
            INSTRUCTION_SET, Placement.of_threads(*([()] * n for n in teams))
        )
        small = {**shape, "num_hidden_layers": layers + 1, "vocab_size": VOCABULARY}
        self.backend = random_backend(small, config, self.runtime)
        self._cache = BlockManager(self.backend.store.spec, config, self.backend.store.stripes)

    def run(self, sequences: Sequence[tuple[int, int]]) -> None:
        """A step in which each sequence has so many tokens so far, and so many new ones."""
        tables = [self._cache.allocate([], -(-(old + new) // 16)) for old, new in sequences]
        segments = [Segment(*one, [table]) for one, table in zip(sequences, tables, strict=True)]
        tokens = random.Random(0).choices(range(VOCABULARY), k=sum(new for _, new in sequences))
        self.backend.forward(tokens, segments)
        for page in (page for table in tables for page in table):
            self._cache.pool.release(page)

    def trace(self, sequences: Sequence[tuple[int, int]]) -> list[TracedJob]:
        self.runtime.start_trace()
        self.run(sequences)
        return self.runtime.end_trace()

    def layer(self, sequences: Sequence[tuple[int, int]]) -> Step:
        """One whole layer of such a step."""
        return Step(whole_layers(self.trace(sequences)), self.teams)


def whole_layers(trace: list[TracedJob]) -> list[TracedJob]:
    """From the first attention to the last."""
    starts = [index for index, job in enumerate(trace) if job.name == "attention"]
    return trace[starts[0] : starts[-1]]


def steps(context: int) -> dict[str, list[tuple[int, int]]]:
    batches = {f"batch {size}": [(context - 1, 1)] * size for size in (1, 16, 48, 256)}
    return batches | {f"prefill {PREFILL}": [(0, PREFILL)]}


def print_use(weights: str, teams: list[int], context: int, by_job: bool) -> None:
    print("| shapes | step | busy | passes | barriers | waits | serial |\n" + "| --- " * 7 + "|")
    for name, shape in SHAPES.items():
        worker = PretendWorker(shape, weights, teams, 256 * context + PREFILL)
        for label, sequences in steps(context).items():
            trace = whole_layers(worker.trace(sequences))
            step = Step(trace, teams)
            # What the caller does between jobs cannot be counted, so it is timed.
            between = sum(job.serial_seconds for job in trace)
            within = sum(one.seconds for job in trace for one in job.work)
            serial = step.serial_share(EVEN) + between / (between + within)
            print(
                f"| {name} | {label} | {step.busy_share(EVEN):.1%} | {step.passes:.2f} "
                f"| {step.barriers} | {step.waits} | {serial:.2%} |",
                flush=True,
            )
            for job, seconds in zip(step.jobs, step.job_seconds(EVEN), strict=True):
                if by_job:
                    work = sum(one.seconds(EVEN) for one in job.rows + job.chunks) / sum(teams)
                    print(f"    {job.name}: {seconds * 1e6:.1f} µs, for {work * 1e6:.1f} of work")


def print_nodes(weights: str, context: int, cores: int, node_bytes: float) -> None:
    barriers = 2e-6, 5e-6, 10e-6
    print(f"| shapes | nodes | {' | '.join(f'{one * 1e6:g} µs' for one in barriers)} |")
    print("| --- " * 5 + "|")
    servers = [Server(node_bytes, 12e9, barrier_seconds=one) for one in barriers]
    for name, shape in SHAPES.items():
        layers = {
            nodes: PretendWorker(shape, weights, [cores] * nodes, 4 * context).layer(
                [(context - 1, 1)]
            )
            for nodes in (1, 2, 4)
        }
        for nodes in (2, 4):
            # One node has the cheapest barrier, whatever several have.
            alone, step = layers[1].seconds(servers[0]), layers[nodes]
            at_best = step.bytes_read / nodes / node_bytes
            times = map(step.seconds, servers)
            print(
                f"| {name} | {nodes} |",
                *(f"{alone / one:.2f} ({at_best / one:.0%}) |" for one in times),
            )


def print_scratch(weights: str, teams: list[int]) -> None:
    """The growth of resident memory, less the weights and the cache that the steps have written."""
    longest = 1 << 17
    shape = {**LLAMA_3_8B, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    size = Footprint([random_model(shape)], EngineConfig(weights=weights)).size()
    size = replace(size, requests=0, overhead=size.overhead - PROCESS_BYTES)
    before = resident()
    worker = PretendWorker(shape, weights, teams, 13 * longest)
    held, cache, _ = worker.runtime.allocated
    # All of the cache is touched, so that what the steps store is not taken for scratch.
    for layer in worker.backend.store.spec.places:
        for array in worker.backend.store.layer(layer).arrays:
            array[:] = 0
    for sequences in [
        [(0, PREFILL)],
        [(longest - 1, 1)],
        [(longest - 1, 1)] * 13,
        [(longest - 64, 64)],
        [(longest - 512, 512)],
    ]:
        worker.run(sequences)
    used, planned = resident() - before - held - cache, size.to_run(sum(teams), 0, len(teams))
    print(f"scratch: {used >> 20} MiB resident, and {planned >> 20} planned")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["use", "nodes", "scratch"])
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--context", type=int, default=CONTEXT)
    parser.add_argument("--teams", type=int, nargs="+", default=[48, 48], help="their threads")
    parser.add_argument("--by-job", action="store_true")
    parser.add_argument("--node-cores", type=int, default=24)
    parser.add_argument("--node-bandwidth", type=float, default=125, help="in GB/s")
    given = parser.parse_args()
    if given.table == "use":
        print_use(given.weights, given.teams, given.context, given.by_job)
    elif given.table == "scratch":
        print_scratch(given.weights, given.teams)
    else:
        print_nodes(given.weights, given.context, given.node_cores, given.node_bandwidth * 1e9)


if __name__ == "__main__":
    main()
