"""CPU and node lists as Linux writes them ("0-3,8"), and sizes as people do ("2GiB")."""

import re
from collections.abc import Iterable
from itertools import groupby

from paddock.affinity.errors import PlacementError

# Far above any kernel's NR_CPUS, and low enough that "0-99999999999" is refused at once.
_HIGHEST_ID = 65535
_RANGE = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgtp])(i?))?(b?)")


def parse_list(text: str) -> frozenset[int]:
    """Also takes taskset's stride, as in "0-10:2"."""
    ids: set[int] = set()
    for part in filter(None, map(str.strip, text.split(","))):
        match = _RANGE.fullmatch(part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= _HIGHEST_ID:
            raise PlacementError(f"{text!r} is not a list such as 0-3,8: cannot read {part!r}")
        ids.update(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return frozenset(ids)


def parse_mask(text: str) -> frozenset[int]:
    bits = bin(int(text.replace(",", ""), 16))
    return frozenset(index for index, bit in enumerate(reversed(bits)) if bit == "1")


def format_list(ids: Iterable[int]) -> str:
    parts = []
    for _, pairs in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]):
        run = [value for _, value in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(parts) or "none"


def parse_size(text: str) -> int:
    """GB is a power of 1000; GiB, Gi and a bare G are powers of 1024."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise PlacementError(f"{text!r} is not a size such as 512MiB or 2GiB")
    base = 1000 if match[4] and not match[3] else 1024
    return int(float(match[1]) * base ** " kmgtp".index(match[2] or " "))


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{1 if unit == 'GiB' else 0}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
