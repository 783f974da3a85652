"""The parts of a conversation that the HTTP APIs spell almost alike: content, tools, the choice."""

from collections.abc import Sequence
from typing import Any, cast

from paddock.controller.api.bodies import Fields, report_once
from paddock.errors import RequestError
from paddock.pictures.picture import Picture
from paddock.text.conversation import Conversation, Message, Mode, Tool, ToolChoice

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
_PICTURE_TYPES = ("image_url", "input_image", "image")


class TemplateFields(Fields):
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def _conversation(
        self, messages: list[Message], tools: list[Tool], choice: ToolChoice, **implied: Any
    ) -> Conversation:
        """`implied` are template variables that the API's own fields stand for."""
        return Conversation(
            messages,
            tools,
            choice,
            implied | self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
        )


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Templates have one of two names for it."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def text_of(content: Any, field: str = "messages") -> str:
    return "\n".join(_text_of_part(part, field) for part in _listed(content))


def parts_of(content: Any, field: str = "messages") -> list[str | Picture]:
    """For a turn that may have pictures."""
    return [
        _picture(part, field)
        if isinstance(part, dict) and part.get("type") in _PICTURE_TYPES
        else _text_of_part(part, field)
        for part in _listed(content)
    ]


def _listed(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _picture(part: dict[str, Any], field: str) -> Picture:
    """OpenAI has it in `image_url`, bare or wrapped, and Anthropic in `source`."""
    inner = part.get("image_url") or part.get("source") or part
    inner = inner if isinstance(inner, dict) else {"url": inner}
    url, data = inner.get("url"), inner.get("data")
    if isinstance(data, str):
        url = data if data.startswith("data:") else f"data:;base64,{data}"
    if not isinstance(url, str):
        raise RequestError(
            "a picture needs a URL or its data; stored files are not supported", field=field
        )
    return Picture(url, str(inner.get("detail") or part.get("detail") or ""))


def _text_of_part(part: Any, field: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise RequestError("content must be a string or a list of parts", field=field)
    kind = part.get("type", "text")
    if kind not in _TEXT_TYPES:
        raise RequestError(f"content of type {str(kind)[:40]!r} is not supported", field=field)
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise RequestError("a text part of content has no text", field=field)
    return text


def skip_tool(kind: Any) -> None:
    report_once(f"skipping tools of the type {str(kind)[:60]!r}, which this server lacks")


def openai_tools(given: Sequence[dict[str, Any]]) -> list[Tool]:
    tools = []
    for tool in given:
        if tool.get("type") in ("function", None):
            tools.append(Tool({k: v for k, v in _function(tool).items() if v is not None}))
        else:
            skip_tool(tool["type"])
    return tools


def openai_tool_choice(given: Any, parallel: bool) -> ToolChoice:
    if given in ("auto", "none", "required", "any"):
        return ToolChoice(cast(Mode, "required" if given == "any" else given), (), parallel)
    kind = given.get("type", "function") if isinstance(given, dict) else None
    if kind == "function":
        return ToolChoice("required", (str(_function(given).get("name")),), parallel=False)
    if kind == "allowed_tools" and isinstance(inner := given.get(kind, given), dict):
        mode, listed = inner.get("mode") or "auto", inner.get("tools")
        if mode in ("auto", "required") and isinstance(listed, list):
            named = [_function(one).get("name") for one in listed if isinstance(one, dict)]
            names = tuple(str(name) for name in named if name)
            return ToolChoice(cast(Mode, mode if names else "none"), names, parallel)
    raise RequestError(
        "tool_choice must be auto, none, required, a function or allowed_tools", field="tool_choice"
    )


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    """Chat completions wrap it, and /v1/responses does not."""
    inner = tool.get("function")
    return inner if isinstance(inner, dict) else {k: v for k, v in tool.items() if k != "type"}
