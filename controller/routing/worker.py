"""What the router knows about a worker, across the processes that fill its place."""

import asyncio
import math
import time
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Container
from typing import Literal, NamedTuple, TypeVar

from paddock.affinity import Placement
from paddock.contract.engine_config import EngineConfig
from paddock.contract.outputs import EngineStats, StepOutput
from paddock.contract.requests import Work
from paddock.contract.supervision import HANDOVER_SECONDS
from paddock.controller.fleet.host import Host
from paddock.controller.routing.adapter_slots import AdapterSlots
from paddock.controller.routing.job import Job
from paddock.controller.routing.tier_index import TierIndex
from paddock.host.footprint import (
    REQUEST_BYTES,
    TOKEN_BYTES,
    URGENT_REQUEST_BYTES,
    bytes_in_worker,
    bytes_on_link,
)
from paddock.models.graph.cache import TOKENS_PER_STATE, CacheSpec, restorable, window_blocks

State = Literal["starting", "ready", "restarting", "stopped"]
_Key = TypeVar("_Key")

# A worker reports one step while it runs the next, and what we send then joins the one after.
_STEPS_AHEAD = 2
# With this much unsent, a worker gets no more jobs, so that one message stays bounded.
_MOST_UNSENT_BYTES = 8 << 20
# To send an adapter and pack it.
_ADAPTER_BYTES_A_SECOND = 3e8
# Of the time that computing a token takes, to read it on its host, and from another.
_READING_SHARE, _RELAYING_SHARE = 0.05, 0.2
_LEAST_HANDOVER_SECONDS = 2


class Need(NamedTuple):
    """What a job would take on one worker before it generates."""

    tokens: int  # with images and an adapter to load, in as many tokens as would take that long
    blocks: int
    has_images: bool = False


