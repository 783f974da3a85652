"""Turns what a step has computed into each sequence's output."""

import time
from array import array

import numpy as np

from paddock.contract.errors import RequestError
from paddock.contract.outputs import Logprobs, RequestOutput, StepOutput
from paddock.worker.backends.interface import Floats
from paddock.worker.engine.guidance.grammars import Grammars
from paddock.worker.engine.sampler import Sample
from paddock.worker.engine.sequence import Generation, Pooling, Sequence


class Reporter:
    def __init__(self, grammars: Grammars) -> None:
        self.report = StepOutput()
        self.news: dict[Sequence, RequestOutput] = {}  # of the step that is being computed
        self._grammars = grammars

    def take_report(self) -> StepOutput:
        report, self.report = self.report, StepOutput()
        return report

    def take_news(self) -> dict[Sequence, RequestOutput]:
        news, self.news = self.news, {}
        return news

    def refuse(self, sequence: Sequence, fault: RequestError) -> None:
        output = self._start_output(sequence)
        output.finish = "refused" if fault.code == "INVALID_ARGUMENT" else "error"
        output.error = str(fault)

    def finish_pooling(self, sequence: Pooling, vector: Floats) -> None:
        output = self._start_output(sequence)
        if np.isfinite(vector).all():
            output.finish, output.vector = "pooled", array("f", vector.tobytes())
        else:
            output.finish = "error"
            output.error = "the model's outputs are not finite; its weights may be corrupt"

    def accept(self, sequence: Generation, position: int, sample: Sample) -> None:
        token, logprob, top = sample
        if token >= 0 and position + 1 < len(sequence.tokens):
            assert sequence.prompt_logprobs is not None
            sequence.prompt_logprobs.append(logprob, top)
            return
        if (output := self.news.get(sequence)) is None:
            output = self.news[sequence] = self._start_output(sequence)
            output.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
            output.logprobs = None if sequence.task.logprobs is None else Logprobs()
        if token < 0:
            output.finish = "error"
            output.error = "the model's logits are not finite; its weights may be corrupt"
        elif len(sequence.tokens) < sequence.max_length:
            sequence.tokens.append(token)
            output.tokens.append(token)
            if output.logprobs is not None:
                output.logprobs.append(logprob, top)
            if token in sequence.stop_tokens:
                output.finish = "stop"
        if not output.finish and len(sequence.tokens) == sequence.max_length:
            output.finish = "length"
        if not output.finish and sequence.guide:
            started = time.perf_counter()
            if fault := sequence.guide.accept(token):
                output.finish, output.error = "refused", fault
            if sequence.task.grammar:
                self._grammars.count(time.perf_counter() - started)

    def _start_output(self, sequence: Sequence) -> RequestOutput:
        request = sequence.request
        output = RequestOutput(request.id, request.attempt, len(sequence.tokens), [])
        self.report.outputs.append(output)
        if not sequence.has_reported:
            sequence.has_reported, output.cached_tokens = True, sequence.cached_tokens or 0
        return output
