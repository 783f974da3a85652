"""Mistral's calls: [TOOL_CALLS] and then a JSON list, or in newer models, NAME[ARGS]{...}."""

import hashlib
import re
from collections.abc import Collection, Sequence

from paddock.text.answers.form import MarkedForm
from paddock.text.answers.json_calls import json_arguments, json_call, parse_json_call
from paddock.text.answers.lark import Lark
from paddock.text.answers.parts import Writer
from paddock.text.answers.reader import Reader, Waiting
from paddock.text.conversation import Message, Tool


class Mistral(MarkedForm):
    opener, separator = "[TOOL_CALLS]", ""
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def __init__(self, writes_lists: bool) -> None:
        self._writes_lists = writes_lists

    def parse_call(self, reader: Reader, out: Writer) -> Waiting[None]:
        if (yield from reader.take("[")):
            yield from parse_json_call(reader, out)
            while out.wants_calls and (yield from reader.take(",")):
                yield from parse_json_call(reader, out)
            yield from reader.take("]")
            return
        pieces: list[str] = []
        marker = yield from reader.until(["[CALL_ID]", "[ARGS]"], pieces.append)
        if marker == "[CALL_ID]":
            marker = yield from reader.until(["[ARGS]"], lambda _: None)
        if marker and (name := "".join(pieces).strip()):
            out.start_call(name)
            yield from reader.json_value(out.arguments)

    def call(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        if not self._writes_lists:
            return lark.any_of(
                f"{lark.plain(tool.name)} {lark.markup('[ARGS]')} {json_arguments(lark, tool)}"
                for tool in tools
            )
        one = json_call(lark, tools)
        more = f'(", " {one})*' if parallel else ""
        return f'" "? "[" {one} {more} "]"'

    def calls(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        one = f"{lark.markup(self.opener)} {self.call(lark, tools, parallel)}"
        return f"({one})+" if parallel and not self._writes_lists else one


def shorten_ids(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters or digits."""

    def short(given: str) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", given)
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]

    shortened = [dict(message) for message in messages]
    for message in shortened:
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id", ""))
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": short(call["id"])} for call in calls]
    return list(shortened)
