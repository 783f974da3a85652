"""Chooses or scores the token that follows a position."""

import struct
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddock.worker._kernels import LogitRules, Runtime, Sampling
from paddock.worker.engine.sequence import Generation

_NONE = -1


class LogitRow(NamedTuple):
    """A row that samples the token after `position`, or scores it if it is known already."""

    sequence: Generation
    position: int
    row: int
    guess: int = _NONE  # the token at `position`, if it comes from a draft


# The token, which is negative if the logits were not finite; its logprob; and the likeliest tokens.
Sample = tuple[int, float, list[tuple[int, float]]]


def uniform(seed: int, choice: int, position: int) -> float:
    """A random number in [0, 1) that has no state, so a replay on any worker draws it again."""
    digest = blake2b(struct.pack("<qII", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


class Sampler:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def sample(self, logits: NDArray[np.float32], rows: list[LogitRow]) -> list[Sample]:
        requests = [_request(one.sequence, one.position + 1) for one in rows]
        return self._runtime.sample(logits, requests)


def _request(
    sequence: Generation, position: int
) -> tuple[Sampling, float, int, int, LogitRules | None]:
    """The fields of the kernels' SampleRequest."""
    task = sequence.task
    if position < len(sequence.tokens):
        return sequence.sampling, 0.0, sequence.tokens[position], task.prompt_logprobs or 0, None
    draw = uniform(task.seed, task.choice, position) if task.sampling.temperature else 0.0
    top = _NONE if task.logprobs is None else task.logprobs
    return sequence.sampling, draw, _NONE, top, sequence.guide.rules if sequence.guide else None
