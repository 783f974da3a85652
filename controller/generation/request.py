"""A request as the front ends hand it over, and the pieces that they get back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paddock.errors import RequestError
from paddock.text.chat_template import Message

MAX_REQUEST_BYTES = 32 << 20
MAX_CHOICES = 1024
MAX_MESSAGES = 10_000
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
_MAX_TEMPERATURE = 1e6
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]

    def __post_init__(self) -> None:
        if not 0 < len(self.messages) <= MAX_MESSAGES:
            raise RequestError(f"messages must hold 1 to {MAX_MESSAGES} turns", field="messages")
        for message in self.messages:
            if message["role"] not in _ROLES:
                raise RequestError(
                    f"a message's role must be one of {', '.join(_ROLES)}, "
                    f"not {message['role'][:40]!r}",
                    field="messages",
                )


Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class Request:
    """Checked as it is made. None leaves a value to the model's defaults."""

    prompts: list[Prompt]
    model: str | None = None
    n: int = 1
    max_tokens: int | None = None
    # In place of "until the context is full", where an API has a default of its own.
    default_max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        self._check_range("n", 1, MAX_CHOICES)
        self._check_range("max_tokens", 0, 2**63)
        self._check_range("temperature", 0, _MAX_TEMPERATURE)
        self._check_range("top_k", -1, 2**63)
        self._check_range("seed", -(2**63), 2**64 - 1)
        self._check_range("logprobs", 0, MAX_TOP_LOGPROBS)
        self._check_range("prompt_logprobs", 0, MAX_TOP_LOGPROBS)
        self._check_range("top_p", 0, 1)
        if not 0 < len(self.prompts) * self.n <= MAX_CHOICES:
            raise RequestError(
                f"a request must have a prompt, and at most {MAX_CHOICES} choices in all",
                field="prompt",
            )
        if len(self.stop) > MAX_STOP_STRINGS or any(len(s) > MAX_STOP_LENGTH for s in self.stop):
            raise RequestError(
                f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters",
                field="stop",
            )

    def _check_range(self, name: str, low: float, high: float) -> None:
        value = getattr(self, name)
        if value is not None and not low <= value <= high:  # NaN fails too
            bound = f"at least {low:g}" if value < low else f"from {low:g} to {high:g}"
            raise RequestError(f"{name} must be {bound}, not {str(value)[:40]}", field=name)


class ScoredToken(NamedTuple):
    id: int
    bytes: bytes
    logprob: float | None  # the first token of a prompt has none
    top: list["ScoredToken"]
    offset: int = 0  # where its text starts, in the choice's text or in the prompt's


Finish = Literal["stop", "length"]


@dataclass
class Piece:
    """The next part of one choice. A choice's pieces add up to the whole of it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)
    prompt_logprobs: list[ScoredToken] = field(default_factory=list)
    finish: Finish | None = None

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.finish = later.finish


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
