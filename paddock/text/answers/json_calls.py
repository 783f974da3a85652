"""Calls written as {"name": ..., "arguments": {...}}, as several forms have them."""

import json
from collections.abc import Collection
from typing import Any

from paddock.errors import RequestError
from paddock.text.answers.lark import Lark
from paddock.text.answers.parts import Writer
from paddock.text.answers.reader import Reader, Waiting
from paddock.text.conversation import Tool
from paddock.text.json_text import parse_json

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


def parse_json_call(reader: Reader, out: Writer, is_marked: bool = True) -> Waiting[None]:
    """Arguments stream once the name is known. Without a marker, only a known name counts."""
    if not (yield from reader.take("{")):
        return
    name, arguments, has_started = None, None, False
    while (yield from reader.peek()) == '"':
        key = _string((yield from _whole_value(reader)))
        if not (yield from reader.take(":")):
            break
        if key == "name" and not has_started:
            name = _string((yield from _whole_value(reader)))
            name = name if is_marked or name in out.tools else None
        elif key not in ("arguments", "parameters") or has_started:
            yield from _whole_value(reader)
        elif name and (yield from reader.peek()) == "{":
            has_started = True
            out.start_call(name)
            yield from reader.json_value(out.arguments)
        else:
            arguments = yield from _whole_value(reader)
        yield from reader.take(",")
    is_closed = yield from reader.take("}")
    if name and not has_started and is_closed and (is_marked or arguments):
        out.start_call(name)
        # Some models write the arguments as a string of JSON.
        out.arguments("{}" if arguments in (None, "", "null") else _string(arguments) or arguments)


def json_call(lark: Lark, tools: Collection[Tool], key: str = "arguments") -> str:
    def one(tool: Tool) -> str:
        head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{key}": '
        return f'{lark.plain(head)} {json_arguments(lark, tool)} "}}"'

    return lark.any_of(map(one, tools))


def json_arguments(lark: Lark, tool: Tool) -> str:
    return lark.json(closed_schema(tool), lenient=not tool.is_strict)


def closed_schema(tool: Tool) -> dict[str, Any]:
    """Unless it says otherwise, a function takes only the parameters that it lists."""
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or _COMBINING & schema.keys():
        return schema
    is_complete = all(isinstance(name, str) and name in listed for name in required)
    return {"additionalProperties": False, **schema} if is_complete else schema


def _whole_value(reader: Reader) -> Waiting[str]:
    pieces: list[str] = []
    yield from reader.json_value(pieces.append)
    return "".join(pieces)


def _string(text: str) -> str | None:
    try:
        value = parse_json(text, "a value")
    except RequestError:
        return None
    return value if isinstance(value, str) else None
