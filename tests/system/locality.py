"""Runs inside numa-vm: which node holds each page that a step reads, by the kernel's account."""

import ctypes
import mmap
from collections import Counter, defaultdict

from paddock.affinity import Wishes, apply_placement, plan, read_limits, read_topology
from paddock.contract.engine_config import EngineConfig
from paddock.doctor.random_models import QWEN3_30B_A3B, random_backend, random_model
from paddock.host.footprint import Footprint
from paddock.worker.backends.interface import Segment
from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.teams import start_runtime

SHAPE = QWEN3_30B_A3B | {
    "num_hidden_layers": 2,
    "mlp_only_layers": [1],
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "max_position_embeddings": 1024,
}


def nodes_of(pages):
    addresses = (ctypes.c_void_p * len(pages))(*(page * mmap.PAGESIZE for page in pages))
    nodes, count = (ctypes.c_int * len(pages))(), ctypes.c_ulong(len(pages))
    assert ctypes.CDLL("libnuma.so.1").numa_move_pages(0, count, addresses, None, nodes, 0) == 0
    return list(nodes)


def read_by_teams(teams):
    """For each team: the CPUs that ran its chunks, and its bytes of weights and cache by node."""
    footprint = Footprint([random_model(SHAPE)], EngineConfig(weights="int8", max_model_len=1024))
    wishes = Wishes(workers=1, teams=teams, kv_bytes=32 << 20)
    [placement] = plan(read_topology(), read_limits(), wishes, footprint.size()).workers
    apply_placement(placement)
    config = footprint.config_for(placement)
    runtime = start_runtime("auto", placement)
    backend = random_backend(SHAPE, config, runtime)
    cache = BlockManager(backend.store.spec, config, backend.store.stripes)
    prompt, *streams = (cache.allocate([], pages) for pages in (2, 50, 50))

    runtime.start_trace()
    backend.forward(
        range(22), [Segment(0, 20, [prompt]), *(Segment(790, 1, [one]) for one in streams)]
    )
    backend.logits([19, 20, 21])
    cpus, pages = defaultdict(set), Counter()
    for work in (work for job in runtime.end_trace() for work in job.work if work.reads):
        cpus[work.team].add(work.cpu)
        for is_cache, first, length in work.reads:
            for page in range(first // mmap.PAGESIZE, -(-(first + length) // mmap.PAGESIZE)):
                start, end = page * mmap.PAGESIZE, (page + 1) * mmap.PAGESIZE
                pages[work.team, is_cache, page] += min(end, first + length) - max(start, first)
    found = [
        {"cpus": sorted(cpus[n]), "weights": Counter(), "cache": Counter()} for n in sorted(cpus)
    ]
    for (team, is_cache, page), node in zip(
        pages, nodes_of([key[2] for key in pages]), strict=True
    ):
        found[team]["cache" if is_cache else "weights"][node] += pages[team, is_cache, page]
    return found
