"""One step: schedule, run the model, sample, report."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from paddock.contract.engine_config import EngineConfig
from paddock.contract.errors import RequestError
from paddock.contract.outputs import EngineStats, StepOutput
from paddock.contract.requests import Content, EngineRequest, Pool, Work
from paddock.models.checkpoint import Checkpoint
from paddock.models.graph.graph import max_logit_rows
from paddock.worker.backends.interface import Backend
from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.cache.tiers.disk import DiskTier
from paddock.worker.cache.tiers.relayed import Ask
from paddock.worker.cache.tiers.restorer import Restorer
from paddock.worker.cache.tiers.saver import Saver
from paddock.worker.cache.tiers.tier import Tier
from paddock.worker.engine.adapters import Adapters
from paddock.worker.engine.batch import Batch, Draft
from paddock.worker.engine.guidance.grammars import Grammars
from paddock.worker.engine.guidance.guide import Guide, needs_guide
from paddock.worker.engine.inserts import Inserts
from paddock.worker.engine.pace import Pace
from paddock.worker.engine.pooling import pool
from paddock.worker.engine.reporter import Reporter
from paddock.worker.engine.sampler import LogitRow, Sampler
from paddock.worker.engine.scheduler import Schedule, Scheduler
from paddock.worker.engine.sequence import Generation, Pooling, Sequence
from paddock.worker.engine.speculation.draft_head import DraftHead
from paddock.worker.engine.speculation.draft_model import DraftModel
from paddock.worker.engine.speculation.speculator import Speculator
from paddock.worker.engine.vision import Vision

# With nothing to do but wait for a grammar, the engine looks up this often for new requests.
_WAIT_SECONDS = 0.02
# The shortest and the longest turn of the encoder of images.
_ENCODER_SECONDS = 0.05, 0.25


class Engine:
    def __init__(
        self,
        backend: Backend,
        sampler: Sampler,
        config: EngineConfig,
        model: Checkpoint,
        draft_model: DraftModel | None = None,
        tiers: Collection[Tier] = (),
        threads: int = 1,
    ) -> None:
        self.backend, self.sampler = backend, sampler
        spec, budget = backend.store.spec, config.max_num_batched_tokens
        if is_bidirectional := backend.graph.is_bidirectional:
            config = replace(config, enable_prefix_caching=False)
        self._cache = BlockManager(spec, config, backend.store.stripes)
        wholes = bool(backend.graph.picture_tokens), is_bidirectional
        self.scheduler = Scheduler(self._cache, budget, config.max_num_seqs, *wholes)
        self.saver = Saver(tiers, self._cache, backend.store) if tiers else None
        self._restorer = Restorer(tiers, self.scheduler, backend.store, threads)
        tier_bytes = max((one.capacity for one in tiers), default=0)
        self.tier_blocks = tier_bytes // max(1, spec.block_bytes)
        self.shares_tiers = any(isinstance(one, DiskTier) for one in tiers)
        self._vocab_size, self._logit_rows = model.config.vocab_size, max_logit_rows(budget)
        self.speculator: Speculator | None = None
        self._head = DraftHead(backend, sampler, config) if backend.graph.head else None
        if (drafter := draft_model or self._head) or config.prompt_lookup:
            self.speculator = Speculator(config, drafter, model, not spec.states)
        tiler = model.config.tiler(model.folder)
        vision = Vision(tiler, model, backend, config) if tiler else None
        self._inserts = Inserts(model.config.hidden_size, vision)
        self.grammars = Grammars(self._inserts.cached_bytes)
        self.adapters = defaultdict[int, Adapters](lambda: Adapters(backend, model))  # by caller
        self.relays: dict[int, Ask] = {}  # likewise
        self._pace = Pace(config.target_token_gap)
        self._short_context = model.short_context
        self._generates, self._outputs = model.generates, model.outputs
        # A sequence larger than the whole cache would preempt itself for ever.
        self._max_length = spec.longest(config.blocks, budget, config.max_model_len)
        self._sequences: dict[int, Sequence] = {}
        self._unscheduled: set[Sequence] = set()  # those that wait for their grammar
        self._reporter = Reporter(self.grammars)

    def take(self, work: Work, caller: int = 0) -> None:
        self.grammars.vocabulary = work.vocabulary or self.grammars.vocabulary
        for request_id in work.aborts:
            self.abort(request_id)
        self.adapters[caller].take(work)
        for request in work.requests:
            self.add(request, work.contents, caller)

    def add(
        self,
        request: EngineRequest,
        contents: Mapping[bytes, Content] | None = None,
        caller: int = 0,
    ) -> None:
        """`contents` has, by digest, all that its inserts name."""
        self.abort(request.id)
        task = request.task
        sequence = Pooling(request, task) if isinstance(task, Pool) else Generation(request, task)
        sequence.short_context, sequence.caller = self._short_context, caller
        try:
            self._check(sequence)
            sequence.adapter = self.adapters[caller].get(request.adapter)
            if isinstance(sequence, Generation) and needs_guide(sequence.task):
                vocabulary = self.grammars.vocabulary
                sequence.guide = Guide(request, sequence.task, self._vocab_size, vocabulary)
            has_its_rows = self._inserts.add(sequence, contents or {})
        except ValueError as fault:
            self._refuse(sequence, RequestError(str(fault), "INTERNAL"))
            return
        self._sequences[request.id] = sequence
        if has_its_rows:
            self._start(sequence)

    def abort(self, request_id: int) -> None:
        if (sequence := self._sequences.pop(request_id, None)) is None:
            return
        if sequence in self._unscheduled:
            self._unscheduled.remove(sequence)
        elif sequence in self._inserts.waiting:
            self._inserts.remove(sequence)
        elif not sequence.tables and sequence in self._restorer:
            self._restorer.remove(sequence)
        else:
            self.scheduler.remove(sequence)
        if isinstance(sequence, Generation):
            self.grammars.remove(sequence)
            if self.speculator:
                self.speculator.forget(sequence)
        if self.speculator and not self._sequences:
            self.speculator.end_spell()

    def forget(self, caller: int) -> None:
        """Drops a controller's sequences and adapters."""
        for sequence in [one for one in self.sequences if one.caller == caller]:
            self.abort(sequence.request.id)
        self.adapters.pop(caller, None)
        self.relays.pop(caller, None)

    def report_whole_cache(self) -> None:
        """In the next step, for a new controller."""
        self._cache.repeat_events()

    @property
    def sequences(self) -> Iterable[Sequence]:
        return self._sequences.values()

    def close(self) -> None:
        """For one that lives in another program's process."""
        self._restorer.close()
        if self.saver:
            self.saver.close()

    def is_idle(self) -> bool:
        return not self._sequences

    def stats(self) -> EngineStats:
        cache, running, waiting = self._cache, self.scheduler.running, self.scheduler.waiting
        backlog = finishing = empty_slots = 0
        for sequence in running:
            length = len(sequence.tokens)
            backlog += length - sequence.computed - 1
            finishing += length + 1 == sequence.max_length
            empty_slots += -sequence.computed % cache.block_size
        preempted = [sequence for sequence in waiting if sequence.cached_tokens is not None]
        groups = len(cache.spec.windows)
        return EngineStats(
            running=len(running),
            waiting=len(self._sequences) - len(running),
            used_blocks=cache.pool.total // groups - cache.pool.available // groups,
            free_blocks=cache.pool.free // groups,
            backlog=backlog + sum(len(sequence.tokens) for sequence in preempted),
            wanted_blocks=sum(map(cache.blocks_for, preempted)),
            finishing=finishing,
            empty_slots=empty_slots,
            progress=self.backend.progress(),
            least_seconds=self._pace.least_seconds,
            token_seconds=self._pace.token_seconds,
            restored_tokens=self._restorer.tokens,
        )

    def step(self) -> StepOutput:
        for sequence in self._restorer.work(self._pace.token_seconds):
            self._enqueue(sequence)
        self._take_matchers()
        streams = sum(sequence.has_reported for sequence in self.scheduler.running)
        schedule = self.scheduler.schedule(self._pace.budget(streams))
        seconds = self._compute(schedule) if schedule.chunks else 0.0
        self._set_aside()
        if self.saver:
            self.saver.save()
        if self._inserts.waiting:
            self._encode(seconds)
        report = self._reporter.take_report()
        report.blocks, report.tails = self._cache.take_events()
        report.stats = self.stats()
        report.preempted += (sequence.request.id for sequence in schedule.preempted)
        report.preemptions, report.seconds = len(report.preempted), seconds
        report.admitted = [sequence.request.id for sequence in schedule.admitted]
        return report

    def _check(self, sequence: Generation | Pooling) -> None:
        """The controller checks all this. If it ever errs, one request fails and no more."""
        if not sequence.prompt_length or max(sequence.tokens) >= self._vocab_size:
            raise ValueError("the prompt is empty or has a token outside the vocabulary")
        if not len(sequence.tokens) <= sequence.max_length <= self._max_length:
            raise ValueError(f"the sequence does not fit in {self._max_length} tokens")
        if not self.scheduler.can_take(sequence):
            raise ValueError("what must be read at once has more tokens than a step")
        if isinstance(task := sequence.task, Pool):
            if task.kind == "logits" and max(task.outputs, default=2**32) >= self._outputs:
                raise ValueError("a score names no outputs, or one that the model does not have")
        elif not self._generates:
            raise ValueError("this model embeds or scores texts, and cannot generate")
        elif (task.grammar or task.thinking) and self.grammars.vocabulary is None:
            raise ValueError("a grammar or a budget for thinking came before the vocabulary")

    def _start(self, sequence: Sequence) -> None:
        if not self._restorer.add(sequence, self.relays.get(sequence.caller)):
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        if isinstance(sequence, Generation) and sequence.task.grammar:
            self.grammars.add(sequence)
            self._unscheduled.add(sequence)
        else:
            self.scheduler.add(sequence)

    def _take_matchers(self) -> None:
        if self._unscheduled and len(self._unscheduled) == len(self._sequences):
            self.grammars.wait(_WAIT_SECONDS)
        finished = self.grammars.work()
        self._set_aside()
        for sequence, fault in finished:
            if sequence.request.id not in self._sequences:
                continue
            if fault:
                self._refuse(sequence, RequestError(fault))
            elif sequence in self._unscheduled:
                self._unscheduled.remove(sequence)
                self.scheduler.add(sequence)

    def _set_aside(self) -> None:
        """Preempts the sequences that have lost their matchers."""
        for sequence in self.grammars.take_suspended():
            if sequence.request.id in self._sequences and sequence not in self._unscheduled:
                self._reporter.report.preempted += [sequence.request.id] * bool(sequence.tables)
                self.scheduler.remove(sequence)
                self._unscheduled.add(sequence)

    def _encode(self, step_seconds: float) -> None:
        """The encoder takes turns with the batch, and gets about as much time."""
        least, most = _ENCODER_SECONDS
        turn = min(max(least, step_seconds), most)
        for sequence, fault in self._inserts.work(turn, may_wait=not step_seconds):
            if fault:
                self._refuse(sequence, fault)
            else:
                self._inserts.remove(sequence)
                self._start(sequence)

    def _refuse(self, sequence: Sequence, fault: RequestError) -> None:
        self._reporter.refuse(sequence, fault)
        self.abort(sequence.request.id)

    def _compute(self, schedule: Schedule) -> float:
        """Returns the seconds that it took."""
        drafts = self._draft(self.speculator, schedule) if self.speculator else {}
        started = time.perf_counter()
        batch = Batch(schedule, drafts)
        self.backend.forward(batch.tokens, batch.segments, batch.given, batch.adapters)
        for pooled, vector in pool(self.backend, batch.pooled):
            self._reporter.finish_pooling(pooled, vector)
            self.abort(pooled.request.id)
        for start in range(0, len(batch.logit_rows), self._logit_rows):
            self._sample(batch.logit_rows[start : start + self._logit_rows])
        if self._head:
            self._head.read(batch)
        outcomes = {}
        for sequence, draft in drafts.items():
            drafted, accepted = len(draft.tokens), len(sequence.tokens) - sequence.computed - 1
            self._cache.settle_draft(sequence, drafted, accepted := max(0, accepted))
            outcomes[sequence] = drafted, accepted
            self._reporter.report.drafted_tokens += drafted
            self._reporter.report.accepted_tokens += accepted
        for grown, output in self._reporter.take_news().items():
            if output.finish:
                self.abort(output.id)
            elif len(grown.tokens) == self._short_context + 1:
                self.scheduler.restart(grown)
                self._reporter.report.preempted.append(output.id)
        seconds = time.perf_counter() - started
        self._pace.observe(len(batch.tokens), seconds)
        if self.speculator:
            self.speculator.observe(len(batch.tokens), seconds, outcomes)
        return seconds

    def _draft(self, speculator: Speculator, schedule: Schedule) -> dict[Generation, Draft]:
        """Drafts take only the budget and the blocks that the schedule has left over."""
        streams = [
            sequence
            for sequence, _, end in schedule.chunks
            if isinstance(sequence, Generation)
            if sequence.has_reported and end == len(sequence.tokens)
        ]
        rows, drafts = sum(end - start for _, start, end in schedule.chunks), {}
        for sequence, tokens in speculator.propose(streams, rows, schedule.budget).items():
            if (room := self._short_context - len(sequence.tokens)) >= 0:
                tokens = tokens[:room]
            if tokens and (moves := self._cache.reserve_draft(sequence, len(tokens))) is not None:
                drafts[sequence] = Draft(tokens, moves)
        return drafts

    def _sample(self, rows: list[LogitRow]) -> None:
        logits, news = self.backend.logits([one.row for one in rows]), self._reporter.news
        for index, sample in enumerate(self.sampler.sample(logits, rows)):
            sequence, position, _, guess = row = rows[index]
            if sequence in news and news[sequence].finish:
                continue
            if guess >= 0:
                # A guess counts only if it is the very token that was sampled for its position.
                if sequence.tokens[position:] != [guess] or not self.grammars.is_ready(sequence):
                    continue
                if sequence.guide:  # whose rules have moved on since the batch was sampled
                    [sample] = self.sampler.sample(logits[index : index + 1], [row])
            self._reporter.accept(sequence, position, sample)
