"""A request as the front ends hand it over, and the deltas that they get back."""

import io
import re
import secrets
from array import array
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from paddock.contract.errors import RequestError
from paddock.contract.requests import Pool
from paddock.contract.sampling import SamplingParams, check_range
from paddock.controller.requests.inputs.prompt_embeddings import PromptEmbeddings
from paddock.controller.requests.outputs.logprobs import NO_SCORES, Scores
from paddock.models.images.image import ImageInput, TextWithImages
from paddock.text.answers.parts import Parts
from paddock.text.conversation import Conversation
from paddock.text.grammars.constraint import Constraint

MAX_REQUEST_BYTES = 32 << 20
MAX_CHOICES = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_BIASES = 16384
MAX_SALT_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
_RANGES = {
    "n": (1, MAX_CHOICES),
    "max_tokens": (0, 2**63),
    "min_tokens": (0, 2**63),
    "thinking_token_budget": (0, 2**63),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
}


class Passage(NamedTuple):
    """A text to embed or score. It is tokenized only once its request has been admitted."""

    characters: int
    encode: Callable[[], list[int]]


Prompt = str | list[int] | Conversation | TextWithImages | PromptEmbeddings


def images_of(prompt: Prompt) -> Sequence[ImageInput]:
    return prompt.images if isinstance(prompt, Conversation | TextWithImages) else ()


def request_id(offered: str | None = None) -> str:
    """The client's own, if it is fit for a header and a log line, or else a new one."""
    is_fit = offered and re.fullmatch(r"[\w.:/=+@-]{1,128}", offered, re.ASCII)
    return offered if offered and is_fit else secrets.token_hex(12)


@dataclass(frozen=True, kw_only=True)
class BaseRequest:
    """Checked as it is made."""

    model: str | None = None
    cache_salt: str = ""
    priority: int = 0
    timeout: float | None = None

    def __post_init__(self) -> None:
        check_range("priority", self.priority, -(2**31), 2**31 - 1)
        check_range("timeout", self.timeout, 1e-3, 1e9)
        _check_length("cache_salt", self.cache_salt, MAX_SALT_LENGTH)


@dataclass(frozen=True)
class PoolingRequest(BaseRequest):
    inputs: list[Passage]
    task: Pool


class Resume(NamedTuple):
    """What a client has of a stream that broke."""

    token_ids: Sequence[Sequence[int]]  # for each choice
    digest: str = ""  # of the model that began it


@dataclass(frozen=True)
class Request(BaseRequest):
    """To generate. None leaves a value to the model's defaults."""

    prompts: list[Prompt]
    n: int = 1
    max_tokens: int | None = None
    # In place of "until the context is full", where an API has a default of its own.
    default_max_tokens: int | None = None
    # For an API whose clients always send max_tokens: it shrinks to what the context leaves.
    fit_max_tokens: bool = False
    # A chat that is too long for the context loses its oldest turns.
    truncate: bool = False
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    sampling: Mapping[str, Any] = field(
        default_factory=dict
    )  # those of SamplingParams that it sets
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    constraint: Constraint | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    resume: Resume | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        SamplingParams(**self.sampling)
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)
        _check_length("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS)
        _check_length("logit_bias", self.logit_bias, MAX_BIASES)
        for bias in self.logit_bias.values():
            check_range("logit_bias", bias, -100, 100)
        if not 0 < self.choices <= MAX_CHOICES:
            raise RequestError(
                f"a request must have a prompt, and at most {MAX_CHOICES} choices in all",
                field="prompt",
            )
        if len(self.stop) > MAX_STOP_STRINGS or any(len(s) > MAX_STOP_LENGTH for s in self.stop):
            raise RequestError(
                f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters",
                field="stop",
            )
        if self.resume and self.seed in (None, -1):
            raise RequestError("resume needs the seed of the stream that broke", field="seed")
        if self.resume and len(self.resume.token_ids) != self.choices:
            raise RequestError("resume needs a list of tokens for each choice", field="resume")
        if self.prompt_logprobs is not None and isinstance(self.prompts[0], PromptEmbeddings):
            raise RequestError("embeddings have no tokens to score", field="prompt_logprobs")

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def images(self) -> list[ImageInput]:
        return [image for prompt in self.prompts for image in images_of(prompt)]

    @property
    def has_grammar(self) -> bool:
        first = self.prompts[0]
        return bool(self.constraint or (isinstance(first, Conversation) and first.callable_tools))


def _check_length(name: str, items: Sized, most: int) -> None:
    if len(items) > most:
        raise RequestError(f"{name} is longer than the limit of {most}", field=name)


Finish = Literal["stop", "length", "tool_calls"]


class Delta(Parts):
    """The next part of one choice. A choice's deltas add up to the whole of it."""

    # One is made for every token, so what is rarely set has its default here.
    token_ids: Sequence[int] = ()
    logprobs = prompt_logprobs = NO_SCORES
    reasoning_tokens = 0
    finish: Finish | None = None
    stop_reason: str | int | None = None  # the request's stop string or token that ended it

    def __init__(self, index: int) -> None:
        self.index = index


class Joiner:
    """Adds a choice's deltas up as they come, in a few bytes a token."""

    def __init__(self, index: int) -> None:
        self._whole = Delta(index)
        self._text, self._reasoning, self._tokens = text_buffer(), text_buffer(), array("I")

    def add(self, delta: Delta) -> None:
        whole = self._whole
        self._text.write(delta.text)
        self._reasoning.write(delta.reasoning)
        self._tokens.extend(delta.token_ids)
        if delta.logprobs:
            whole.logprobs = whole.logprobs or Scores()
            whole.logprobs.extend(delta.logprobs)
        whole.reasoning_tokens += delta.reasoning_tokens
        whole.prompt_logprobs = whole.prompt_logprobs or delta.prompt_logprobs
        whole.finish, whole.stop_reason = delta.finish, delta.stop_reason
        for call in delta.calls:
            whole.add_call(call)

    def whole(self) -> Delta:
        whole = self._whole
        whole.text, whole.reasoning = self._text.getvalue(), self._reasoning.getvalue()
        whole.token_ids = self._tokens
        return whole


def text_buffer() -> io.StringIO:
    """One that starts empty would keep every delta as a string of its own."""
    buffer = io.StringIO(" ", newline="")
    buffer.truncate(0)
    return buffer


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
