"""The LoRA adapters that a worker holds for a controller, which decides when they go."""

from functools import cached_property

import numpy as np

from paddock.contract.requests import LoraPair, Work
from paddock.models.adapters.targets import Targets
from paddock.models.files.floats import widen
from paddock.models.model import Model
from paddock.worker.backends.interface import Adapter, Backend


class Adapters:
    def __init__(self, backend: Backend, model: Model) -> None:
        self._backend, self._model = backend, model
        self._held: dict[bytes, Adapter] = {}
        self._faults: dict[bytes, str] = {}

    def take(self, work: Work) -> None:
        for digest in work.dropped_adapters:
            self._held.pop(digest, None)
            self._faults.pop(digest, None)
        for digest, pairs in work.adapter_parts:
            if digest not in self._held:
                self._held[digest] = self._backend.new_adapter()
            try:
                for pair in pairs:
                    self._add(self._held[digest], pair)
            except ValueError as fault:  # the controller checks this, so only its requests fail
                self._faults[digest] = str(fault)

    def get(self, digest: bytes) -> Adapter | None:
        if digest and (digest in self._faults or digest not in self._held):
            raise ValueError(self._faults.get(digest, "a request came before its adapter"))
        return self._held.get(digest)

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._model, self._backend.graph)

    def _add(self, adapter: Adapter, pair: LoraPair) -> None:
        down = widen(pair.down, pair.down_format).reshape(pair.rank, -1)
        up = widen(pair.up, pair.up_format).reshape(-1, pair.rank)
        for one in self._targets.find(pair.module, pair.is_table, len(up), down.shape[1]):
            own_down = np.take(down, one.columns, axis=1) if one.columns else down
            own_up = np.take(up, one.rows, axis=0) if one.rows else up
            self._backend.add_pair(adapter, one.op, one.first_output, own_down, own_up, pair.scale)
