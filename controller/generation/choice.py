"""One answer in the making. It keeps all that a worker would need to go on with it."""

from collections.abc import Callable, Sequence

from paddock.controller.generation.request import Piece, ScoredToken
from paddock.errors import RequestError
from paddock.proto import worker_pb2 as pb
from paddock.text.detokenizer import Detokenizer
from paddock.text.stops import StopMatcher
from paddock.text.vocabulary import Vocabulary


class Choice:
    def __init__(
        self,
        index: int,
        request: pb.Request,
        vocabulary: Vocabulary,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        deliver: Callable[[Piece | RequestError], None],
    ) -> None:
        self.request = request
        self.cached_tokens: int | None = None
        self._index = index
        self._vocabulary = vocabulary
        self._detokenizer = detokenizer
        self._stops = StopMatcher(stops)
        self._deliver = deliver
        self._text_length = 0

    def accept(self, update: pb.Update) -> bool:
        """Returns whether the choice wants more."""
        request = self.request
        if update.finish == pb.FINISH_ERROR:
            self.fail(RequestError(update.error, "INTERNAL"))
            return False
        if update.position != len(request.prompt) + len(request.output):
            self.fail(RequestError("a worker sent tokens out of order", "INTERNAL"))
            return False

        piece = Piece(self._index)
        if self.cached_tokens is None:
            self.cached_tokens = update.cached_tokens
            if request.HasField("prompt_logprobs"):
                piece.prompt_logprobs = self._score_prompt(update.prompt_scores)
                request.ClearField("prompt_logprobs")  # a replay need not score it again
        self._add_tokens(update, piece)
        if update.finish and not self._stops.stopped:
            piece.text += self._stops.feed(self._detokenizer.flush()) + self._stops.flush()
        if self._stops.stopped or update.finish == pb.FINISH_STOP:
            piece.finish = "stop"
        elif update.finish:
            piece.finish = "length"
        self._deliver(piece)
        return piece.finish is None

    def fail(self, error: RequestError) -> None:
        self._deliver(error)

    def _add_tokens(self, update: pb.Update, piece: Piece) -> None:
        for index, token in enumerate(update.tokens):
            self.request.output.append(token)
            piece.token_ids.append(token)
            if update.scores:
                piece.logprobs.append(self._scored(token, update.scores[index], self._text_length))
            if update.finish == pb.FINISH_STOP and index == len(update.tokens) - 1:
                return  # the end-of-text token is counted, but is not text
            text = self._detokenizer.add(token)
            self._text_length += len(text)
            piece.text += self._stops.feed(text)
            if self._stops.stopped:
                return

    def _score_prompt(self, scores: Sequence[pb.Score]) -> list[ScoredToken]:
        first, *rest = self.request.prompt
        return [
            ScoredToken(first, self._vocabulary.bytes_of(first), None, []),
            *(self._scored(token, score) for token, score in zip(rest, scores, strict=True)),
        ]

    def _scored(self, token: int, score: pb.Score, offset: int = 0) -> ScoredToken:
        bytes_of = self._vocabulary.bytes_of
        top = [
            ScoredToken(other, bytes_of(other), logprob, [])
            for other, logprob in zip(score.top_tokens, score.top_logprobs, strict=True)
        ]
        return ScoredToken(token, bytes_of(token), score.logprob, top, offset)
