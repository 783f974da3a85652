"""One step: schedule, run the model, sample, report."""

from collections.abc import Iterator

from paddock.proto import worker_pb2 as pb
from paddock.worker.engine.paged_cache import PagedCache
from paddock.worker.engine.sampler import Answer, Question, Sampler
from paddock.worker.engine.scheduler import Chunk, Scheduler
from paddock.worker.engine.sequence import Sequence
from paddock.worker.ops.interface import MAX_LOGIT_ROWS, Backend, Segment


class Engine:
    def __init__(self, backend: Backend, sampler: Sampler, load: pb.Load, vocab_size: int) -> None:
        self.backend = backend
        self._cache = PagedCache(load.blocks, load.block_size, load.prefix_caching)
        self.scheduler = Scheduler(self._cache, load.token_budget, load.max_sequences)
        self.sampler = sampler
        self._vocab_size = vocab_size
        # A sequence larger than the whole cache would preempt itself for ever.
        self._max_length = min(load.max_model_len, load.blocks * load.block_size)
        self._sequences: dict[int, Sequence] = {}
        self._report = pb.Step()

    def add(self, request: pb.Request) -> None:
        self.abort(request.id)
        sequence = Sequence(request)
        if fault := self._find_fault(sequence):
            self._report.updates.add(
                id=request.id, attempt=request.attempt, finish=pb.FINISH_ERROR, error=fault
            )
            return
        self._sequences[request.id] = sequence
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    def is_idle(self) -> bool:
        return not self._sequences

    def room(self) -> pb.Room:
        pool = self._cache.pool
        return pb.Room(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            used_blocks=pool.total - pool.available,
            free_blocks=pool.free,
        )

    def step(self) -> pb.Step:
        schedule = self.scheduler.schedule()
        if schedule.chunks:
            self._compute(schedule.chunks)
        report, self._report = self._report, pb.Step()
        lost, gained = self._cache.pool.take_events()
        report.lost_blocks.extend(lost)
        report.gained_blocks.extend(gained)
        report.room.CopyFrom(self.room())
        report.progress = self.backend.progress()
        report.preemptions = schedule.preemptions
        return report

    def _find_fault(self, sequence: Sequence) -> str | None:
        """The controller checks all this. If it ever errs, one request fails and no more."""
        sampling = sequence.request.sampling
        if not sequence.prompt_length or max(sequence.tokens) >= self._vocab_size:
            return "the prompt is empty or has a token outside the vocabulary"
        if not len(sequence.tokens) <= sequence.max_length <= self._max_length:
            return f"the sequence does not fit in {self._max_length} tokens"
        if not (0 <= sampling.temperature <= 1e20 and 0 < sampling.top_p <= 1):
            return "temperature or top_p is out of range"
        return None

    def _compute(self, chunks: list[Chunk]) -> None:
        tokens: list[int] = []
        questions: list[Question] = []
        for chunk in chunks:
            questions += _questions(chunk, first_row=len(tokens))
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
        segments = [Segment(start, end - start, sequence.blocks) for sequence, start, end in chunks]
        self.backend.forward(tokens, segments)

        for start in range(0, len(questions), MAX_LOGIT_ROWS):
            batch = questions[start : start + MAX_LOGIT_ROWS]
            logits = self.backend.logits([question.row for question in batch])
            for question, answer in zip(batch, self.sampler.answer(logits, batch), strict=True):
                if question.sequence.blocks:  # else an earlier row has failed it
                    self._accept(question, answer)

    def _accept(self, question: Question, answer: Answer) -> None:
        sequence = question.sequence
        if answer.token >= 0 and question.position + 1 < len(sequence.tokens):
            sequence.prompt_scores.append(answer.score())
            return

        update = self._start_update(sequence)
        if answer.token < 0:
            update.finish = pb.FINISH_ERROR
            update.error = "the model's logits are not finite; its weights may be corrupt"
        elif len(sequence.tokens) < sequence.max_length:
            sequence.tokens.append(answer.token)
            update.tokens.append(answer.token)
            if sequence.request.HasField("logprobs"):
                update.scores.append(answer.score())
            if answer.token in sequence.stop_tokens:
                update.finish = pb.FINISH_STOP
        if not update.finish and len(sequence.tokens) == sequence.max_length:
            update.finish = pb.FINISH_LENGTH
        if update.finish:
            self.abort(update.id)

    def _start_update(self, sequence: Sequence) -> pb.Update:
        request = sequence.request
        update = self._report.updates.add(
            id=request.id, attempt=request.attempt, position=len(sequence.tokens)
        )
        if not sequence.has_reported:
            sequence.has_reported = True
            update.cached_tokens = sequence.cached_tokens or 0
            update.prompt_scores.extend(sequence.prompt_scores)
            sequence.prompt_scores.clear()
        return update


def _questions(chunk: Chunk, first_row: int) -> Iterator[Question]:
    """The chunk's rows that need logits: those that score the prompt, and the sequence's last."""
    sequence, start, end = chunk
    unscored = sequence.unscored_positions()
    for position in range(max(start, unscored.start), min(end, unscored.stop)):
        yield Question(sequence, position, first_row + position - start)
    if end == len(sequence.tokens):
        yield Question(sequence, end - 1, first_row + end - 1 - start)
