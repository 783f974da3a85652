"""A LoRA adapter as PEFT saves it, copied so that training can go on in its folder."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from paddock.contract.errors import PaddockError
from paddock.contract.requests import LoraPair
from paddock.models.adapters.peft_config import PeftConfig
from paddock.models.files.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    copy_small_files,
    hold_directory,
    hold_file,
    read_header,
)
from paddock.models.files.held import HeldFile, HeldPath
from paddock.models.files.schema import blaming
from paddock.models.files.stored import FLOAT_FORMATS, StoredTensor

MAX_RANK = 1024
_HALF = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


class StoredPair(NamedTuple):
    module: str  # as transformers calls it
    is_table: bool
    scale: float
    down: StoredTensor  # PEFT's A
    up: StoredTensor

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def read(self) -> LoraPair:
        down, up = self.down, self.up
        return LoraPair(*self[:3], self.rank, down.format, down.read(), up.format, up.read())


@dataclass(frozen=True)
class Adapter:
    digest: bytes  # of its weights and their scales
    config: PeftConfig = field(compare=False)
    folder: HeldPath
    pairs: Sequence[StoredPair] = field(compare=False)  # without those that add nothing
    others: Mapping[str, StoredTensor] = field(compare=False)  # whole tensors, by the base's names

    @cached_property
    def stored_bytes(self) -> int:
        return sum(pair.down.length + pair.up.length for pair in self.pairs)

    @classmethod
    def open(cls, path: Path) -> "Adapter":
        folder = copy_small_files(directory := hold_directory(path), ADAPTER_CONFIG)
        config = PeftConfig.read(folder / ADAPTER_CONFIG)
        halves: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
        others = {}
        for name, tensor in sorted(read_header(file := _copy_weights(directory)).items()):
            if half := _HALF.fullmatch(name := name.removeprefix("base_model.model.")):
                halves.setdefault((half[1], bool(half[3])), {})[half[2] or half[3]] = tensor
            else:
                others[name.replace(".base_layer.", ".")] = tensor
        with blaming(file):
            if not halves:
                raise ValueError("it has no lora_A and lora_B tensors")
            pairs = [_pair(config, *key, tensors) for key, tensors in halves.items()]
            pairs = list(filter(_adds_something, pairs))
        digest = blake3()
        for pair in pairs:
            facts = pair[:3], [(one.format, one.shape) for one in pair[3:]]
            digest.update(json.dumps(facts).encode() + pair.down.read() + pair.up.read())
        return cls(digest.digest(), config, folder, pairs, others)


def _copy_weights(directory: HeldFile) -> HeldFile:
    """To a file without a name, which unlike our own memory the kernel can page out."""
    if (file := hold_file(directory, ADAPTER_WEIGHTS)) is None:
        raise PaddockError(
            f"{directory} has no {ADAPTER_WEIGHTS}; Paddock reads weights from safetensors files"
        )
    before = file.stamp()
    try:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file.open("rb"), copy)
            copy.flush()
            held = HeldFile(file.path, os.dup(copy.fileno()))
    except OSError as error:
        cause = f"cannot copy {file} to a temporary file: {error.strerror}; TMPDIR says where"
        raise PaddockError(cause) from None
    if file.stamp() != before:
        raise PaddockError(f"{file} is being written; try again when it is whole")
    return held


def _pair(
    config: PeftConfig, module: str, is_table: bool, halves: dict[str, StoredTensor]
) -> StoredPair:
    if len(halves) < 2:
        raise ValueError(f"{module} has only one of lora_A and lora_B")
    down, up, rank = halves["A"], halves["B"], config.rank_of(module)
    if len(down.shape) != 2 or len(up.shape) != 2:
        raise ValueError(f"{module} is not a linear layer, so LoRA on it is not supported")
    if down.shape[0] != rank or up.shape[1] != rank:
        raise ValueError(f"{module} does not have the rank of {rank} in {ADAPTER_CONFIG}")
    if rank > MAX_RANK:
        raise ValueError(f"{module} has the rank {rank}, and the most is {MAX_RANK}")
    if odd := {down.format, up.format}.difference(FLOAT_FORMATS):
        raise ValueError(f"{module} is {odd.pop()}, which is not supported")
    return StoredPair(module, is_table, config.scale_of(module), down, up)


def _adds_something(pair: StoredPair) -> bool:
    """Training leaves a layer that it never reaches at zero, as a vision tower is by text."""
    import numpy as np  # most controllers never need it

    from paddock.models.files.floats import widen

    halves = [widen(one.read(), one.format) for one in (pair.down, pair.up)]
    if not all(np.isfinite(half).all() for half in halves):
        raise ValueError(f"the weights of {pair.module} are not finite")
    return bool(pair.scale) and all(half.any() for half in halves)
