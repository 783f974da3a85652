"""Cuts a model down to the layers that a measurement needs, and scales its speed up again."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paddock.affinity import ModelSize, Wishes
from paddock.affinity.planning.estimating import StepTimer
from paddock.affinity.planning.hardware import Hardware
from paddock.affinity.speed import Rates
from paddock.contract.engine_config import EngineConfig
from paddock.doctor import measurements
from paddock.doctor.machine import Machine
from paddock.doctor.random_models import weightless_model
from paddock.doctor.report import Decode, Scaling
from paddock.host.footprint import Footprint, token_budget
from paddock.models.graph.measure import products

_BATCH = 16
# A prompt's rows stop at the last layer's attention, so one layer would leave most matrices out.
_LEAST_LAYERS = 2
_PROCESS_BYTES = 256 << 20


class ScaledModel:
    def __init__(
        self, name: str, shapes: Mapping[str, Any], config: EngineConfig, machine: Machine
    ) -> None:
        self.name, self._shapes, self._config, self._machine = name, shapes, config, machine
        self._model = weightless_model(shapes)
        whole = Footprint([self._model], config)
        self._context, self._layers = whole.typical_context, shapes["num_hidden_layers"]
        self._work = whole.work(self._context)
        self._layer_bytes = whole.sizes[0].weights / self._layers
        self._step_bytes = self._work.weight_bytes(1) + self._work.cache_bytes

    def layers_for(self, read_bytes: int, most_bytes: int) -> int:
        """So that a step reads so many bytes, unless their weights would take too many."""
        wanted = math.ceil(self._layers * read_bytes / self._step_bytes)
        return min(
            self._layers, max(_LEAST_LAYERS, min(wanted, int(most_bytes / self._layer_bytes)))
        )

    def measure(self, wishes: Wishes, layers: int, seconds: float) -> Scaling:
        """`wishes` has the measured rates, if there are any."""
        part, machine = layers / self._layers, self._machine
        vocabulary = math.ceil(self._shapes["vocab_size"] * part)
        shapes = {**self._shapes, "num_hidden_layers": layers, "vocab_size": vocabulary}
        budget = token_budget(self._config, machine.place(wishes).threads)
        tokens, model = budget + _BATCH * self._context, weightless_model(shapes)
        config = replace(
            self._config,
            blocks=math.ceil(tokens / self._config.block_size),
            max_model_len=max(budget, self._context),
            max_num_batched_tokens=budget,
        )
        footprint = Footprint([model], self._config)
        [sizes], kv_bytes = footprint.sizes, config.blocks * footprint.block_bytes
        size = ModelSize(sizes.weights, _PROCESS_BYTES + sizes.working(budget, tokens))
        worker = machine.place(replace(wishes, kv_bytes=kv_bytes), size)
        times = measurements.time_steps(worker, shapes, config, self._context, _BATCH, seconds)

        def decode(streams: int, step: float) -> Decode:
            def estimate(rates: Rates) -> float:
                hardware = Hardware(machine.topology, rates, config.instruction_set)
                return streams / StepTimer(hardware, self._work, [worker]).seconds(worker, streams)

            with_report = None if wishes.rates == Rates() else estimate(wishes.rates)
            return Decode(streams, streams * part / step, with_report, estimate(Rates()))

        nodes = sorted({node for extent in worker.weights for node in extent.nodes})
        read, known = self._step_bytes * part / times.stream, wishes.rates.node_bandwidth
        prompt_part = products(model.graph.body) / products(self._model.graph.body)
        return Scaling(
            model=self.name,
            layers=layers,
            threads=worker.threads,
            teams=len(worker.teams),
            memory_nodes=nodes,
            stream=decode(1, times.stream),
            batch=decode(_BATCH, times.batch),
            prefill_tokens_per_second=budget * prompt_part / times.prefill,
            step_bytes=int(self._step_bytes * part),
            bytes_per_second=read,
            bandwidth_share=read / sum(known[n] for n in nodes)
            if known.keys() >= {*nodes}
            else None,
        )
