"""Writes grammars in llguidance's dialect of Lark. Each method returns an expression."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"

# Spaced as models were trained to write calls. Free white space lets a weak model pad for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._rules: list[str] = []
        self._others: list[dict[str, str]] = []

    def rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def any_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def plain(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def markup(self, text: str) -> str:
        """As a template would write it: special tokens in it are those tokens."""
        spelt = sorted((one for one in self._special if one in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, spelt))})", text) if spelt else [text]
        return " ".join(
            f"<[{self._special[piece]}]>" if piece in self._special else self.plain(piece)
            for piece in pieces
            if piece
        )

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        ending = self.markup(marker)
        if ending.startswith("<["):
            return f"{ANY_TEXT} {ending}"
        return self.rule(f"{ANY_TEXT} {ending}", "[lazy]")

    def json(self, schema: Mapping[str, Any], lenient: bool = False) -> str:
        """If `lenient`, keywords that cannot be enforced are passed over."""
        options = _JSON_STYLE | {"lenient": lenient, "coerce_one_of": lenient}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def include(self, grammar: str) -> str:
        name = f"included_{len(self._others)}"
        self._others.append({"name": name, "lark_grammar": grammar})
        return f"@{name}"

    def finish(self, start: str) -> str:
        # Forcing would need the whole tokenizer in each worker. Without it, the model picks the
        # tokens that spell a fixed text.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules]
        main = {"name": "main", "lark_grammar": "\n".join(lines)}
        return json.dumps({"grammars": [main, *self._others]})
