"""Sends the same requests to several servers in turn, and times them at the client."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from paddock.bench.runner import run_tasks
from paddock.bench.targets import HttpTarget, Timing
from paddock.bench.workloads import Task

# Until then, the threads of the server that had the last turn may be spinning.
_SETTLING_SECONDS = 0.05

_Contender = TypeVar("_Contender")
_Input = TypeVar("_Input")


class Client(NamedTuple):
    port: str
    extra: dict[str, Any]

    def run(self, tasks: list[Task], at_once: int = 1) -> list[Timing]:
        """A request that fails or is cut short ends the benchmark."""
        timings = asyncio.run(self._run(tasks, at_once))
        for task, timing in zip(tasks, timings, strict=True):
            if timing.error or timing.output_tokens != task.output_tokens:
                raise RuntimeError(timing.error or f"an answer has {timing.output_tokens} tokens")
        return timings

    async def _run(self, tasks: list[Task], at_once: int) -> list[Timing]:
        target = HttpTarget(f"http://127.0.0.1:{self.port}", None, self.extra)
        try:
            await target.connect()
            return await run_tasks(target, tasks, [0.0] * len(tasks), at_once)
        finally:
            await target.close()


def in_turn(contenders: Mapping[str, _Contender], number: int) -> Iterator[tuple[str, _Contender]]:
    """Another one goes first in each round."""
    order = list(contenders.items())
    first = number % len(order)
    for contender in order[first:] + order[:first]:
        time.sleep(_SETTLING_SECONDS)
        yield contender


def take_turns(
    contenders: Mapping[str, _Contender],
    inputs: list[_Input],
    measure: Callable[[_Contender, _Input], float],
) -> dict[str, list[float]]:
    """A round for each input."""
    values: dict[str, list[float]] = {name: [] for name in contenders}
    for number, given in enumerate(inputs):
        for name, contender in in_turn(contenders, number):
            values[name].append(measure(contender, given))
    return values


def first_token_seconds(timing: Timing) -> float:
    return timing.arrivals[0] - timing.sent


def whole_speed(timings: list[Timing]) -> float:
    """Output tokens a second, with the time for the prompts."""
    seconds = max(one.ended for one in timings) - min(one.sent for one in timings)
    return sum(one.output_tokens for one in timings) / seconds


def decode_speed(timings: list[Timing]) -> float:
    """Tokens a second, from when the last stream has begun until the first one ends."""
    start, end = max(one.arrivals[0] for one in timings), min(one.arrivals[-1] for one in timings)
    gaps = [b - a for one in timings for a, b in pairwise(one.arrivals) if start <= a and b <= end]
    if not gaps:
        raise RuntimeError("the streams did not run together")
    # A server that falls behind may send several tokens in one chunk.
    per_chunk = sum(one.output_tokens - 1 for one in timings) / sum(
        len(one.arrivals) - 1 for one in timings
    )
    return len(timings) * per_chunk / statistics.mean(gaps)
