"""How one model marks its thinking and its tool calls, worked out from its chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from paddock.errors import RequestError
from paddock.text.answers import hermes, mistral
from paddock.text.answers.constraint import MAX_SCHEMA_CHARACTERS, Constraint, is_too_large
from paddock.text.answers.form import Form
from paddock.text.answers.harmony import Harmony
from paddock.text.answers.lark import Lark
from paddock.text.answers.llama import Llama
from paddock.text.answers.parser import AnswerParser, Thinking
from paddock.text.answers.parts import Writer
from paddock.text.answers.qwen_xml import QwenXml
from paddock.text.conversation import Conversation, Message

# By vLLM's names: what gives each away in a template. The first to match wins.
TOOL_FORMS = {
    "openai": ("<|channel|>", "<|message|>"),
    "qwen3_xml": ("<function=", "<parameter=", "<tool_call>"),
    "hermes": ("<tool_call>", '"arguments'),
    "mistral": ("[TOOL_CALLS]",),
    "llama3_json": ("ipython", '"parameters'),
}
THINKING_FORMS = {
    "qwen3": Thinking("<think>", "</think>"),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "gemma4": Thinking("<|channel>thought", "<channel|>"),
}


class Dialect:
    def __init__(
        self,
        template: str,
        special: Mapping[str, int],
        tool_form: str = "auto",
        thinking_form: str = "auto",
    ) -> None:
        plain = template.replace('\\"', '"')
        if tool_form == "auto":
            found = (name for name, signs in TOOL_FORMS.items() if all(s in plain for s in signs))
            tool_form = next(found, "")
        # Otherwise the model is told about tools, and shown past calls, in Hermes's form.
        self._template_lists_tools = bool(tool_form and re.search(r"\btools\b", template))
        self._template_writes_calls = bool(tool_form) and "tool_calls" in template
        self._form: Form = {
            "openai": Harmony(),
            "qwen3_xml": QwenXml(),
            "mistral": mistral.Mistral(writes_lists="[ARGS]" not in template),
            "llama3_json": Llama(),
        }.get(tool_form, hermes.Hermes())
        self._thinking = THINKING_FORMS.get(thinking_form)
        if thinking_form == "auto":
            used = (one for one in THINKING_FORMS.values() if any(tag in template for tag in one))
            self._thinking = next(used, None)
        self._knows_developer = "developer" in template
        self._special = special
        parsed = {*self._form.markers, *(self._thinking or ())}
        self.markup = parsed | (
            {*hermes.FRAMES} if isinstance(self._form, hermes.Hermes) else set()
        )
        markup = "".join(parsed)
        # The special tokens that a parser must see.
        self.markers = frozenset(token for text, token in special.items() if text in markup)
        # What may stand in an assistant's text. Harmony's markers would open and close turns.
        written = parsed | {text for text, token in special.items() if token in self.markers}
        self.own_markup = set() if isinstance(self._form, Harmony) else written

    def adapt(self, chat: Conversation) -> tuple[Sequence[Message], list[dict[str, Any]] | None]:
        """The messages and tools, as this template can take them."""
        messages = chat.messages
        if not self._knows_developer:
            messages = [
                {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
            ]
        tools = chat.tools if chat.callable_tools else ()
        if not self._template_writes_calls:
            # A template that never saw tools still gets results without calls as it always did.
            if any("tool_calls" in message for message in messages):
                messages = hermes.spell_out_calls(messages)
        elif isinstance(self._form, mistral.Mistral):
            messages = mistral.shorten_ids(messages)
        elif isinstance(self._form, Harmony):
            messages = list(map(_for_harmony, messages))
        if tools and not self._template_lists_tools:
            return hermes.describe_tools(messages, tools), None
        # Several templates fail on a function that lacks one of these.
        least = {"description": "", "parameters": {"type": "object", "properties": {}}}
        listed = [{**tool.function, **least, **tool.function} for tool in tools]
        return messages, [{"type": "function", "function": one} for one in listed] or None

    def parser(self, chat: Conversation, prompt_end: str) -> AnswerParser | None:
        """None if the answer can only be plain text."""
        thinking, tools = self._thinking_after(prompt_end, chat), chat.callable_tools
        form = self._form if tools or isinstance(self._form, Harmony) else None
        if not (thinking or form):
            return None
        return AnswerParser(thinking, form, Writer(tools, chat.tool_choice.parallel))

    def grammar(
        self, constraint: Constraint | None, chat: Conversation | None, prompt_end: str
    ) -> str:
        """For llguidance. There must be a constraint, or a chat that needs a grammar."""
        lark = Lark(self._special)
        answer = constraint.expression(lark) if constraint else ""
        if chat is None:
            return lark.finish(answer)
        form, choice, tools = self._form, chat.tool_choice, chat.callable_tools.values()
        if is_too_large([tool.parameters for tool in tools]):
            raise RequestError(
                f"the tools' schemas are larger than the limit of {MAX_SCHEMA_CHARACTERS} "
                "characters",
                field="tools",
            )
        if not tools:
            start = form.answer(lark, answer)
        elif choice.mode == "required":
            start = form.calls(lark, tools, choice.parallel)
        elif answer:
            calls = form.calls(lark, tools, choice.parallel)
            start = lark.any_of([form.answer(lark, answer), calls])
        else:
            start = form.text_or_calls(lark, tools, choice.parallel)
        if thinking := self._thinking_after(prompt_end, chat):
            thought = rf"{lark.text_until(thinking.closer)} /\n{{1,2}}/?"
            thought = f"({lark.markup(thinking.opener)} {thought})?" if thinking.opener else thought
            start = f"{thought} {start}"
        return lark.finish(start)

    def _thinking_after(self, prompt_end: str, chat: Conversation) -> Thinking | None:
        if self._thinking is None:
            return None
        opener, closer = self._thinking
        if prompt_end.rstrip().endswith(opener):
            return Thinking("", closer)
        is_past_it = prompt_end.rstrip().endswith(closer) or chat.continue_final_message
        return None if is_past_it else self._thinking


def _for_harmony(message: Message) -> Message:
    """Its template has its own name for thinking, and refuses that beside a call's text."""
    if "reasoning_content" not in message or ("tool_calls" in message and message["content"]):
        return message
    return {**message, "thinking": message["reasoning_content"]}
