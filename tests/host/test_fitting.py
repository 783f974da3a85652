"""The layouts that models of real shapes get, on made-up machines and on a captured one."""

import contextlib
import json
import subprocess
from bisect import bisect_left

import pytest
from machines import CAPTURES, GIB, write, write_machine

from paddock.affinity import Limits, PlacementError, Wishes, read_topology
from paddock.affinity.machine.cgroups import Bound
from paddock.contract.engine_config import EngineConfig
from paddock.host.fitting import Reserve, fit
from paddock.host.footprint import Footprint
from paddock.models.model import Model


def llama(hidden, intermediate, layers, heads, context=131072, vocabulary=128256):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "max_position_embeddings": context,
        "vocab_size": vocabulary,
    }


CONFIGS = {
    "1B": llama(2048, 8192, 16, 32),
    "8B": llama(4096, 14336, 32, 32),
    "70B": llama(8192, 28672, 80, 64),
    "30B-A3B": llama(2048, 6144, 48, 32, 40960, 151936)
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: Model.from_config(
            write(tmp_path_factory.mktemp("model"), {"config.json": json.dumps(config)})
        )
        for name, config in CONFIGS.items()
    }


def xeon(root, model, **shape):
    cpuinfo = f"vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: {model}"
    return read_topology(write(write_machine(root, smt=1, **shape), {"proc/cpuinfo": cpuinfo}))


