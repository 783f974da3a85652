"""The body of Anthropic's /v1/messages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import field_validator

from paddock.controller.api.bodies import Fields, GenerationBody, Many
from paddock.controller.api.chat_parts import TemplateFields, parts_of, skip_tool, text_of
from paddock.controller.generation.request import Request
from paddock.text.conversation import (
    Conversation,
    Message,
    PastCall,
    Tool,
    ToolChoice,
    make_message,
)

# A coding tool puts this first, and changes it for every request. It would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class _Block(Fields):
    type: str = "text"
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Any = ""
    is_error: bool = False


class _Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Many[_Block]

    @field_validator("content", mode="before")
    @classmethod
    def _text_is_a_block(cls, given: Any) -> Any:
        return [{"text": given}] if isinstance(given, str) else given

    def to_messages(self) -> Iterator[Message]:
        said, thoughts, calls, has_results = [], [], [], False
        for block in self.content:
            if block.type == "tool_result":
                result = parts_of(block.content) or [""]
                if block.is_error:
                    first = result[0]
                    result[:1] = (
                        [f"Error: {first}"] if isinstance(first, str) else ["Error: ", first]
                    )
                yield make_message("tool", result, tool_call_id=block.tool_use_id)
                has_results = True
            elif block.type == "tool_use":
                calls.append(PastCall(block.id, block.name, block.input))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking)
            else:
                said.append({"type": block.type, **(block.model_extra or {})})
        if said or calls or not has_results:
            yield make_message(self.role, parts_of(said), reasoning="".join(thoughts), calls=calls)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        parallel = not self.disable_parallel_tool_use
        return ToolChoice("required" if self.type == "any" else self.type, (), parallel)


class _Thinking(Fields):
    type: str | None = None


class _OutputConfig(Fields):
    format: Any = None
    effort: str | None = None


class MessagesBody(GenerationBody, TemplateFields):
    repeats_answer = True
    unsupported = {
        **GenerationBody.unsupported,
        "mcp_servers": ([],),
        "container": (),
        "n": (1,),
    }
    harmless = GenerationBody.harmless | {"cache_control", "context_management"}

    messages: Many[_Turn]
    system: Any = ""
    max_tokens: int | None = None
    tools: Many[dict[str, Any]] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: Any = None

    def to_conversation(self) -> Conversation:
        parts = map(text_of, self.system if isinstance(self.system, list) else [self.system])
        system = "\n".join(part for part in parts if not part.startswith(_BILLING_LINE))
        messages = [make_message("system", system)] if system else []
        messages += [message for turn in self.messages for message in turn.to_messages()]
        implied: dict[str, Any] = {}
        if self.thinking.type:
            implied["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            implied["reasoning_effort"] = self.output_config.effort
        chat = self._conversation(messages, self._tools(), self.tool_choice.to_choice(), **implied)
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return replace(chat, continue_final_message=True) if is_prefilled else chat

    def to_request(self) -> Request:
        return self._request(
            [self.to_conversation()],
            {
                "output_config.format": self.output_config.format,
                "output_format": self.output_format,
            },
            max_tokens=self.max_tokens,
            fit_max_tokens=True,
        )

    def _tools(self) -> list[Tool]:
        tools = []
        for tool in self.tools:
            if tool.get("type") in ("custom", None):
                named = {key: tool.get(key) for key in ("name", "description", "strict")}
                tools.append(Tool.of(**named, parameters=tool.get("input_schema")))
            else:
                skip_tool(tool["type"])
        return tools
