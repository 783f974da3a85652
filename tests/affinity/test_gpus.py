"""GPUs, against a stand-in for NVML's calls."""

from types import SimpleNamespace

import pynvml
import pytest
from machines import write, write_machine

from paddock.affinity import Limits, ModelSize, PlacementError, Wishes, plan, read_topology
from paddock.affinity.claims import Claims
from paddock.affinity.machine import gpus
from paddock.affinity.machine.gpus import Gpu, read_gpus
from paddock.contract.engine_config import EngineConfig
from paddock.host.fitting import Reserve
from paddock.host.planning import Machine, plan_host
from paddock.host.settings import PlacementSettings
from paddock.models.checkpoint import Checkpoint

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33"]


@pytest.fixture
def driver(monkeypatch):
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(UUIDS),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": UUIDS.__getitem__,
        "nvmlDeviceGetName": lambda _: "A GPU",
        "nvmlDeviceGetMemoryInfo": lambda i: SimpleNamespace(free=(i + 1) << 30),
        "nvmlDeviceGetPciInfo": lambda i: SimpleNamespace(busId=f"00000000:{i}B:00.0"),
    }.items():
        monkeypatch.setattr(pynvml, name, function)


def test_without_a_driver_there_are_none_and_nothing_is_said(monkeypatch, capfd):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert (read_gpus(), *capfd.readouterr()) == ((), "", "")


@pytest.mark.parametrize(
    ("setting", "visible"),
    [
        ("2, 0", [2, 0]),
        ("GPU-bb,GPU-aa22", [2, 1]),
        ("0,-1,1", [0]),
        ("1,GPU-aa,2", [1]),
        ("7", []),
        ("", []),
    ],
)
def test_cuda_visible_devices(driver, monkeypatch, setting, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [gpu.uuid for gpu in read_gpus()] == [UUIDS[index] for index in visible]


def test_a_gpus_node_comes_from_its_pci_address(driver, tmp_path):
    folder = "sys/bus/pci/devices"
    write(tmp_path, {f"{folder}/0000:0b:00.0/numa_node": 1, f"{folder}/0000:1b:00.0/numa_node": -1})
    assert [gpu.node for gpu in gpus._from_nvml(tmp_path)] == [1, None, None]


@pytest.mark.parametrize(
    ("nodes", "cpus"),
    [
        ([1, 0, 1], [(4, 5), (0, 1, 2, 3), (6, 7)]),
        ([None, None], [(0, 1, 2, 3), (4, 5, 6, 7)]),
        ([3], [(4, 5, 6, 7)]),  # a node without CPUs, beside node 1
        ([0] * 5, [(0,), (1,), (2,), (3,), (4, 5, 6, 7)]),
    ],
)
def test_each_gpu_gets_disjoint_cores_near_it(tmp_path, nodes, cpus):
    topology = read_topology(write_machine(tmp_path, smt=1, extra=(1 << 30, 0)))
    cards = tuple(Gpu(f"GPU-{index}", "A GPU", node) for index, node in enumerate(nodes))
    workers = plan(topology, Limits(), Wishes(gpus=cards)).workers
    assert [(w.gpu, w.cpus) for w in workers] == [
        (g.uuid, c) for g, c in zip(cards, cpus, strict=True)
    ]


def test_weights_and_cache_are_on_each_gpu_and_not_on_the_host(tmp_path):
    topology, gib = read_topology(write_machine(tmp_path)), 1 << 30
    size = ModelSize(800 * gib, gib, kv_minimum=gib, kv_one_context=gib, kv_plenty=10 * gib)
    cards = Gpu("GPU-0", "A GPU", 0, 1000 * gib), Gpu("GPU-1", "A GPU", 1, 2000 * gib)
    workers = plan(topology, Limits(), Wishes(gpus=cards), size).workers
    assert [(one.kv_bytes, one.weights, one.cache) for one in workers] == [
        (99 * gib, (), ()),
        (160 * gib, (), ()),
    ]
    with pytest.raises(PlacementError, match=r"not enough memory on A GPU \(GPU-0\)"):
        plan(topology, Limits(), Wishes(gpus=cards, kv_bytes=100 * gib), size)


def test_a_server_loads_each_gpu_with_torch(driver, monkeypatch, tmp_path, tiny_model):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    monkeypatch.setenv("PADDOCK_CLAIMS_FILE", str(tmp_path / "claims"))
    config, topology = (
        EngineConfig(device="cuda", max_model_len=64),
        read_topology(write_machine(tmp_path)),
    )
    machine = Machine(
        topology, Limits(), PlacementSettings(kv_cache_size=1 << 20).wishes("cuda"), Claims()
    )
    chosen = plan_host([Checkpoint.open(tiny_model)], config, machine, Reserve(0))
    assert [one.gpu for one in chosen.plan.workers] == [UUIDS[2], UUIDS[1]]
    for own in map(chosen.config_for, chosen.plan.workers):
        assert (own.uses_torch, own.device, own.blocks) == (True, "cuda", 128)
