"""Reads a JSON body as clients really send it: any content type, perhaps a byte order mark."""

from typing import Any

from starlette.requests import Request

from paddock.controller.generation.request import MAX_REQUEST_BYTES
from paddock.errors import RequestError
from paddock.text.json_text import parse_json_object


async def read_json_body(request: Request) -> dict[str, Any]:
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() else 0)
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        _check_size(len(data))
    return parse_json_object(bytes(data), "the body")


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise RequestError(
            f"the body is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB",
            "RESOURCE_EXHAUSTED",
            "body",
        )
