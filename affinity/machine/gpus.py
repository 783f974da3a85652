"""The NVIDIA GPUs that this process may use. Without a driver there are none, and no complaint."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from paddock.affinity.machine import sysfs


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    node: int | None
    free_memory: int = 0  # 0 is unknown


def read_gpus(root: Path = Path("/")) -> tuple[Gpu, ...]:
    """Under another root, the driver's files there are read, and CUDA_VISIBLE_DEVICES is not."""
    if root != Path("/"):
        return tuple(_from_files(root))
    return _visible(_from_nvml(root), os.environ.get("CUDA_VISIBLE_DEVICES"))


def _from_nvml(root: Path) -> list[Gpu]:
    import pynvml

    gpus = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with contextlib.suppress(pynvml.NVMLError):  # a device cgroup may deny this one
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    node = _node_of(root, pynvml.nvmlDeviceGetPciInfo(handle).busId)
                    name = pynvml.nvmlDeviceGetName(handle)
                    gpus.append(Gpu(pynvml.nvmlDeviceGetUUID(handle), name, node, _free(handle)))
        finally:
            pynvml.nvmlShutdown()
    return gpus


def _free(handle: object) -> int:
    import pynvml

    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
    except pynvml.NVMLError:  # a GPU that shares the host's memory does not say
        return 0


def _from_files(root: Path) -> list[Gpu]:
    gpus = []
    for folder in sysfs.entries(root / "proc/driver/nvidia/gpus"):
        facts = dict(re.findall(r"(.+?):\s+(.+)", sysfs.read(folder / "information") or ""))
        uuid, name = facts.get("GPU UUID", folder.name), facts.get("Model", "GPU")
        gpus.append(Gpu(uuid, name, _node_of(root, folder.name)))
    return gpus


def _node_of(root: Path, bus_id: str | bytes) -> int | None:
    # NVML writes the domain in eight capital digits, and sysfs in at least four small ones.
    text = bus_id.decode() if isinstance(bus_id, bytes) else bus_id
    address = re.sub(r"^0+(?=[0-9a-f]{4,}:)", "", text.lower())
    node = sysfs.read_int(root / "sys/bus/pci/devices" / address / "numa_node")
    return None if node is None or node < 0 else node


def _visible(gpus: list[Gpu], setting: str | None) -> tuple[Gpu, ...]:
    """Each entry is an index or the start of a UUID. As in CUDA, a bad one ends the list."""
    if setting is None:
        return tuple(gpus)
    chosen: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        else:
            matches = [
                gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)
            ]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return tuple(chosen)
