"""How an engine is built."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from paddock.contract.setting_types import (
    Count,
    Duration,
    Metavar,
    Size,
    also_spelt,
    one_of,
    setting,
)

_DTYPES = also_spelt(bfloat16="bf16", float16="f16", half="f16", float32="f32", float="f32")
WEIGHT_FORMATS = "bf16", "f16", "f32", "int8", "int6", "int5", "int4"
_WEIGHTS = "auto", *WEIGHT_FORMATS
BlockSize = Annotated[int, Field(ge=16, le=4096, multiple_of=16)]
_Weights = Annotated[str, one_of(_WEIGHTS), _DTYPES, Metavar("|".join(_WEIGHTS))]
_Folder = Annotated[
    str, AfterValidator(lambda text: text and str(Path(text).expanduser().absolute()))
]
_KvFormat = Annotated[Literal["auto", "f16", "bf16", "f32", "int8", "int4"], _DTYPES]


@dataclass(frozen=True)
class EngineConfig:
    """As the operator gives it, 0 and "auto" leave a choice open. A host's plan makes them all."""

    device: Literal["cpu", "cuda"] = setting(
        "cpu", "cuda runs a PyTorch worker on each visible GPU."
    )
    backend: Literal["native", "torch"] = setting(
        "native", "Our kernels, or their reference in PyTorch."
    )
    weights: _Weights = setting(
        "auto", "The weights' format in memory; auto is the checkpoint's own.", alias="dtype"
    )
    instruction_set: str = setting("auto", "Force other kernels, such as avx2.", "NAME")
    block_size: BlockSize = setting(16, "Tokens in a KV block, a multiple of 16.", "N")
    kv_cache_dtype: _KvFormat = setting("auto", "The KV cache's format; auto is f16.")
    max_model_len: Count = setting(
        0, "The most tokens in a prompt and its answer. [default: the model's]"
    )
    max_num_batched_tokens: Count = setting(
        0, "A step's token budget. [default: from the worker's cores]"
    )
    max_num_seqs: Count = setting(256, "The most sequences in a worker's batch.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV blocks of prompts that start alike.")
    target_token_gap: Duration = setting(
        0.5, "Cut prompts so that streams get a token this often; 0 is off."
    )
    prompt_lookup: bool = setting(
        True, "Guess tokens ahead from the text so far. With PyTorch, only if this is given."
    )
    draft_head: bool = setting(
        True, "Guess with the model's own MTP layer, if any. With PyTorch, only if this is given."
    )
    max_draft_tokens: Annotated[Count, Field(le=63)] = setting(
        16, "The most guesses for a sequence in one step.", alias="num-speculative-tokens"
    )
    max_image_megapixels: Annotated[int, Field(ge=0, le=64)] = setting(
        64, "Refuse larger images. Each takes 16 MB of a worker's plan. 0 serves text alone."
    )
    enable_lora: bool = setting(
        False, "Keep room for LoRA adapters, so that loading the first restarts no worker."
    )
    max_loras: Annotated[Count, Field(le=1024)] = setting(
        8, "The adapters that a worker holds at once. Any more take turns."
    )
    max_lora_rank: Annotated[Count, Field(le=1024)] = setting(
        0, "Keep room for adapters of this rank. [default: the listed ones'; or 16]"
    )
    cache_dir: _Folder = setting(
        "", "Keep KV blocks there too, across restarts. They reveal what users wrote.", "DIR"
    )
    cache_dir_size: Size = setting(16 << 30, "The most that all models keep there.")
    adapter_size: int = 0  # the weights of the largest adapter that a worker has room for
    blocks: int = 0  # in the KV cache

    @property
    def kv_format(self) -> str:
        return "f16" if self.kv_cache_dtype == "auto" else self.kv_cache_dtype

    @property
    def adapter_format(self) -> str:
        return "f32" if self.weights == "f32" or self.uses_torch else "f16"

    @property
    def sees(self) -> bool:
        return self.max_image_megapixels > 0

    @property
    def uses_torch(self) -> bool:
        return self.backend == "torch" or self.device != "cpu"

    @property
    def can_copy_blocks(self) -> bool:
        """Out of the KV cache and into it, by their names."""
        return self.enable_prefix_caching and not self.uses_torch

    def draft_weights(self, stored_format: str) -> str:
        """Guesses change no token, so a draft model is rounded even where the served one is not."""
        if self.uses_torch or stored_format not in ("bf16", "f16", "f32"):
            return stored_format
        return "int4" if self.weights == "int4" else "int8"
