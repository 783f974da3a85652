"""What a GGUF file weighs by its own header, and what it takes in a worker."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gguf
import psutil
from loading import time_loading
from steps import make_engine, unpin

from paddock.contract.requests import EngineRequest, Generate
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub.locate import locate


def bits_a_weight(file: Path) -> float:
    matrices = [tensor for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) > 1]
    return 8 * sum(one.n_bytes for one in matrices) / sum(one.n_elements for one in matrices)


def stored_bytes_a_token(file: Path) -> float:
    """A token reads its own experts, and the embedding only where that is the output layer too."""
    reader = gguf.GGUFReader(file)
    sizes: dict[str, float] = {tensor.name: tensor.n_bytes for tensor in reader.tensors}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    family = reader.fields["general.architecture"].contents()
    for name in (name for name in sizes if "_exps" in name):
        used, count = (reader.fields[f"{family}.expert_{one}count"] for one in ("used_", ""))
        sizes[name] *= used.contents() / count.contents()
    return sum(sizes.values())


def memory_and_load(file: Path) -> tuple[float, float]:
    """Resident memory over the file's size, and GB of the file loaded a second."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        held, seconds = process.submit(_load, file).result()
    return held / file.stat().st_size, file.stat().st_size / seconds / 1e9


def _load(file: Path) -> tuple[int, float]:
    """What a second engine adds, after one step and with next to no KV cache; and a later load.

    The first pays for what a process needs once, which would weigh on a file of a few layers.
    """
    path = locate(str(file))
    weights, engines, resident = Checkpoint.open(path).stored_format, [], []
    for _ in range(2):
        engines.append(make_engine(path, weights, 16))
        engines[-1].add(EngineRequest(0, [0], Generate(1)))
        engines[-1].step()
        resident.append(psutil.Process().memory_info().rss)
        unpin()
    engines.clear()
    gc.collect()
    return resident[1] - resident[0], time_loading(path, weights)
