"""OpenAI's request bodies, with vLLM's extensions, translated to ours."""

import logging
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from paddock.controller.generation.request import Conversation, Prompt, Request
from paddock.errors import RequestError

_log = logging.getLogger("paddock")

# Fields that would change the answer and that we cannot honour, with the values that ask nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "min_new_tokens": (0,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "logit_bias": ({},),
    "stop_token_ids": ([],),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "cache_salt": (),
    "suffix": ("",),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}
_HARMLESS = {"user", "metadata", "store", "service_tier", "parallel_tool_calls"}
# Bounded, so that a client cannot fill the log with made-up names.
_MAX_REPORTED = 100
_reported: set[str] = set()


class _Fields(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(_Fields):
    include_usage: bool = False


class Body(_Fields):
    model: str | None = None
    n: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: list[str] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        try:
            body = cls.model_validate(given)
        except ValidationError as invalid:
            first = invalid.errors(include_input=False)[0]
            name = ".".join(map(str, first["loc"]))
            raise RequestError(f"{name}: {first['msg']}", field=name) from None
        for name, value in (body.model_extra or {}).items():
            if name in _UNSUPPORTED:
                if value not in _UNSUPPORTED[name]:
                    raise RequestError(f"{name} is not supported", field=name)
            elif name not in _HARMLESS:
                _report_unknown(name[:100])
        return body

    def _request(self, prompts: list[Prompt], **specific: Any) -> Request:
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return Request(
            prompts=prompts,
            model=self.model,
            n=self.n,
            max_tokens=limit,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            **specific,
        )


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: int | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    def to_request(self) -> Request:
        prompt = self.prompt
        many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return self._request(
            [_text_or_ids(one) for one in (prompt if many else [prompt])],
            default_max_tokens=16,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )


class ChatMessage(_Fields):
    role: str
    content: Any = ""
    name: str | None = None
    tool_calls: list[Any] = []

    def to_message(self) -> dict[str, str]:
        if self.tool_calls:
            raise RequestError("tool_calls in a message is not supported", field="messages")
        parts = self.content if isinstance(self.content, list) else [self.content]
        message = {"role": self.role, "content": "\n".join(map(_text_of, parts))}
        return message | {"name": self.name} if self.name else message


class ChatBody(Body):
    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False

    def to_request(self) -> Request:
        if self.echo:
            raise RequestError("echo is not supported for chat", field="echo")
        return self._request(
            [Conversation([message.to_message() for message in self.messages])],
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )


def _text_or_ids(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list):
        kinds = set(map(type, prompt))
        if kinds <= {int}:
            return prompt
        if kinds <= {int, float} and all(token % 1 == 0 for token in prompt):
            return list(map(int, prompt))
    raise RequestError(
        "prompt must be a string, a list of token ids, or a list of either", field="prompt"
    )


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise RequestError("content must be a string or a list of parts", field="messages")
    kind = part.get("type", "text")
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise RequestError(f"content of type {str(kind)[:40]!r} is not supported", field="messages")
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise RequestError("a text part of content has no text", field="messages")
    return text


def _report_unknown(name: str) -> None:
    if name not in _reported and len(_reported) < _MAX_REPORTED:
        _reported.add(name)
        _log.warning("ignoring the unknown request field %r", name)
