"""What an engine says after a step."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

# "refused" is an error that is the request's own fault.
Finish = Literal["", "stop", "length", "pooled", "error", "refused"]


class Logprob(NamedTuple):
    logprob: float
    top: Sequence[tuple[int, float]]  # the likeliest tokens at its position, likeliest first


@dataclass(slots=True)
class Logprobs:
    """Of consecutive tokens. In arrays, since a prompt may have a hundred thousand."""

    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    counts: "array[int]" = field(default_factory=lambda: array("I"))
    top_tokens: "array[int]" = field(default_factory=lambda: array("I"))
    top_logprobs: "array[float]" = field(default_factory=lambda: array("f"))

    def __len__(self) -> int:
        return len(self.logprobs)

    def __iter__(self) -> Iterator[Logprob]:
        pairs = zip(self.top_tokens, self.top_logprobs, strict=True)
        for logprob, count in zip(self.logprobs, self.counts, strict=True):
            yield Logprob(logprob, list(islice(pairs, count)))

    def append(self, logprob: float, top: Sequence[tuple[int, float]]) -> None:
        self.logprobs.append(logprob)
        self.counts.append(len(top))
        for token, its_logprob in top:
            self.top_tokens.append(token)
            self.top_logprobs.append(its_logprob)

    def extend(self, more: "Logprobs") -> None:
        for name in self.__slots__:
            getattr(self, name).extend(getattr(more, name))


@dataclass(slots=True)
class RequestOutput:
    """What a step did for one sequence."""

    id: int
    attempt: int
    position: int  # of the first of its tokens, counted from the start of the prompt
    tokens: list[int]
    logprobs: Logprobs | None = None
    # These two are in its first output. A prompt's first token has no log-probability.
    prompt_logprobs: Logprobs | None = None
    cached_tokens: int = 0
    finish: Finish = ""
    error: str = ""
    vector: Sequence[float] = ()


class EngineStats(NamedTuple):
    """How full an engine is, and how fast it has been of late."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    free_blocks: int = 0  # those that are neither used nor free are kept for their prefix
    # Tokens that admitted sequences must compute before they generate, preempted ones included.
    backlog: int = 0
    wanted_blocks: int = 0  # by preempted sequences
    finishing: int = 0  # reach max_tokens in the next step, so their places can be given away
    empty_slots: int = 0  # places for a token in used blocks
    progress: int = 0  # grows whenever the kernels finish a piece of work
    least_seconds: float = 0  # of a step with few tokens, which waits for memory
    token_seconds: float = 0  # for each token in a step with many
    controllers: int = 1  # that it serves
    foreign: int = 0  # of its sequences, those of the other controllers
    restored_tokens: int = 0  # from the cache's tiers and from donors, so far


class CacheEvents(NamedTuple):
    """Block hashes. The lost are applied first."""

    lost: Sequence[bytes] = ()
    gained: Sequence[bytes] = ()


@dataclass(slots=True)
class StepOutput:
    outputs: list[RequestOutput] = field(default_factory=list)
    stats: EngineStats = field(default_factory=EngineStats)
    admitted: list[int] = field(default_factory=list)  # ids that joined the batch, or rejoined it
    blocks: CacheEvents = field(default_factory=CacheEvents)  # of layers that keep all positions
    # Of what a prefix needs only at its end: a window's blocks, or a state after its last block.
    tails: CacheEvents = field(default_factory=CacheEvents)
    preempted: list[int] = field(default_factory=list)  # ids that left it unfinished
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    seconds: float = 0
    preemptions: int = 0  # of any controller's sequences
