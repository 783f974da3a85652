"""Which CPU a machine has, from /proc/cpuinfo."""

import re
from dataclasses import dataclass
from pathlib import Path

from paddock.affinity.machine import sysfs


@dataclass(frozen=True)
class Processor:
    name: str = ""
    vendor: str = ""  # on Arm, the implementer's code
    family: int = 0
    model: int = 0  # on Arm, the part number
    flags: frozenset[str] = frozenset()


def read_processor(root: Path) -> Processor:
    first = (sysfs.read(root / "proc/cpuinfo") or "").partition("\n\n")[0]
    facts = dict(re.findall(r"^(.+?)[ \t]*:[ \t]*(.*)$", first, re.MULTILINE))

    def number(key: str) -> int:
        text = facts.get(key, "")
        return int(text, 0) if re.fullmatch(r"[1-9][0-9]{0,8}|0x[0-9a-f]+", text) else 0

    return Processor(
        name=facts.get("model name") or facts.get("cpu") or facts.get("CPU part", ""),
        vendor=facts.get("vendor_id") or facts.get("CPU implementer", ""),
        family=number("cpu family"),
        model=number("model") or number("CPU part"),
        flags=frozenset((facts.get("flags") or facts.get("Features", "")).split()),
    )
