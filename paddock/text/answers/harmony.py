"""gpt-oss's harmony: a run of messages, whose headers say whether each is thought, text or call."""

import re
from collections.abc import Collection

from paddock.text.answers.form import Form
from paddock.text.answers.json_calls import json_arguments
from paddock.text.answers.lark import ANY_TEXT, Lark
from paddock.text.answers.parts import Writer
from paddock.text.answers.reader import Reader, Waiting
from paddock.text.conversation import Tool

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class Harmony(Form):
    markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *_ENDS)

    def parse(self, reader: Reader, out: Writer) -> Waiting[None]:
        while out.wants_calls and (yield from reader.peek()):
            pieces: list[str] = []
            if (yield from reader.sees("<|start|>", "<|channel|>", "to=")):
                yield from reader.until(["<|message|>"], pieces.append)
            header, sink = "".join(pieces), out.text
            if out.tools and (recipient := _RECIPIENT.search(header)):
                out.start_call(recipient[1])
                sink = out.arguments
            elif "<|channel|>analysis" in header:
                sink = out.reasoning
            yield from reader.until(_ENDS, sink)

    def answer(self, lark: Lark, expression: str) -> str:
        return f"{_thought(lark)} {lark.markup('<|channel|>final<|message|>')} {expression}"

    def calls(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        # A call ends the model's turn, so there is never a second.
        named = lark.any_of(
            f"{lark.plain(f'commentary to=functions.{tool.name} ')} "
            f"{lark.markup('<|constrain|>json<|message|>')} {json_arguments(lark, tool)}"
            for tool in tools
        )
        return f"{_thought(lark)} {lark.markup('<|channel|>')} {named}"

    def text_or_calls(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        return lark.any_of([self.calls(lark, tools, parallel), self.answer(lark, ANY_TEXT)])


def _thought(lark: Lark) -> str:
    opening, next_turn = map(lark.markup, ("<|channel|>analysis<|message|>", "<|start|>assistant"))
    return f"({opening} {lark.text_until('<|end|>')} {next_turn})?"
