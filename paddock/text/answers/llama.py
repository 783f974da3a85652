"""Llama 3's calls: an answer that is {"name": ..., "parameters": ...} and nothing else."""

from collections.abc import Collection

from paddock.text.answers.form import Form
from paddock.text.answers.json_calls import json_call, parse_json_call
from paddock.text.answers.lark import Lark
from paddock.text.answers.parts import Writer
from paddock.text.answers.reader import Reader, Waiting
from paddock.text.conversation import Tool


class Llama(Form):
    markers = ()  # <|python_tag|> may come first, and goes like any other special token

    def parse(self, reader: Reader, out: Writer) -> Waiting[None]:
        while out.wants_calls:
            reader.markup.clear()
            before = out.calls
            yield from parse_json_call(reader, out, is_marked=False)
            if out.calls == before:
                out.text("".join(reader.markup))
                yield from reader.until((), out.text)
                return
            if out.wants_calls:
                yield from reader.take(";", ",")
                yield from reader.skip_space()

    def calls(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        # Its templates refuse a turn with several calls, so the next request would fail.
        return json_call(lark, tools, "parameters")

    def text_or_calls(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        return lark.any_of([self.calls(lark, tools, parallel), r"/\s*[^\s{](?s:.*)/"])
