"""Lets several controllers share one engine. Each hears only of its own requests."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from paddock.contract.outputs import StepOutput
from paddock.contract.requests import Work
from paddock.worker.engine.engine import Engine

# In the engine, a request's id has its controller's number above these bits.
_ID_BITS = 64
_OWN_ID = (1 << _ID_BITS) - 1


class Switchboard:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def take(self, caller: int, work: Work) -> None:
        mark = caller << _ID_BITS
        work.requests = [replace(one, id=mark | one.id) for one in work.requests]
        work.aborts = [mark | one for one in work.aborts]
        self._engine.take(work, caller)

    def step(self, callers: Collection[int]) -> dict[int, StepOutput]:
        """All learn what the cache holds, and how much room the others leave."""
        step, counts, unstarted = self._engine.step(), Counter[int](), Counter[int]()
        for sequence in self._engine.sequences if len(callers) > 1 else ():
            counts[sequence.caller] += 1
            if sequence.cached_tokens is None:  # its own controller counts these itself
                unstarted[sequence.caller] += len(sequence.tokens)
        parts = {}
        for caller in callers:
            stats = step.stats._replace(
                backlog=step.stats.backlog + unstarted.total() - unstarted[caller],
                controllers=len(callers),
                foreign=counts.total() - counts[caller],
            )
            parts[caller] = replace(step, outputs=[], admitted=[], preempted=[], stats=stats)
        for output in step.outputs:
            if part := parts.get(output.id >> _ID_BITS):
                output.id &= _OWN_ID
                part.outputs.append(output)
        for request_id in step.admitted:
            parts[request_id >> _ID_BITS].admitted.append(request_id & _OWN_ID)
        for request_id in step.preempted:
            parts[request_id >> _ID_BITS].preempted.append(request_id & _OWN_ID)
        return parts