class Worker:
    def __init__(
        self,
        worker_id: int,
        placement: Placement,
        config: EngineConfig,
        spec: CacheSpec,
        host: Host | None = None,
    ) -> None:
        self.id = worker_id
        self.host = host
        self.placement = placement
        self.config, self._spec = config, spec
        self._block_size, self._budget = config.block_size, config.max_num_batched_tokens
        # How many of a prefix's last blocks need a tail: a recurrent state, or a window's pages.
        self._tail_span = (
            1 if spec.states else window_blocks(max(spec.windows) or 1, spec.block_size)
        )
        slots = spec.state_slots(config.blocks)
        self._most_running = min(config.max_num_seqs, slots or config.max_num_seqs)
        self.state: State = "starting"
        self.is_drained = False
        self.tiers: TierIndex | None = None  # which the workers of a host may share
        self.shares_tiers, self.restored_tokens = False, 0
        # The jobs that have left it, and have yet to read their blocks from its cache.
        self.donees: set[Job] = set()
        self._donates_until = 0.0
        self.pid = self.restarts = 0
        self.instruction_set = ""
        self.loaded_fraction = 0.0
        self.least_seconds = self.token_seconds = 0.0
        self.paced_at = 0.0
        self.generated_tokens = self.prompt_tokens = self.cached_tokens = 0
        self.jobs: dict[int, Job] = {}
        # Jobs in the controller's queue that wait for this worker, with their tokens to compute.
        self.awaiting: dict[Job, int] = {}
        # Jobs that have been sent and are not in the batch yet.
        self._unstarted: dict[int, Need] = {}
        self._unstarted_tokens = self._unstarted_blocks = 0
        # The tokens of those with images. They hold nobody up, since the encoder takes turns.
        self.image_backlog = 0
        # The blocks of its jobs' prompts: it has them, or is about to.
        self._held_blocks = Counter[bytes]()
        self._priorities = Counter[int]()
        # What it holds for each job, and for all. Its plan has room for a cache full of tokens.
        self._job_bytes: dict[int, int] = {}
        self._excess_bytes = -TOKEN_BYTES * config.blocks * config.block_size
        # The tails that jobs will leave while their prompts are computed.
        self._promises: dict[int, list[bytes]] = {}
        self._promised_tails = Counter[bytes]()
        self.has_work, self._outbox = asyncio.Event(), Work()
        self.forget_engine()

    def forget_engine(self) -> None:
        self._report_stats(EngineStats(free_blocks=self.config.blocks))
        self.ready_at = time.monotonic()
        self.age_at_last_step = 0.0
        self.progress = 0
        self.cached_blocks: set[bytes] = set()
        self._tails: set[bytes] = set()
        self._has_vocabulary = False
        # The images that its encoder's cache should hold, oldest first, with their tokens.
        self._images = OrderedDict[bytes, int]()
        self._image_tokens = 0
        self.adapters = AdapterSlots(self.config.max_loras)
        self._has_part_on_its_way = False
        # How those that agree in the format reach its cache: from its host, and from others.
        self.cache_format = self.cache_address = self.ticket = ""
        for job in list(self.donees):
            job.leave_donor()
        self.take_work()

    @property
    def host_name(self) -> str:
        return self.host.name if self.host else ""

    @property
    def serves(self) -> bool:
        return self.state == "ready" and not self.is_drained

    @property
    def is_donating(self) -> bool:
        return bool(self.donees) and time.monotonic() < self._donates_until

    @property
    def backlog(self) -> int:
        """Tokens that it must compute before all its jobs are generating."""
        return self._started_backlog + self._unstarted_tokens

    @property
    def spare_blocks(self) -> int:
        return self._unclaimed_blocks - self._unstarted_blocks

    @property
    def spare_places(self) -> int:
        return self._places - self.company

    @property
    def company(self) -> int:
        """Its sequences, whichever controller's."""
        return len(self.jobs) + self.stats.foreign

    def has_room(self, priority: int) -> bool:
        """Whether to send a job now. If not, it stays free to go to any worker."""
        if not self.jobs:
            return True
        excess = self._excess_bytes * self.stats.controllers  # each has a like part of the room
        if self._unsent_bytes > _MOST_UNSENT_BYTES or excess > URGENT_REQUEST_BYTES:
            return False
        has_memory = self.spare_blocks > 0 and excess <= REQUEST_BYTES
        if self.backlog < _STEPS_AHEAD * self._budget and self.spare_places > 0 and has_memory:
            return True
        if max(self._priorities) <= priority:
            return False
        # Less urgent jobs will make way, so only the others count.
        jobs = sum(count for level, count in self._priorities.items() if level <= priority)
        unstarted = sum(self.jobs[one].urgency <= priority for one in self._unstarted)
        return jobs < self._most_running and unstarted < _STEPS_AHEAD

    def need(self, job: Job, length: int) -> Need:
        size, hashes, held = self._block_size, job.hashes, self._held_blocks
        cached, shared, restored = self.cached_blocks, 0, 0
        blocks = -(-length // size)
        if hashes and not job.scores_prompt:
            # A prefix is evicted from its end, so what a worker has of one is its start.
            if hashes[0] in cached or hashes[0] in held:
                shared = bisect_left(hashes, True, key=lambda name: name not in held)
                restored = bisect_left(hashes, True, shared, key=lambda name: name not in cached)
            if self._tail_span:
                # Where every layer has a window, only the tail counts.
                most = min(len(hashes) if self._spec.windows[0] else restored, (length - 1) // size)
                kept, promised = self._tails, self._promised_tails
                restored = restorable(
                    lambda n: hashes[n] in kept or hashes[n] in promised, most, self._tail_span
                )
                shared = min(shared, restored)
        if (windows := self._spec.windows)[-1]:
            blocks = self._spec.blocks_for(length, self._budget)
            shared = shared * windows.count(0) // len(windows)
        tokens, costs = length - restored * size or 1, job.encoder_costs
        if job.donor and self.can_read(job.donor):
            is_near = job.donor.host is self.host
            tokens = math.ceil(tokens * (_READING_SHARE if is_near else _RELAYING_SHARE))
        elif self.tiers and not job.scores_prompt:
            readable = min(tokens - 1, (self.tiers.prefix(hashes, restored) - restored) * size)
            tokens -= int(readable * (1 - _READING_SHARE))
        if costs:
            tokens += sum(cost for name, cost in costs.items() if name not in self._images)
        if job.adapter and job.adapter.digest not in self.adapters.jobs:
            seconds = job.adapter.stored_bytes / _ADAPTER_BYTES_A_SECOND
            tokens += math.ceil(seconds / (self.token_seconds or seconds or 1))
        return Need(tokens, max(1, blocks - shared), bool(costs))

    def _promise_tails(self, job: Job) -> None:
        """Of a window, all; of states, those that the engine's StateCache keeps of any prompt."""
        hashes = job.hashes[: (job.prompt_length - 1) // self._block_size]
        if self._spec.states:
            period = max(1, TOKENS_PER_STATE // self._block_size)
            hashes = [*hashes[period - 1 :: period], *hashes[-1:]]
        self._promises[job.id] = hashes
        self._promised_tails.update(hashes)

    def start(self, job: Job) -> None:
        if job.donor and not self.can_read(job.donor):
            job.leave_donor()
        need = self._unstarted[job.id] = self.need(job, job.length)
        self._count_unstarted(need, 1)
        self._held_blocks.update(job.hashes)
        self._priorities[job.urgency] += 1
        self.jobs[job.id], job.worker = job, self
        job.instruction_set = self.instruction_set
        if job.vocabulary is not None and not self._has_vocabulary:
            self._has_vocabulary = True
            self._outbox.vocabulary = job.vocabulary
        self._outbox.requests.append(request := job.engine_request())
        self._unsent_bytes += bytes_on_link(request)
        held = bytes_in_worker(request) + sum(len(content.data) for content in job.contents)
        self._job_bytes[request.id] = held
        self._excess_bytes += held
        if self._tail_span:
            self._promise_tails(job)
        if job.adapter:
            self.adapters.hold(job.adapter)
        if job.contents:
            self._send_contents(job)
        self.has_work.set()

    def can_read(self, donor: "Worker") -> bool:
        """Another build or instruction set would change the bits of all that share its blocks."""
        return bool(self.cache_format) and self.cache_format == donor.cache_format

    def donate_to(self, job: Job) -> None:
        """It stays for its donees for about as long as computing them again would take."""
        self.donees.add(job)
        job.donor, now = self, time.monotonic()
        until = max(self._donates_until, now + _LEAST_HANDOVER_SECONDS)
        self._donates_until = min(until + job.length * self.token_seconds, now + HANDOVER_SECONDS)

    def learn_tiers(self, blocks: int, is_shared: bool, others: list["Worker"]) -> None:
        """What is on a host's disk outlasts each of its processes."""
        siblings = (one.tiers for one in others if one.host is self.host and one.shares_tiers)
        known = next(siblings, None) if is_shared else None
        self.tiers, self.shares_tiers = known or (TierIndex(blocks) if blocks else None), is_shared

    def tokens_to_compute(self, job: Job) -> int:
        """For one that it has just been given."""
        return self._unstarted[job.id].tokens

    def _send_contents(self, job: Job) -> None:
        for content in job.contents:
            if content.digest not in self._outbox.contents:
                self._unsent_bytes += len(content.data)
                self._outbox.contents[content.digest] = content
        tokens = Counter[bytes]()
        for insert in job.request.inserts if job.encoder_costs else ():
            tokens[insert.digest + job.request.namespace] += insert.tokens
        for name, count in tokens.items():
            self._image_tokens += count - self._images.pop(name, 0)
            self._images[name] = count
        while self._image_tokens > self.config.blocks * self._block_size:
            self._image_tokens -= self._images.popitem(last=False)[1]

    def _count_unstarted(self, need: Need, sign: int) -> None:
        self._unstarted_blocks += sign * need.blocks
        if need.has_images:
            self.image_backlog += sign * need.tokens
        else:
            self._unstarted_tokens += sign * need.tokens

    def abort(self, job: Job) -> None:
        """Takes a job away. Whatever this worker still sends for it will be dropped."""
        request_id, unsent = job.id, self._outbox.requests
        self.release(job)
        job.attempt += 1
        if at := [index for index, one in enumerate(unsent) if one.id == request_id]:
            del unsent[at[0]]
        self._outbox.aborts.append(request_id)
        self.has_work.set()

    def release(self, job: Job) -> None:
        """Forgets a job that the engine has finished."""
        del self.jobs[job.id]
        job.worker = None
        self.count_as_started(job.id)
        _subtract(self._held_blocks, job.hashes)
        _subtract(self._priorities, [job.urgency])
        _subtract(self._promised_tails, self._promises.pop(job.id, []))
        self._excess_bytes -= self._job_bytes.pop(job.id)
        if job.adapter:
            self.adapters.release(job.adapter.digest)

    def drop_unused_adapters(self, but: Container[bytes]) -> None:
        self.adapters.drop_unused(but)
        if self.adapters.dropped:
            self.has_work.set()

    def count_as_started(self, request_id: int) -> None:
        if need := self._unstarted.pop(request_id, None):
            self._count_unstarted(need, -1)

    def report_step(self, step: StepOutput) -> None:
        self.restored_tokens += max(0, step.stats.restored_tokens - self.stats.restored_tokens)
        self._report_stats(stats := step.stats)
        if self.tiers and step.blocks.gained:
            self.tiers.add(step.blocks.gained)
        self.adapters.slots = max(1, self.config.max_loras // stats.controllers)
        self.age_at_last_step = time.monotonic() - self.ready_at
        self._has_part_on_its_way = False
        if self.adapters.unsent:
            self.has_work.set()
        for names, (lost, gained) in [(self.cached_blocks, step.blocks), (self._tails, step.tails)]:
            names.difference_update(lost)
            names.update(gained)
        for output in step.outputs if self._promises else ():
            _subtract(self._promised_tails, self._promises.pop(output.id, []))
        if stats.progress != self.progress and stats.token_seconds:
            self.progress, self.paced_at = stats.progress, time.monotonic()
            self.least_seconds, self.token_seconds = stats.least_seconds, stats.token_seconds

    def _report_stats(self, stats: EngineStats) -> None:
        self.stats, self._started_backlog = stats, stats.backlog
        self._unclaimed_blocks = self.config.blocks - stats.used_blocks - stats.wanted_blocks
        self._places = self._most_running + stats.finishing

    def take_work(self) -> Work:
        """All that has gathered since the last call, but for requests that await an adapter."""
        self.has_work.clear()
        work, self._outbox, self._unsent_bytes = self._outbox, Work(), 0
        work.dropped_adapters, self.adapters.dropped = self.adapters.dropped, []
        if self.adapters.unsent and not self._has_part_on_its_way:
            self._has_part_on_its_way = True
            work.adapter_parts.append(self.adapters.next_part())
        if unsent := self.adapters.unsent:
            self._outbox.requests = [one for one in work.requests if one.adapter in unsent]
            work.requests = [one for one in work.requests if one.adapter not in unsent]
            for request in self._outbox.requests:
                self._outbox.contents |= {one.digest: one for one in self.jobs[request.id].contents}
        return work


def _subtract(counts: Counter[_Key], keys: list[_Key]) -> None:
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            counts.pop(key)
