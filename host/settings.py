"""What the operator can ask of a host."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from paddock.affinity import PlacementError, Wishes, read_topology
from paddock.affinity.machine.gpus import read_gpus
from paddock.affinity.notation import parse_list
from paddock.affinity.placement import Goal
from paddock.affinity.speed import Rates
from paddock.contract import setting_types as kinds
from paddock.contract.errors import PaddockError
from paddock.contract.setting_types import setting


def _address(text: str) -> str:
    match = re.fullmatch(
        r"(?:[\w.-]+|\[[\da-fA-F:.]+(?:%[\w.-]+)?\]):(\d{1,5})", text.strip(), re.ASCII
    )
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError(f"{text!r} is not a host and a port, such as head:6379 or [::1]:50052")
    return match[0]


def _addresses(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_address, re.findall(r"[^\s,]+", text) or [text])))


def _ray_address(text: str) -> str:
    if "://" in text:
        raise ValueError("run it on a node of the cluster, with the head's HOST:PORT or auto")
    return "auto" if text.strip() == "auto" else _address(text)


def _memory_nodes(text: str) -> str | frozenset[int]:
    try:
        if nodes := (
            kind if (kind := text.strip().lower()) in ("hbm", "ddr") else parse_list(text)
        ):
            return nodes
    except PlacementError:
        pass
    raise ValueError(f"{text!r} is not hbm, ddr, or a list such as 0-3,8")


def _adapters(text: str) -> tuple[tuple[str, str], ...]:
    """Words, or JSON: a list of entries, one entry, or paths by name."""
    given = json.loads(text) if text.lstrip().startswith(("[", "{")) else kinds.words(text)
    pairs: list[tuple[object, object]] = []
    for entry in given if isinstance(given, list | tuple) else [given]:
        if isinstance(entry, str) and entry.lstrip().startswith("{"):
            entry = json.loads(entry)
        if not isinstance(entry, dict):
            pairs.append(str(entry).partition("=")[::2])
        else:  # vLLM's form, or else a mapping
            pairs += [(entry.get("name"), entry["path"])] if "path" in entry else entry.items()
    if not all(name and path and isinstance(path, str) for name, path in pairs):
        raise ValueError("each adapter should be given as NAME=PATH")
    if len(named := {str(name): str(path) for name, path in pairs}) < len(pairs):
        raise ValueError("two adapters have one name")
    return tuple(named.items())


_Adapters = Annotated[
    tuple[tuple[str, str], ...], BeforeValidator(_adapters), kinds.Metavar(kinds.NAMED_PATH)
]
_MemoryNodes = Annotated[
    Literal["hbm", "ddr"] | frozenset[int] | None,
    BeforeValidator(_memory_nodes),
    kinds.Metavar("hbm|ddr|LIST"),
]
_Addresses = Annotated[tuple[str, ...], BeforeValidator(_addresses), kinds.Metavar("HOST:PORT")]
_RayAddress = Annotated[str | None, BeforeValidator(_ray_address), kinds.Metavar("ADDRESS")]


@dataclass(frozen=True)
class ModelSettings:
    model: str = setting("", "The same as the argument.", "MODEL")
    revision: str | None = setting(None, "A branch, tag or commit on the hub.", "REV")
    draft_model: str | None = setting(
        None, "Guess tokens ahead with a smaller model that has the same ones.", "MODEL"
    )
    lora_modules: _Adapters = setting(
        (), "Serve this LoRA adapter under this name too. Repeatable."
    )
    base_model: str | None = setting(
        None, "If MODEL is an adapter, what to put it on. [default: what it names]", "MODEL"
    )
    share: Annotated[float, Field(gt=0, le=1), kinds.Metavar("FRACTION")] | None = setting(
        None, "Its part of the cores, beside other models. [default: by its cost]"
    )
    load_on_demand: bool = setting(False, "Load it for its first request, and let it go when idle.")
    idle_timeout: kinds.Duration = setting(
        600, "With that, how long it stays loaded; 0 is for ever."
    )

    @property
    def listed(self) -> list[str]:
        return [self.model, *filter(None, [self.draft_model])]


@dataclass(frozen=True)
class PlacementSettings:
    workers: kinds.WholeNumber | None = setting(
        None,
        "How many workers; 0 leaves all to joined hosts. [default: by --optimize]",
        alias="data-parallel-size",
    )
    tensor_parallel_size: kinds.Count | None = setting(
        None, "Teams in a worker, each with a share of the model. [default: one for each NUMA node]"
    )
    optimize: Goal = setting("balanced", "Lay workers out for one stream's speed, or for all's.")
    doctor_report: kinds.File | None = setting(
        None, "Estimate speeds from this report of `paddock doctor`."
    )
    cores_per_worker: kinds.Count | None = setting(None, "Make as many workers of N cores as fit.")
    cores: kinds.Count | None = setting(None, "Use N cores in all, that no other Paddock holds.")
    cpuset: kinds.Numbers | None = setting(None, "Use only these CPUs, such as 0-15,32-47.")
    memory_nodes: _MemoryNodes = setting(None, "Use only this memory.")
    memory: kinds.Size | None = setting(
        None, "Plan for this much memory in all. [default: what is free]"
    )
    kv_cache_size: kinds.Size | None = setting(
        None,
        "Each worker's KV cache, such as 2GiB. [default: from free memory]",
        alias="kv-cache-memory-bytes",
    )
    cache_spill_nodes: kinds.Numbers | None = setting(
        None, "Slower memory for blocks that leave the KV cache. [default: the DDR behind HBM]"
    )
    cache_spill_size: kinds.SizeOrZero | None = setting(
        None, "Each worker's part of it; 0 is off. [default: from free memory]"
    )

    def wishes(self, device: str, root: Path = Path("/")) -> Wishes:
        """For the machine at `root`."""
        gpus, rates = read_gpus(root) if device == "cuda" else (), Rates()
        if device == "cuda" and not gpus:
            raise PaddockError("--device cuda: no GPU is visible")
        if self.doctor_report:
            from paddock.host.measured import read_rates  # every command imports settings

            rates = read_rates(self.doctor_report, read_topology(root))
        return Wishes(
            workers=self.workers,
            cores_per_worker=self.cores_per_worker,
            cpuset=self.cpuset,
            memory_nodes=self.memory_nodes,
            kv_bytes=self.kv_cache_size,
            cores=self.cores,
            gpus=gpus,
            memory=self.memory,
            teams=self.tensor_parallel_size,
            optimize=self.optimize,
            rates=rates,
            spill_nodes=self.cache_spill_nodes,
            spill_bytes=self.cache_spill_size,
        )


@dataclass(frozen=True)
class JoinSettings:
    join_port: kinds.Port | None = setting(None, "Let other hosts join on this port.")
    join_host: str | None = setting(
        None, "Its address. [default: --host, or this Ray node's]", "ADDRESS"
    )
    join_secret: str | None = setting(None, "Both sides make their TLS keys from it.", "KEY")
    join_secret_file: kinds.File | None = setting(None, "The same, from a file.")
    join_certfile: kinds.File | None = setting(None, "A PEM chain of your own for the join port.")
    join_keyfile: kinds.File | None = setting(None, "Its private key. [default: in the same file]")
    join_ca_file: kinds.File | None = setting(
        None, "Hosts want a certificate from these authorities."
    )
    join: _Addresses = setting((), "A controller's join port, or a name for several. Repeatable.")
    join_timeout: kinds.Duration = setting(
        0, "Give up after this long without a controller; 0 is never."
    )
    host_name: str | None = setting(
        None, "What the controller calls this host. [default: its own name]", "NAME"
    )
    health_port: kinds.Port | None = setting(None, "Answer gRPC health checks here.")


@dataclass(frozen=True)
class RaySettings:
    ray: _RayAddress = setting(None, "Run the workers on this Ray cluster, or on auto.")
    ray_cpus: kinds.Count | None = setting(
        None, "Ray's CPUs to take on each node. [default: all free]"
    )
    ray_group: str | None = setting(
        None, "Controllers with the same group and join secret share their workers.", "NAME"
    )
    ray_label: kinds.Words = setting(
        (), "Use only the Ray nodes with this label. Repeatable.", "KEY=VALUE"
    )
    ray_resource: kinds.Words = setting(
        (), "Use only those with this resource, and take N of it.", "NAME[=N]"
    )


@dataclass(frozen=True)
class JoinerSettings:
    """All that a host decides for itself when it joins. Its controller sets the rest."""

    models: ModelSettings  # the host's own copy of one, if any
    placement: PlacementSettings
    joining: JoinSettings
    device: str
    instruction_set: str
    health_host: str
    shutdown_timeout: float
    disk: tuple[str, int] | None = None  # its own --cache-dir, and that size
    copies: tuple[str, ...] = ()  # of further models
