"""Times attention alone at long contexts, beside the multiply-add peak and the memory bandwidth."""

import argparse
import itertools
import statistics
import time
from typing import NamedTuple

import numpy as np
from steps import BUDGET, CPUS, unpin

from limits import Probe, probing
from paddock.models.graph import ops
from paddock.models.graph.cache import CacheSpec
from paddock.models.graph.graph import Graph, Node, Stage
from paddock.worker._kernels import Buffer, KvCache, KvFormat, Program, Runtime
from paddock.worker.backends.interface import Segment
from paddock.worker.cache.kv_store import KvStore

BLOCK = 16
# A decode step reads this much, over as many layers as that takes, so that no cache holds it.
BYTES = 512 << 20


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


MODELS = {
    "SmolLM2-1.7B": Heads(32, 32, 64),
    "Llama-3-8B": Heads(32, 8, 128),
    "Qwen3-30B-A3B": Heads(32, 4, 128),
}


def spec_of(heads: Heads, layers: int, kv_format: str) -> CacheSpec:
    node = Node(ops.Input(), 0)
    for index in range(layers):
        layer = ops.KvLayer(str(index), heads.keys, heads.size, 0)
        node = Node(ops.Attention(layer, 1, (), None), 0, (node,))
    return CacheSpec.of(Graph(Stage((node,)), Stage(()), None), kv_format, BLOCK)


class Layers:
    """Attention layers over a full cache of one sequence."""

    def __init__(self, heads: Heads, context: int, kv_format: str, isa: str) -> None:
        self._heads, self._context, blocks = heads, context, context // BLOCK
        count = -(-BYTES // (blocks * spec_of(heads, 1, kv_format).block_bytes))
        spec = spec_of(heads, count, kv_format)
        self._bytes, self._tables = blocks * spec.block_bytes, [list(range(blocks))]
        runtime = self._runtime = Runtime(isa, [[cpu] for cpu in CPUS])
        runtime.pin_caller()
        store = KvStore(spec, blocks, runtime.allocate_cache)
        qkv = Buffer(runtime, BUDGET, (heads.queries + 2 * heads.keys) * heads.size)
        qkv.view()[:] = np.random.default_rng(0).normal(size=qkv.view().shape)
        output = Buffer(runtime, BUDGET, heads.queries * heads.size)
        self._first, self._all = Program(runtime, BUDGET), Program(runtime, BUDGET)
        for index, layer in enumerate(spec.places):
            slices, owners = store.layer(layer)
            cache = KvCache(slices, KvFormat[kv_format], BLOCK, heads.keys, heads.size, 0, owners)
            for program in [self._all] if index else [self._all, self._first]:
                program.attention(qkv, cache, heads.size**-0.5, 0, (), (), output)
        # To attend all the way there would take minutes, so the first pages are copied.
        self._time(self._all, 0, BUDGET)
        filled = BUDGET // BLOCK
        for layer in spec.places:
            for pages in store.layer(layer).arrays:
                for first in range(filled, blocks, filled):
                    pages[first : first + filled] = pages[:filled]

    def _time(self, program: Program, first: int, tokens: int) -> float:
        started = time.perf_counter()
        program.run(range(tokens), [Segment(first, tokens, self._tables)])
        return time.perf_counter() - started

    def decode(self) -> float:
        """In GB/s."""
        return self._bytes / self._time(self._all, self._context - 1, 1) / 1e9

    def prefill(self) -> float:
        """In GFLOP/s, for one layer and the context's last chunk."""
        pairs = BUDGET * (self._context - (BUDGET - 1) / 2)
        seconds = self._time(self._first, self._context - BUDGET, BUDGET)
        return 4 * pairs * self._heads.queries * self._heads.size / seconds / 1e9


def measure(layers: Layers, probe: Probe, rounds: int) -> list[float]:
    """The host's speed moves from second to second, so they take short turns."""
    turns = []
    for _ in range(rounds):
        bandwidth = probe("bandwidth")
        decode = statistics.median(layers.decode() for _ in range(3))
        peak, prefill = probe("flops"), layers.prefill()
        turns.append((decode, decode / bandwidth, prefill, prefill / peak))
    return list(map(statistics.median, zip(*turns, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contexts", nargs="+", type=int, default=[8192, 32768])
    parser.add_argument("--kv-cache-dtype", nargs="+", default=["f16", "int8", "int4"])
    parser.add_argument("--instruction-set", nargs="+", default=["auto"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if any(context < BUDGET or context % BUDGET for context in arguments.contexts):
        parser.error(f"a context must be a multiple of {BUDGET}")

    print("| set | cache | heads | context | decode, GB/s | of the bandwidth |", end="")
    print(" prefill, GFLOP/s | of the f32 peak |\n" + "| --- " * 8 + "|")
    row = "| {} | {} | {} | {} | {:.1f} | {:.0%} | {:.0f} | {:.0%} |"
    with probing() as probe:
        for isa, kv_format, name, context in itertools.product(
            arguments.instruction_set, arguments.kv_cache_dtype, arguments.heads, arguments.contexts
        ):
            unpin()
            layers = Layers(MODELS[name], context, kv_format, isa)
            figures = measure(layers, probe, arguments.rounds)
            print(row.format(isa, kv_format, name, context, *figures), flush=True)
            del layers


if __name__ == "__main__":
    main()
