"""<tool_call>{"name": ..., "arguments": ...}</tool_call>, as in Hermes, Qwen2.5 and Qwen3.

It is also how tools are put to a model whose template does not know them.
"""

import json
from collections.abc import Collection, Sequence

from paddock.text.answers.form import MarkedForm
from paddock.text.answers.json_calls import json_call, parse_json_call
from paddock.text.answers.lark import Lark
from paddock.text.answers.parts import Writer
from paddock.text.answers.reader import Reader, Waiting
from paddock.text.conversation import Message, Tool

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{functions}
</tools>

To call one, write its name and its arguments as JSON, exactly like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come back in <tool_response> tags. If you need no function, just answer."""

# What stands around the list of tools, and around a result.
FRAMES = ("<tools>", "</tools>", "<tool_response>", "</tool_response>")


class Hermes(MarkedForm):
    opener, separator = "<tool_call>", "\n"
    markers = ("<tool_call>", "</tool_call>")

    def parse_call(self, reader: Reader, out: Writer) -> Waiting[None]:
        yield from parse_json_call(reader, out)
        yield from reader.take("</tool_call>")

    def call(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        return rf'"\n"? {json_call(lark, tools)} "\n"? {lark.markup("</tool_call>")}'


def describe_tools(messages: Sequence[Message], tools: Collection[Tool]) -> list[Message]:
    """Adds them to the system message."""
    functions = "\n".join(json.dumps(tool.function, ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(functions=functions)
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def spell_out_calls(messages: Sequence[Message]) -> list[Message]:
    """Writes past calls into the assistant's text, and their results into turns of the user's."""
    spelt: list[Message] = []
    follows_result = False
    for message in messages:
        if message["role"] == "tool":
            earlier = f"{spelt.pop()['content']}\n" if follows_result else ""
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            spelt.append({"role": "user", "content": earlier + result})
        elif "tool_calls" in message:
            calls = [
                f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
                for call in message["tool_calls"]
            ]
            content = "\n".join(filter(None, [message["content"], *calls]))
            spelt.append({"role": message["role"], "content": content})
        else:
            spelt.append(message)
        follows_result = message["role"] == "tool"
    return spelt
