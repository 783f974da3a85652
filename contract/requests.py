"""What an engine is asked to do. The controller has checked all of it, and filled in defaults."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paddock.contract.sampling import SamplingParams

# The most that one CacheQuery may ask for.
RELAYED_BYTES = 1 << 20


class Content(NamedTuple):
    """What stands in a prompt in place of tokens."""

    digest: bytes  # of the rest
    # An image's file, whose parts are its tiles; or rows of little-endian f32, as one part.
    data: bytes
    longest_edge: int = 0  # that an image is scaled to; 0 for embeddings


class Insert(NamedTuple):
    """So many of a prompt's tokens only hold the place of a content's rows."""

    position: int
    tokens: int
    digest: bytes
    part: int = 0
    columns: int = 0  # of a picture, whose tokens go row by row


class Vocabulary(NamedTuple):
    """What a grammar must know about tokens."""

    tokens: Sequence[bytes]
    special: Sequence[int]  # match no text, so a grammar can only name them by id
    end: Sequence[int]  # may follow a complete text


class LoraPair(NamedTuple):
    """An adapter adds scale * up * down to one of the model's matrices."""

    module: str  # as transformers calls it
    is_table: bool  # it changes embeddings, and its inputs are tokens
    scale: float
    rank: int
    down_format: str
    down: bytes  # by rank and input
    up_format: str
    up: bytes  # by output and rank


class AdapterPart(NamedTuple):
    """An adapter comes in parts, so that streams flow meanwhile, and then its requests."""

    digest: bytes
    pairs: Sequence[LoraPair]


class ThinkingBudget(NamedTuple):
    """Ends the thought with which the output starts."""

    tokens: int
    opener: str  # an output that starts otherwise has no thought; empty if the prompt has opened it
    ends: str  # a regular expression for the markup that ends it
    closing: Sequence[int]  # the tokens that are then forced


@dataclass(frozen=True)
class Generate:
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # A token's random number is a function of these two and its position alone.
    seed: int = 0
    choice: int = 0
    min_tokens: int = 0  # no stop token is among so many of the first
    stop_tokens: Sequence[int] = ()
    biased_tokens: Sequence[int] = ()
    biases: Sequence[float] = ()
    # How many alternatives to return with each log-probability, if those are wanted.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: str = ""  # in llguidance's JSON form
    thinking: ThinkingBudget | None = None


@dataclass(frozen=True)
class Pool:
    """The first or the last token's final hidden state, or the mean of all. Or some logits: of the
    last token, or in an encoder of the first.
    """

    kind: Literal["cls", "last", "mean", "logits"]
    outputs: Sequence[int] = ()
    second_text: int = 0  # where that of a pair starts, if the tokenizer gives it another type


@dataclass(frozen=True)
class EngineRequest:
    """One sequence. Its lists of numbers may be arrays, which cross the link in one copy."""

    id: int
    prompt: Sequence[int]
    task: Generate | Pool
    attempt: int = 0  # grows with each replay; the tokens of an earlier one are dropped
    output: Sequence[int] = ()  # of the earlier attempts
    cache_salt: bytes = b""  # only requests with the same salt share blocks
    priority: int = 0  # lower runs sooner, and takes the room of higher
    inserts: Sequence[Insert] = ()  # in order, and without overlap
    adapter: bytes = b""  # its digest
    donor: str = ""  # the address of a worker on the same host, whose cache has its blocks
    donor_ticket: str = ""  # for the controller, if that worker is on another host

    @property
    def namespace(self) -> bytes:
        """What its cached blocks and images are filed under. No salt can pass for an adapter."""
        return bytes([len(self.adapter)]) + self.adapter + self.cache_salt


class CacheQuery(NamedTuple):
    """For some bytes of one page or state. With no size, for a byte a key: is it in the cache?"""

    ticket: str
    keys: Sequence[bytes]
    start: int = 0
    size: int = 0


@dataclass
class Work:
    """Applied before the next step, the aborts first. Even an empty one gets a step's output."""

    requests: list[EngineRequest] = field(default_factory=list)
    aborts: list[int] = field(default_factory=list)  # an unknown id may just have finished
    contents: dict[bytes, Content] = field(default_factory=dict)  # all that the requests name
    vocabulary: Vocabulary | None = None  # comes with the first request that needs it
    dropped_adapters: list[bytes] = field(default_factory=list)  # before any part is added
    adapter_parts: list[AdapterPart] = field(default_factory=list)
