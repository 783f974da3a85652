"""One answer in the making. It keeps all that a worker would need to go on with it."""

from collections.abc import Callable, Sequence

from paddock.controller.fleet.job import Job
from paddock.controller.generation.request import Piece, ScoredToken
from paddock.controller.generation.transcriber import Transcriber
from paddock.errors import RequestError
from paddock.proto import worker_pb2 as pb
from paddock.text.vocabulary import Vocabulary

_ERROR_CODES = {pb.FINISH_ERROR: "INTERNAL", pb.FINISH_REFUSED: "INVALID_ARGUMENT"}


class Choice(Job):
    deliver: Callable[[Piece | RequestError], None]

    def __init__(
        self,
        index: int,
        request: pb.Request,
        hashes: list[bytes],
        vocabulary: Vocabulary,
        transcriber: Transcriber,
    ) -> None:
        super().__init__(request, hashes)
        self.cached_tokens: int | None = None
        self.is_finished = False
        self._index = index
        self._vocabulary = vocabulary
        self._transcriber = transcriber
        self._position = len(request.prompt)
        self._append = request.output.append
        self._is_scored = request.HasField("logprobs")

    def accept(self, update: pb.Update) -> bool:
        finish = update.finish
        if finish in _ERROR_CODES:
            self.fail(RequestError(update.error, _ERROR_CODES[finish]))
            return False
        if update.position != self._position:
            self.fail(RequestError("a worker sent tokens out of order", "INTERNAL"))
            return False

        piece = Piece(self._index)
        if self.cached_tokens is None:
            self.cached_tokens, piece.vector = update.cached_tokens, update.vector[:]
            if self.request.HasField("prompt_logprobs"):
                piece.prompt_logprobs = self._score_prompt(update.prompt_scores)
                self.request.ClearField("prompt_logprobs")  # a replay need not score it again
        self._add_tokens(update, piece, finish == pb.FINISH_STOP)
        if finish and piece.finish is None:
            self._transcriber.end(piece, is_cut=True)
        self.is_finished = piece.finish is not None
        self.deliver(piece)
        return not self.is_finished

    def fail(self, error: RequestError) -> None:
        self.deliver(error)

    def _add_tokens(self, update: pb.Update, piece: Piece, ends_with_stop_token: bool) -> None:
        transcriber, tokens = self._transcriber, update.tokens[:]
        piece.token_ids = tokens
        for count, token in enumerate(tokens, 1):
            self._append(token)
            self._position += 1
            if self._is_scored:
                scored = self._scored(token, update.scores[count - 1], transcriber.length)
                piece.logprobs = *piece.logprobs, scored
            if ends_with_stop_token and count == len(tokens):
                transcriber.add_stop_token(token, piece)
            else:
                transcriber.add(token, piece)
            if piece.finish:
                piece.token_ids = tokens[:count]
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
