"""One answer in the making. It keeps all that a worker would need to go on with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paddock.contract.errors import RequestError
from paddock.contract.outputs import Finish, RequestOutput
from paddock.contract.requests import Content, EngineRequest, Generate
from paddock.controller.requests.outputs.logprobs import NO_SCORES, Scores
from paddock.controller.requests.outputs.transcriber import Transcriber
from paddock.controller.requests.request import Delta
from paddock.controller.routing.job import Job
from paddock.text.answers.dialect import Expectation
from paddock.text.vocabulary import Vocabulary


@dataclass
class Prepared:
    """A prompt, and all that its choices share."""

    tokens: list[int]
    expected: Expectation
    request: EngineRequest
    task: Generate
    hashes: list[bytes]
    contents: Sequence[Content]
    encoder_costs: dict[bytes, int]
    scores: Scores = NO_SCORES


class Choice(Job):
    deliver: Callable[[Delta], None]

    def __init__(
        self,
        index: int,
        request: EngineRequest,
        prompt: Prepared,
        vocabulary: Vocabulary,
        transcriber: Transcriber,
    ) -> None:
        super().__init__(request, prompt.hashes)
        self.contents, self.encoder_costs = prompt.contents, prompt.encoder_costs
        self.resumed: Delta | None = None  # the end of one that its client already has whole
        self._index, self._prompt = index, prompt
        self._vocabulary, self._transcriber = vocabulary, transcriber

    @property
    def scores_prompt(self) -> bool:
        """They are the same for every choice, so no other needs them, and nor does a replay."""
        return super().scores_prompt and self._prompt.scores is NO_SCORES

    def resume(self, tokens: Sequence[int]) -> None:
        """They are read as if a worker had just sent them, but nobody is told."""
        task, deltas = self.request.task, list[Delta]()
        assert isinstance(task, Generate)
        stops = [n for n, token in enumerate(tokens, 1) if token in task.stop_tokens]
        finish: Finish = "stop" if stops else "length" if len(tokens) == task.max_tokens else ""
        self.deliver = deltas.append
        self.accept(RequestOutput(self.id, 0, 0, list(tokens), finish=finish))
        del self.deliver
        if len(tokens) > min(task.max_tokens, len(self.output), *stops[:1]):
            raise RequestError("resume has tokens past the end of its answer", field="resume")
        if self.is_finished:
            self.resumed = Delta(self._index)
            self.resumed.finish, self.resumed.stop_reason = deltas[0].finish, deltas[0].stop_reason

    def accept(self, output: RequestOutput) -> bool:
        delta, transcriber, tokens = Delta(self._index), self._transcriber, output.tokens
        if not self.output:
            if output.prompt_logprobs is not None and self.scores_prompt:
                bytes_of, prompt = self._vocabulary.bytes_of, self._prompt
                prompt.scores = Scores(bytes_of, prompt.tokens, output.prompt_logprobs)
            delta.prompt_logprobs = self._prompt.scores
        delta.token_ids, logprobs = tokens, None
        if output.logprobs is not None:
            delta.logprobs, logprobs = Scores(self._vocabulary.bytes_of), iter(output.logprobs)
        for count, token in enumerate(tokens, 1):
            self.output.append(token)
            if logprobs:
                delta.logprobs.append(token, next(logprobs), transcriber.length)
            if output.finish == "stop" and count == len(tokens):
                transcriber.add_stop_token(token, delta)
            else:
                transcriber.add(token, delta)
            if delta.finish:
                delta.token_ids = tokens[:count]
                break
        if output.finish and delta.finish is None:
            transcriber.end(delta, is_cut=True)
        self.is_finished = delta.finish is not None
        self.deliver(delta)
        return not self.is_finished
