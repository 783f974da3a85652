"""Replays the trace of a step on a machine that we do not have. It is a model, and no measurement.

The real runners cut the real work for so many threads, and say what each chunk reads and computes.
The model gives each a time, and deals the chunks out as the pool would.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from paddock.worker._kernels import L2_BYTES, TracedJob, TracedWork

READ_AHEAD_BYTES = L2_BYTES // 2
NEIGHBOURS = 4  # that a thread takes chunks from


class Server(NamedTuple):
    """Rates are for a second."""

    node_bytes: float  # a team's bandwidth
    core_bytes: float  # the most that one core can draw
    core_products: float = 80e9
    core_values: float = 3e9
    barrier_seconds: float = 0.0


class Work(NamedTuple):
    team: int
    chunk: int
    from_memory: int  # bytes
    weights_from_memory: int
    products: int
    values: int

    @classmethod
    def of(cls, traced: TracedWork) -> "Work":
        """A core keeps what it has read for as long as this machine's L2 cache would."""
        held, size, fetched = OrderedDict[tuple[int, int], None](), 0, [0, 0]
        for is_cache, address, length in traced.reads:
            if (address, length) in held:
                held.move_to_end((address, length))
                continue
            held[address, length] = None
            fetched[is_cache] += length
            size += length
            while size > L2_BYTES:
                size -= held.popitem(last=False)[0][1]
        counts = traced.products, traced.values
        return cls(traced.team, traced.index, sum(fetched), fetched[0], *counts)

    def seconds(self, server: Server) -> float:
        overlapped = max(self.from_memory / server.core_bytes, self.products / server.core_products)
        return overlapped + self.values / server.core_values


class Job(NamedTuple):
    name: str
    is_inline: bool
    reads_ahead: bool
    rows: list[Work]  # of its input, which the first chunks wait for
    chunks: list[Work]


class Step:
    def __init__(self, trace: Sequence[TracedJob], teams: Sequence[int]) -> None:
        """`teams` has each one's threads."""
        self.teams, self.jobs = teams, list[Job]()
        weights = set[tuple[int, int]]()
        for job in trace:
            work = sorted(job.work, key=lambda one: one.index)
            rows = [Work.of(one) for one in work if one.is_row]
            chunks = [Work.of(one) for one in work if not one.is_row]
            self.jobs.append(Job(job.name, job.is_inline, job.reads_ahead, rows, chunks))
            weights |= {read[1:] for one in work for read in one.reads if not read[0]}
        self.weight_bytes = _covered(weights)

    @property
    def barriers(self) -> int:
        return sum(not job.is_inline for job in self.jobs)

    @property
    def waits(self) -> int:
        """For rows of input. A thread waits only for its own, and helps to make them."""
        return sum(bool(job.rows) for job in self.jobs)

    @property
    def bytes_read(self) -> int:
        return sum(one.from_memory for job in self.jobs for one in job.chunks)

    @property
    def passes(self) -> float:
        """How often the weights that are used come from memory."""
        read = sum(one.weights_from_memory for job in self.jobs for one in job.chunks)
        return read / self.weight_bytes

    def work_seconds(self, server: Server) -> float:
        return sum(one.seconds(server) for job in self.jobs for one in job.rows + job.chunks)

    def serial_share(self, server: Server) -> float:
        """Of the work: what one thread does while all others wait."""
        alone = [job.rows for job in self.jobs if job.is_inline or len(job.rows) == 1]
        alone += [job.chunks for job in self.jobs if job.is_inline]
        return sum(one.seconds(server) for some in alone for one in some) / self.work_seconds(
            server
        )

    def busy_share(self, server: Server) -> float:
        """Of the threads' time, with barriers as `server` has them."""
        return self.work_seconds(server) / sum(self.teams) / self.seconds(server)

    def seconds(self, server: Server) -> float:
        return sum(self.job_seconds(server))

    def job_seconds(self, server: Server) -> list[float]:
        """As one of many like layers, so the first job follows the last."""
        teams = [_Team(threads, server) for threads in self.teams]
        return [self._run(job, teams, server) for job in self.jobs * 2][len(self.jobs) :]

    def _run(self, job: Job, teams: "list[_Team]", server: Server) -> float:
        """A wait for rows counts as a whole barrier."""
        if job.is_inline:
            return sum(one.seconds(server) for one in job.rows + job.chunks)
        rounds = -(-len(job.rows) // sum(self.teams))
        wait = max(
            (rounds * one.seconds(server) + server.barrier_seconds for one in job.rows), default=0
        )
        times = []
        for number, team in enumerate(teams):
            team.idle(wait)
            chunks = [one for one in job.chunks if one.team == number]
            times.append(team.run(chunks, is_read_ahead=job.name == "linear"))
        seconds = max(times) + server.barrier_seconds
        for team in teams:
            team.reads_ahead = job.reads_ahead
            team.idle(seconds)
        return wait + seconds


class _Team:
    def __init__(self, threads: int, server: Server) -> None:
        self.reads_ahead, self._server = False, server
        self._fetched = [0.0] * threads  # by each, of the next linear job
        self._busy, self._read = [0.0] * threads, 0.0  # in the job that has just run

    def run(self, chunks: list[Work], is_read_ahead: bool) -> float:
        count, server = len(self._busy), self._server
        edges = [len(chunks) * thread // count for thread in range(count + 1)]
        shares = [deque(chunks[first:end]) for first, end in pairwise(edges)]
        fetched = [0.0] * count
        if is_read_ahead:
            fetched, self._fetched = self._fetched, fetched
        free = [(0.0, thread) for thread in range(count)]
        while free:
            now, thread = heapq.heappop(free)
            self._busy[thread] = now
            own, *others = (shares[(thread + step) % count] for step in range(NEIGHBOURS + 1))
            if own:
                work = own.popleft()
                fetched[thread] -= (saved := int(min(fetched[thread], work.from_memory)))
                work = work._replace(from_memory=work.from_memory - saved)
            elif other := next((one for one in others if one), None):
                work = other.pop()
            else:
                continue
            self._read += work.from_memory
            heapq.heappush(free, (now + work.seconds(server), thread))
        return max(*self._busy, self._read / server.node_bytes)

    def idle(self, until: float) -> None:
        """Threads read ahead with what the job has left of their node's bandwidth."""
        idle = [until - busy for busy in self._busy]
        if self.reads_ahead and (in_all := sum(idle)) > 0:
            spare = until * self._server.node_bytes - self._read
            rate = min(self._server.core_bytes, spare / in_all)
            pairs = zip(self._fetched, idle, strict=True)
            self._fetched = [min(READ_AHEAD_BYTES, had + rate * time) for had, time in pairs]
        self._busy, self._read = [0.0] * len(idle), 0.0


def _covered(ranges: Iterable[tuple[int, int]]) -> int:
    total = reached = 0
    for address, length in sorted(ranges):
        total += max(0, address + length - max(address, reached))
        reached = max(reached, address + length)
    return total
