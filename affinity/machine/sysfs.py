"""Tolerant readers for the files of /sys and /proc. A file that cannot be read gives None."""

import os
import re
from pathlib import Path

from paddock.affinity.errors import PlacementError
from paddock.affinity.notation import parse_list, parse_mask


def read(path: Path) -> str | None:
    try:
        return path.read_bytes().decode(errors="replace").strip("\0 \t\r\n")
    except OSError:
        return None


def read_int(path: Path) -> int | None:
    try:
        return int(read(path) or "")
    except ValueError:
        return None


def read_ids(*paths: Path) -> frozenset[int] | None:
    """From the first file that names any. Old kernels have only masks, and no lists."""
    for path in paths:
        is_mask = path.name.endswith(("map", "siblings", "core_cpus"))
        try:
            if ids := (parse_mask if is_mask else parse_list)(read(path) or ""):
                return ids
        except (ValueError, PlacementError):
            continue
    return None


def read_counters(path: Path) -> dict[str, int]:
    """The named numbers of a file like meminfo or memory.stat, with kB turned to bytes."""
    found = re.findall(r"([\w()]+):?[ \t]+(\d+)( kB)?\s*$", read(path) or "", re.MULTILINE)
    return {name: int(value) * (1024 if in_kb else 1) for name, value, in_kb in found}


def entries(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]  # noqa: PTH208
    except OSError:
        return []


def numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """Entries such as node0 and node33, in order of number."""
    numbers = {entry.name.removeprefix(prefix): entry for entry in entries(folder)}
    return dict(sorted((int(key), entry) for key, entry in numbers.items() if key.isdecimal()))
