"""Reads a JSON body as clients really send it: any content type, perhaps a byte order mark."""

import json
import re
from typing import Any

from starlette.requests import Request

from paddock.controller.generation.request import MAX_REQUEST_BYTES
from paddock.errors import RequestError

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


async def read_json_body(request: Request) -> dict[str, Any]:
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() else 0)
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        _check_size(len(data))
    return parse_json(bytes(data))


def parse_json(data: bytes) -> dict[str, Any]:
    try:
        text = data.decode(json.detect_encoding(data))
        body = json.loads(text)
        if _SURROGATE_ESCAPE.search(text):
            # Pairs are characters by now. What is left is half of one, cut off by the client.
            body = json.loads(_SURROGATE.sub("\ufffd", json.dumps(body, ensure_ascii=False)))
    except UnicodeDecodeError as error:
        raise RequestError(f"the body is not UTF-8 text (at byte {error.start})") from None
    except RecursionError:
        raise RequestError("the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object")
    return body


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise RequestError(
            f"the body is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB",
            "RESOURCE_EXHAUSTED",
            "body",
        )
