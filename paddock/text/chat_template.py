"""Renders a model's chat template as transformers does, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddock.checkpoint.files import read_text
from paddock.errors import PaddockError, RequestError, one_line

Message = Mapping[str, str]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's turns for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys; models were trained on neither.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source, globals=dict(named_tokens))
        except TemplateError as error:
            raise PaddockError(f"the model's chat template is broken: {one_line(error)}") from None
        self._knows_developer = "developer" in source

    def render(self, messages: Sequence[Message]) -> str:
        if not self._knows_developer:
            messages = [
                {**message, "role": "system"} if message["role"] == "developer" else message
                for message in messages
            ]
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"the model's chat template refused these messages: {one_line(error)}",
                field="messages",
            ) from None


def find_template(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    stored = tokenizer_config.get("chat_template")
    if isinstance(stored, list):
        named = {one.get("name"): one.get("template") for one in stored if isinstance(one, dict)}
        stored = named.get("default")
    return stored if isinstance(stored, str) else None
