"""The body of /v1/responses. Nothing is stored, so a client sends the whole conversation."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import field_validator
from pydantic_core import to_json

from paddock.budget import holding, keep
from paddock.controller.api.bodies import Fields, GenerationBody, Many
from paddock.controller.api.chat_parts import (
    TemplateFields,
    effort_variables,
    openai_tool_choice,
    openai_tools,
    parts_of,
    text_of,
)
from paddock.controller.api.json_writer import Written
from paddock.controller.generation.request import Request
from paddock.errors import RequestError
from paddock.text.conversation import Message, PastCall, characters_in, make_message


class _Item(Fields):
    type: str = "message"
    role: str = ""
    content: Any = ""
    summary: Any = ""
    call_id: str = ""
    name: str = ""
    arguments: str | dict[str, Any] = ""
    output: Any = ""


class _Text(Fields):
    format: Any = None


class _Reasoning(Fields):
    effort: str | None = None


@dataclass
class _Turn:
    """The assistant's items that follow one another are one message to a template."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[PastCall] = field(default_factory=list)

    def messages(self) -> list[Message]:
        text, reasoning = "\n".join(self.texts), "\n".join(self.reasoning)
        message = make_message("assistant", text, reasoning=reasoning, calls=self.calls)
        return [message] if self.texts or self.calls else []


class ResponsesBody(GenerationBody, TemplateFields):
    repeats_answer = True
    unsupported = {
        **GenerationBody.unsupported,
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "n": (1,),
    }
    harmless = GenerationBody.harmless | {"stream_options", "max_tool_calls"}

    input: Many[_Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Many[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: Many[str] = []
    top_logprobs: int = 0

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_the_users(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @cached_property
    def echoed(self) -> dict[str, Written]:
        """What every form of the response repeats. Python reads NaN, and no reply may have one."""
        fields = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format or {"type": "text"}},
            "metadata": (self.model_extra or {}).get("metadata", {}),
        }
        with holding(4 * characters_in(fields)):
            texts = {
                k: to_json(v, ensure_ascii=True, inf_nan_mode="null") for k, v in fields.items()
            }
            keep(sum(map(len, texts.values())))
            return {name: Written(text.decode()) for name, text in texts.items()}

    def to_request(self) -> Request:
        _ = self.echoed  # now, since a large body is checked on a thread
        chat = self._conversation(
            self._messages(),
            openai_tools(self.tools),
            openai_tool_choice(self.tool_choice, self.parallel_tool_calls),
            **effort_variables(self.reasoning.effort),
        )
        is_scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self._request(
            [chat],
            {"text.format": self.text.format},
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if is_scored else None,
        )

    def _messages(self) -> list[Message]:
        # Many templates take one system message, and only at the start.
        system = [self.instructions] if self.instructions else []
        messages: list[Message] = []
        turn = _Turn()
        for item in self.input:
            if item.type == "reasoning":
                turn.reasoning.append(text_of(item.content or item.summary, "input"))
            elif item.type == "function_call":
                turn.calls.append(PastCall(item.call_id, item.name, item.arguments))
            elif item.type == "message" and item.role == "assistant":
                turn.texts.append(text_of(item.content, "input"))
            else:
                messages += turn.messages()
                turn = _Turn()
                if item.role in ("system", "developer") and not messages:
                    system.append(text_of(item.content, "input"))
                else:
                    messages.append(_message(item))
        opening = [make_message("system", "\n\n".join(system))] if system else []
        return opening + messages + turn.messages()


def _message(item: _Item) -> Message:
    if item.type == "message":
        return make_message(item.role, parts_of(item.content, "input"))
    if item.type == "function_call_output":
        return make_message("tool", parts_of(item.output, "input"), tool_call_id=item.call_id)
    raise RequestError(f"input of type {item.type[:40]!r} is not supported", field="input")