@pytest.fixture(scope="module", params=["made up", "captured"])
def xeon_max(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("machine")
    if request.param == "made up":
        hbm = 31 * GIB // 2, 200_000
        return xeon(root, 143, nodes=8, cores=12, socket_nodes=4, ddr=62 * GIB, extra=hbm)
    if not CAPTURES.is_dir():
        pytest.skip(f"no captured machines in {CAPTURES}")
    subprocess.run(["tar", "-xf", CAPTURES / "xeon-max-snc4.tar.xz", "-C", root], check=True)
    return read_topology(root / "xeon-max-snc4")


@pytest.fixture(scope="module")
def two_sockets(tmp_path_factory):
    return xeon(tmp_path_factory.mktemp("machine"), 106, cores=32, socket_nodes=1, ddr=256 * GIB)


def fitted(model, topology, config=None, **wishes):
    config = EngineConfig(**config or {})
    return fit([model], config, topology, Limits(), Wishes(**wishes), Reserve(GIB // 2))


def kinds(topology, extents):
    return {topology.nodes[node].kind for extent in extents for node in extent.nodes}


@pytest.mark.parametrize(
    ("name", "weights", "copies", "cache"),
    [
        ("1B", "bf16", {8}, {"hbm"}),
        ("8B", "bf16", {2}, {"hbm"}),
        ("30B-A3B", "bf16", {1, 2}, {"hbm"}),
        ("70B", "int4", {2}, {"hbm", "ddr"}),
    ],
)
def test_a_xeon_max_keeps_the_weights_in_hbm(models, xeon_max, name, weights, copies, cache):
    _, plan, context = fitted(models[name], xeon_max, {"weights": weights})
    assert len(plan.workers) in copies
    assert context == models[name].context_length
    for worker in plan.workers:
        assert len(worker.teams) * len(plan.workers) == 8
        assert kinds(xeon_max, worker.weights) == {"hbm"}
        assert kinds(xeon_max, worker.cache) == cache
    assert {len(plan.workers), *(one.workers for one in plan.alternatives)} == {1, 2, 4, 8}


def test_copies_give_way_to_the_context(models, xeon_max):
    found = fitted(models["70B"], xeon_max, optimize="throughput")
    assert (found.context, found.plan.warnings) == (131072, ())
    whys = {one.workers: one.why for one in found.plan.alternatives}
    assert (whys[8], whys[4]) == ("so many copies do not fit", "its KV cache would cut the context")
    insisted = fitted(models["70B"], xeon_max, {"weights": "int4"}, workers=8)
    assert f"the context is {insisted.context} and not the model's" in insisted.plan.warnings[0]
    assert insisted.contexts == 8


@pytest.mark.parametrize(
    ("name", "weights", "teams"),
    [
        ("1B", "bf16", [1, 1]),
        ("30B-A3B", "bf16", [2]),
        ("30B-A3B", "int4", [2]),
        ("70B", "bf16", [2]),
    ],
)
def test_only_a_large_model_spans_two_sockets(models, two_sockets, name, weights, teams):
    plan = fitted(models[name], two_sockets, {"weights": weights}).plan
    assert [len(worker.teams) for worker in plan.workers] == teams


@pytest.mark.parametrize("name", CONFIGS)
def test_each_goal_gets_the_most_of_what_it_asks_for(models, xeon_max, name):
    goals = "latency", "balanced", "throughput"
    speeds = [fitted(models[name], xeon_max, optimize=goal).plan.estimate for goal in goals]
    assert speeds[0].stream == max(one.stream for one in speeds) > speeds[2].stream
    assert speeds[2].total == max(one.total for one in speeds) > speeds[0].total


@pytest.mark.parametrize(("name", "threads"), [("1B", [30]), ("70B", [15, 15])])
def test_under_a_quota_only_a_large_model_spreads_out(models, two_sockets, name, threads):
    limits = Limits(cpu_quota=Bound(30, "cpu.max of /pod"))
    found = fit([models[name]], EngineConfig(), two_sockets, limits, Wishes(), Reserve(0))
    [worker] = found.plan.workers
    assert [team.threads for team in worker.teams] == threads


def test_a_stream_gains_from_teams_and_loses_by_remote_reads(models, two_sockets):
    def stream(**wishes):
        return fitted(models["8B"], two_sockets, **wishes).plan.estimate.stream

    # Eight channels of DDR4-3200 reach about 164 GB/s, and a token reads 15 GB.
    assert stream(workers=2) == pytest.approx(164 / 15, rel=0.05)
    assert 1.8 < stream(workers=1) / stream(workers=2) < 2
    assert stream(workers=1, teams=1) < 0.9 * stream(workers=1)


def test_a_steps_work_comes_from_the_graph(models):
    footprint = Footprint([models["30B-A3B"]], EngineConfig())
    work, embedding = footprint.work(1000), 2 * 151936 * 2048
    expert = 3 * 2048 * 768
    assert work.expert_bytes == {1 / 16: 2 * 48 * 128 * expert}
    assert work.weight_bytes(1) == work.dense_bytes + 2 * 48 * 8 * expert
    assert work.weight_bytes(1) == 2 * work.products["bf16"]
    assert work.weight_bytes(1000) == pytest.approx(footprint.sizes[0].weights - embedding)
    assert work.cache_bytes == 1000 * 48 * 2 * 4 * 128 * 2
    assert work.cache_products == 1000 * 48 * 2 * 32 * 128
    assert work.barriers == 48 * 7


@pytest.mark.parametrize(
    ("config", "wishes", "hint"),
    [
        ({}, {"memory": 12 * GIB}, "--weights int8"),
        ({}, {"memory": 8 * GIB}, "--weights int5"),
        (
            {"max_model_len": 131072},
            {"memory": 25 * GIB},
            "--weights int6, or with --max-model-len (32768|65536)",
        ),
        (
            {"max_model_len": 131072},
            {"memory": 10 * GIB},
            "--weights int6 and --max-model-len 8192",
        ),
        ({"weights": "int4"}, {"memory": 22 * GIB, "workers": 4}, "--workers 3"),
        ({"weights": "int4"}, {"memory": 20 * GIB, "kv_bytes": 20 * GIB}, "no --kv-cache-size"),
    ],
)
def test_a_refusal_names_what_would_fit(models, two_sockets, config, wishes, hint):
    with pytest.raises(PlacementError, match=f"; it would fit with {hint}$"):
        fitted(models["8B"], two_sockets, config, **wishes)


def test_a_refusal_promises_nothing_where_nothing_would_fit(models, two_sockets):
    with pytest.raises(PlacementError, match=r"free under --memory$"):
        fitted(models["70B"], two_sockets, memory=8 * GIB)


def test_nothing_is_estimated_for_torch(models, two_sockets):
    plan = fitted(models["1B"], two_sockets, {"backend": "torch"}).plan
    assert (plan.estimate, len(plan.workers)) == (None, 2)


def test_a_draft_head_is_planned_only_in_memory_that_is_spare(tmp_path):
    stored = CONFIGS["8B"] | {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"]}
    stored |= {"n_routed_experts": 16, "moe_intermediate_size": 1024, "num_nextn_predict_layers": 1}
    model = Model.from_config(write(tmp_path / "model", {"config.json": json.dumps(stored)}))
    topology = xeon(tmp_path / "machine", 143, nodes=1, cores=8, ddr=64 * GIB)

    def planned(limit, **changes):
        limits = Limits(free_memory=Bound(limit, "memory.max"))
        config = EngineConfig(max_model_len=4096, **changes)
        return fit([model], config, topology, limits, Wishes(workers=1), Reserve(0))

    drafting, plain = planned(60 * GIB), planned(60 * GIB, draft_head=False)
    layer = plain.footprint.size().weights / 32
    assert 0.3 < (drafting.footprint.size().weights - plain.footprint.size().weights) / layer < 0.6
    assert drafting.footprint.block_bytes * 32 == plain.footprint.block_bytes * 33

    def fits(limit):
        with contextlib.suppress(PlacementError):
            return bool(planned(limit, draft_head=False))
        return False

    tight = planned(bisect_left(range(64 * GIB), True, 1, key=fits))
    assert not tight.footprint.config.draft_head
    assert "draft head is not used" in tight.plan.warnings[-1]
