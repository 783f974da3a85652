"""The scheduler and the block pool, without weights."""

from dataclasses import replace
from itertools import product

import pytest
from engines import SMALL, make_request, spec_of
from hypothesis import given, settings
from hypothesis import strategies as st

from paddock.worker.cache.block_manager import BlockManager
from paddock.worker.engine.scheduler import Scheduler
from paddock.worker.engine.sequence import Generation

BLOCK = 16


class Simulation:
    """Stands in for a model. Each slot remembers the prefix that it was computed from."""

    def __init__(self, blocks=12, budget=64, max_sequences=8, windows=(0,)):
        config = replace(SMALL, blocks=blocks, max_num_batched_tokens=budget)
        self.scheduler = Scheduler(BlockManager(spec_of(*windows), config), budget, max_sequences)
        self.windows = windows
        self.pool = self.scheduler.cache.pool
        self.budget = budget
        self.live, self.slots, self.names = [], {}, set()
        self.computed = self.preemptions = 0

    def add(self, prompt, max_tokens=1, **more):
        request = make_request(0, prompt, max_tokens, **more)
        sequence = Generation(request, request.task)
        self.live.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def step(self):
        schedule = self.scheduler.schedule()
        self.preemptions += len(schedule.preempted)
        assert sum(end - start for _, start, end in schedule.chunks) <= self.budget
        for sequence, start, end in schedule.chunks:
            self.computed += end - start
            for at, (group, table) in product(range(start, end), enumerate(sequence.tables)):
                self.slots[table[at // BLOCK], at % BLOCK] = group, sequence.tokens[: at + 1]
        for sequence, start, end in schedule.chunks:
            for group, (table, window) in enumerate(
                zip(sequence.tables, self.windows, strict=True)
            ):
                for at in range(max(0, start + 1 - window) if window else 0, end):
                    held = self.slots[table[at // BLOCK], at % BLOCK]
                    assert held == (group, sequence.tokens[: at + 1])
                most = self.scheduler.cache.spec.pages_for(
                    window, len(sequence.tokens), self.budget
                )
                assert len(table) - sequence.first_held[group] <= most
            if end == len(sequence.tokens):
                sequence.tokens.append(end % 2)
                if len(sequence.tokens) == sequence.max_length:
                    self.remove(sequence)
        self.scheduler.audit()
        lost, gained = self.pool.take_events()
        self.names = self.names.difference(lost).union(gained)
        assert all(name in self.pool for name in self.names)
        return schedule

    def drain(self):
        for _ in range(5000):
            if not self.live:
                assert self.pool.available == self.pool.total
                assert len(self.names) == self.pool.total - self.pool.free
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")


actions = st.one_of(
    st.tuples(st.just("add"), st.integers(0, 2), st.integers(1, 60), st.integers(1, 36)),
    st.tuples(st.just("abort"), st.integers(0, 100)),
    st.tuples(st.just("step"), st.integers(1, 12)),
)


@settings(max_examples=300)
@given(
    st.lists(actions, min_size=8, max_size=40),
    st.integers(6, 12),
    st.sampled_from([3, 16, 90]),
    st.sampled_from([(0,), (0,), (17,), (0, 1), (0, 20, 20), (5, 33)]),
)
def test_every_block_is_accounted_for_and_holds_what_its_reader_expects(
    script, blocks, budget, windows
):
    simulation = Simulation(blocks, budget, windows=windows)
    for action, *values in script:
        if action == "add":
            token, length, max_tokens = values
            simulation.add([token] * length, max_tokens, priority=length % 3)
        elif action == "abort" and simulation.live:
            simulation.remove(simulation.live[values[0] % len(simulation.live)])
        elif action == "step":
            for _ in range(values[0]):
                simulation.step()
    simulation.drain()


def test_the_audit_notices_a_leak():
    simulation = Simulation()
    simulation.pool.allocate()
    with pytest.raises(AssertionError, match="leaked"):
        simulation.scheduler.audit()


def test_running_sequences_come_before_a_long_prefill():
    simulation = Simulation(budget=32)
    streaming = simulation.add([1], 10)
    simulation.step()
    long = simulation.add([2] * 100)
    assert simulation.step().chunks == [(streaming, 1, 2), (long, 0, 31)]


@pytest.mark.parametrize("budget", [10, 1000])
def test_a_shared_prefix_is_computed_once(budget):
    simulation = Simulation(blocks=20, budget=budget)
    for tail in range(4):
        simulation.add([7] * 96 + [tail] * 5)
    simulation.drain()
    assert simulation.computed == 96 + 4 * 5


def test_a_full_hit_computes_its_last_block_and_scoring_reads_no_cache():
    simulation = Simulation()
    simulation.add([7] * 48)
    simulation.drain()
    again, scoring = simulation.add([7] * 48), simulation.add([7] * 48, prompt_logprobs=0)
    simulation.drain()
    assert (again.cached_tokens, scoring.cached_tokens) == (32, 0)


def test_the_least_recently_used_prefix_goes_first():
    simulation = Simulation(blocks=6)
    for token in (1, 2, 1, 3):
        simulation.add([token] * 33)
        simulation.drain()
    recent, stale = simulation.add([1] * 33), simulation.add([2] * 33)
    simulation.drain()
    assert (recent.cached_tokens, stale.cached_tokens) == (32, 16)


def test_the_youngest_is_preempted_and_can_be_aborted():
    simulation = Simulation(blocks=4)
    old, young = simulation.add([1] * 30, 30), simulation.add([2] * 30, 30)
    while not simulation.preemptions:
        simulation.step()
    assert (simulation.scheduler.running, list(simulation.scheduler.waiting)) == ([old], [young])
    simulation.remove(young)
    simulation.drain()


def test_the_batch_is_limited():
    simulation = Simulation(max_sequences=2)
    for _ in range(3):
        simulation.add([1], 5)
    assert len(simulation.step().chunks) == 2


@pytest.mark.parametrize("obstacle", ["the batch", "the cache", "a prefill"])
def test_an_urgent_sequence_starts_at_once(obstacle):
    simulation = Simulation(blocks=8, budget=32, max_sequences=1 if obstacle == "the batch" else 8)
    length = {"the batch": 5, "the cache": 110, "a prefill": 90}[obstacle]
    patient = simulation.add([1] * length, 10, priority=5)
    for _ in range(4 if obstacle == "the cache" else 1):
        simulation.step()
    peer, urgent = simulation.add([3] * 20, priority=5), simulation.add([2] * 20, 5)
    assert simulation.step().chunks[0] == (urgent, 0, 20)
    assert peer in simulation.scheduler.waiting
    simulation.drain()
    assert len(patient.tokens) == patient.max_length


def test_only_the_same_salt_shares_a_prefix():
    simulation = Simulation()
    sequences = [simulation.add([7] * 20, cache_salt=salt) for salt in (b"a", b"b", b"", b"a")]
    simulation.drain()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, 16]


def test_a_long_prompts_windows_do_not_flush_other_prefixes():
    simulation = Simulation(blocks=30, budget=32, windows=(0, 32, 32, 32))
    for prompt in [1] * 200, [2] * 1000:
        simulation.add(prompt)
        simulation.drain()
    again = [simulation.add([1] * 200), simulation.add([2] * 1000)]
    simulation.drain()
    assert [sequence.cached_tokens for sequence in again] == [192, 992]


def test_the_window_is_kept_where_prompts_have_parted():
    simulation, hits = Simulation(blocks=30, budget=32, windows=(0, 32, 32, 32)), []
    for question in range(3):
        hits.append(simulation.add([9] * 160 + [question] * 700))
        simulation.drain()
    assert [sequence.cached_tokens for sequence in hits] == [0, 0, 160]
