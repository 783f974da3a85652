"""Option types, and options that several commands share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from paddock.affinity import PlacementError
from paddock.affinity.notation import parse_list, parse_size


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in the newest click
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except (PlacementError, ValueError) as error:
            self.fail(str(error), param, ctx)


class Between(click.FloatRange):
    """Unlike its base, it refuses NaN."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("it must be a number", param, ctx)
        return number


def _block_size(text: str) -> int:
    if not text.isdecimal() or int(text) % 16 or not 16 <= int(text) <= 4096:
        raise ValueError(f"{text} is not a multiple of 16 from 16 to 4096")
    return int(text)


def _cpus(text: str) -> frozenset[int]:
    if not (cpus := parse_list(text)):
        raise ValueError("the list is empty")
    return cpus


def _memory_nodes(text: str) -> str | frozenset[int]:
    kind = text.strip().lower()
    try:
        return kind if kind in ("hbm", "ddr") else _cpus(text)
    except PlacementError:
        raise ValueError(f"{text!r} is not hbm, ddr, or a list such as 0-3,8") from None


def _size(text: str) -> int:
    if not (size := parse_size(text)):
        raise ValueError("the size must be above zero")
    return size


CPU_LIST = Parsed("list", _cpus)
MEMORY_NODES = Parsed("hbm|ddr|list", _memory_nodes)
SIZE = Parsed("size", _size)
BLOCK_SIZE = Parsed("n", _block_size)
COUNT = click.IntRange(1, 2**31 - 1)
PORT = click.IntRange(0, 65535)

count_option = partial(click.option, type=COUNT, metavar="N")
host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="The server's address."
)
grpc_port_option = click.option(
    "--grpc-port", type=PORT, metavar="PORT", default=50051, show_default=True, help="For gRPC."
)


def grpc_address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
