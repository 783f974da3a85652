"""<tool_call><function=NAME><parameter=KEY>VALUE</parameter>..., as in Qwen3-Coder and Qwen3.5.

A value is bare text if its parameter is a string, and otherwise JSON, so both the parser and the
grammar go by the schema.
"""

import json
from collections.abc import Collection
from typing import Any

from paddock.errors import RequestError
from paddock.text.answers.form import MarkedForm
from paddock.text.answers.json_calls import closed_schema
from paddock.text.answers.lark import Lark
from paddock.text.answers.parts import Writer
from paddock.text.answers.reader import Reader, Waiting
from paddock.text.conversation import Tool
from paddock.text.json_text import parse_json

Schema = dict[str, Any]

_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_NARROWING = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf"}
# Templates write these as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}
_MAX_ALTERNATIVES = 64


class QwenXml(MarkedForm):
    opener, separator = "<tool_call>", "\n"
    markers = ("<tool_call>", "</tool_call>")

    def parse_call(self, reader: Reader, out: Writer) -> Waiting[None]:
        if not (name := (yield from _tag(reader, "<function="))):
            return
        out.start_call(name)
        root = out.tools[name].parameters if name in out.tools else {}
        out.arguments("{")
        separator = ""
        while key := (yield from _tag(reader, "<parameter=")):
            out.arguments(f"{separator}{_to_json(key)}: ")
            separator = ", "
            yield from reader.take("\n", after_space=False)
            if not (yield from _parse_value(reader, out, _Value(root, key))):
                return  # cut short, and so are the arguments
        out.arguments("}")
        yield from reader.take("</function>")
        yield from reader.take("</tool_call>")

    def call(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        functions = lark.any_of(_function(lark, tool) for tool in tools)
        return rf'"\n" {functions} "</function>\n" {lark.markup("</tool_call>")}'


class _Value:
    """What one parameter may be."""

    def __init__(self, root: Schema, key: str) -> None:
        listed = _followed(root, root).get("properties")
        given = listed.get(key) if isinstance(listed, dict) else None
        self.schema = given if isinstance(given, dict) else {}
        self.types: set[str] = set()
        self.is_any_text = False
        alternatives = [self.schema]
        for _ in range(_MAX_ALTERNATIVES):
            if not alternatives:
                break
            schema = _followed(alternatives.pop(), root)
            inner = schema.get("anyOf") or schema.get("oneOf")
            alternatives += inner if isinstance(inner, list) else []
            named = schema.get("type", [])
            types = set(map(str, named if isinstance(named, list) else [named]))
            self.types |= types
            self.is_any_text |= "string" in types and not _NARROWING & schema.keys()
        words = _followed(self.schema, root).get("enum")
        is_words = isinstance(words, list) and set(map(type, words)) == {str}
        self.words: list[str] = words if isinstance(words, list) and is_words else []

    @property
    def is_always_bare(self) -> bool:
        return bool(self.words) or (self.is_any_text and self.types == {"string"})

    def as_json(self, text: str) -> str:
        try:
            value = parse_json(_PYTHON_WORDS.get(text.strip(), text), "a value")
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (RequestError, ValueError):
            return _to_json(text)
        if isinstance(value, str):
            return _to_json(text) if self.is_any_text else written
        fits = "string" not in self.types or self.types & _JSON_TYPES[type(value)]
        return written if fits else _to_json(text)


def _tag(reader: Reader, opening: str) -> Waiting[str | None]:
    pieces: list[str] = []
    if (yield from reader.take(opening)) and (yield from reader.until([">"], pieces.append)):
        return "".join(pieces).strip()
    return None


def _parse_value(reader: Reader, out: Writer, value: _Value) -> Waiting[bool]:
    if value.is_always_bare:
        out.arguments('"')
        end = yield from reader.until(_VALUE_ENDS, lambda text: out.arguments(_to_json(text)[1:-1]))
        out.arguments('"' if end else "")
    else:
        pieces: list[str] = []
        end = yield from reader.until(_VALUE_ENDS, pieces.append)
        out.arguments(value.as_json("".join(pieces)))
    return end is not None


def _function(lark: Lark, tool: Tool) -> str:
    root = closed_schema(tool)
    schema = _followed(root, root)
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if (
        not (isinstance(listed, dict) and isinstance(required, list))
        or {"allOf", "anyOf", "oneOf"} & schema.keys()
    ):
        raise RequestError(
            f"this model's calls can be constrained only to an object with properties, "
            f"and the parameters of {tool.name} are not one",
            field="tools",
        )
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    parts = [lark.plain(f"<function={tool.name}>\n")]
    for key in dict.fromkeys([*listed, *map(str, required)]):
        value, end = _Value(root, key), r'"\n</parameter>"'
        if value.words:
            body = f"{lark.any_of(map(lark.plain, value.words))} {end}"
        elif value.is_any_text:
            body = lark.text_until("</parameter>")
        else:
            body = f"{lark.json(value.schema | definitions, lenient=not tool.is_strict)} {end}"
        opening = lark.plain(f"<parameter={key}>\n")
        parts.append(rf'({opening} {body} "\n"){"" if key in required else "?"}')
    return " ".join(parts)


def _followed(schema: Any, root: Schema) -> Schema:
    """The schema, or the one that it refers to."""
    if isinstance(schema, dict) and str(schema.get("$ref")).startswith("#/"):
        path, schema = schema["$ref"].split("/")[1:], root
        for step in path:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _to_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
