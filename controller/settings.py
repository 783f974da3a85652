"""What the operator asked for."""

from dataclasses import dataclass
from typing import Literal

from paddock.affinity import Wishes


@dataclass(frozen=True)
class Settings:
    model: str
    revision: str | None = None
    served_model_name: str | None = None

    workers: int | None = None
    cores_per_worker: int | None = None
    cores: int | None = None
    cpuset: frozenset[int] | None = None
    memory_nodes: Literal["hbm", "ddr"] | frozenset[int] | None = None

    backend: str = "native"
    weights: str = "auto"
    instruction_set: str = "auto"
    block_size: int = 16
    kv_cache_dtype: str = "auto"
    kv_cache_size: int | None = None
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int = 256
    enable_prefix_caching: bool = True

    host: str = "127.0.0.1"
    grpc_port: int = 50051
    http_port: int = 8000

    def weights_for(self, stored_format: str) -> str:
        return stored_format if self.weights == "auto" else self.weights

    @property
    def kv_format(self) -> str:
        return "f16" if self.kv_cache_dtype == "auto" else self.kv_cache_dtype

    @property
    def wishes(self) -> Wishes:
        return Wishes(
            workers=self.workers,
            cores_per_worker=self.cores_per_worker,
            cores=self.cores,
            cpuset=self.cpuset,
            memory_nodes=self.memory_nodes,
            kv_bytes=self.kv_cache_size,
        )
