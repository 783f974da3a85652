"""Renders a model's chat template as transformers does, in a sandbox."""

import json
import sys
from collections.abc import Mapping
from datetime import datetime
from itertools import islice
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddock.budget import keep
from paddock.checkpoint.files import read_json, read_text
from paddock.checkpoint.held import AnyPath
from paddock.errors import PaddockError, RequestError, one_line

_EXTRA_FOLDER = "additional_chat_templates"
_PIECES_AT_ONCE = 64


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
    def __init__(self, source: str, defaults: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(
                source, globals={"documents": None, **defaults}
            )
        except TemplateError as error:
            raise PaddockError(f"the chat template is broken: {one_line(error)}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        pieces: list[str] = []
        try:
            written = self._template.generate(variables)
            # In batches, so that it ends soon after its request, or before it has written too much.
            while batch := list(islice(written, _PIECES_AT_ONCE)):
                pieces.append("".join(batch))
                keep(sys.getsizeof(pieces[-1]))
            return "".join(pieces)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"the model's chat template refused these messages: {one_line(error)}",
                field="messages",
            ) from None


def find_templates(folder: AnyPath, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """By name. Most models have only "default"; some have a "tool_use" too."""
    # A model that sees pictures may keep its template with its processor.
    stored = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    stored = stored or tokenizer_config.get("chat_template")
    named = {"default": stored}
    if isinstance(stored, list):
        named = {str(o.get("name")): o.get("template") for o in stored if isinstance(o, dict)}
    for name, file in [("default", "chat_template"), ("tool_use", f"{_EXTRA_FOLDER}/tool_use")]:
        if (path := folder / f"{file}.jinja").exists():
            named[name] = read_text(path)
    return {name: text for name, text in named.items() if isinstance(text, str) and text}
