"""Reads JSON that a client wrote."""

import json
import re
from typing import Any

from paddock.errors import RequestError

MAX_NESTING = 100

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(data: str | bytes, what: str) -> Any:
    """Bytes may have a byte order mark. `what` names the text in errors."""
    too_deep = RequestError(f"{what} is nested more than {MAX_NESTING} levels deep")
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        value = json.loads(text)
    except UnicodeDecodeError as error:
        raise RequestError(f"{what} is not UTF-8 text (at byte {error.start})") from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value):
        raise too_deep
    if _SURROGATE_ESCAPE.search(text):
        # Pairs are characters by now. What is left is half of one, cut off by the client.
        value = json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
    return value


def parse_json_object(data: str | bytes, what: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(data, what), dict):
        raise RequestError(f"{what} must be a JSON object")
    return value


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, dict | list)
        ]
    return bool(level)
