"""Typical figures for CPUs and instruction sets. They stand in for a measurement, and are none."""

from typing import NamedTuple

from paddock.affinity.machine.processor import Processor


class Cpu(NamedTuple):
    name: str
    socket: float  # GB/s at the peak of its DDR channels, all of them filled; 0 is unknown
    core: float  # GB/s that one core can keep in flight
    clock: float  # GHz with all cores busy
    instruction_set: str  # for a capture without flags
    hbm: float = 0  # a socket's peak in GB/s


_UNKNOWN = Cpu("an unknown CPU", 0, 10, 2.5, "avx2")
_KNIGHTS = Cpu("Xeon Phi", 115, 6, 1.3, "avx2", hbm=500)
_XEONS = {
    63: Cpu("Haswell", 68, 10, 2.6, "avx2"),
    79: Cpu("Broadwell", 77, 10, 2.6, "avx2"),
    85: Cpu("Skylake or Cascade Lake", 128, 11, 2.2, "avx512"),
    87: _KNIGHTS,
    106: Cpu("Ice Lake", 205, 12, 2.6, "avx512-vnni"),
    133: _KNIGHTS,
    143: Cpu("Sapphire Rapids", 307, 10, 2.5, "amx", hbm=819),
    173: Cpu("Granite Rapids", 614, 12, 2.8, "amx"),
    175: Cpu("Sierra Forest", 410, 8, 2.7, "avx2-vnni"),
    207: Cpu("Emerald Rapids", 358, 11, 2.7, "amx"),
}
# By family, and the lowest model number.
_EPYCS = {
    (23, 0x00): Cpu("EPYC Naples", 171, 12, 2.6, "avx2"),
    (23, 0x30): Cpu("EPYC Rome", 205, 14, 2.9, "avx2"),
    (25, 0x00): Cpu("EPYC Milan", 205, 18, 3.1, "avx2"),
    (25, 0x10): Cpu("EPYC Genoa", 461, 20, 3.4, "avx512-bf16"),
    (26, 0x00): Cpu("EPYC Turin", 576, 24, 3.6, "avx512-bf16"),
}
# By implementer and part.
_ARMS = {
    ("0x41", 0xD0C): Cpu("Neoverse N1", 205, 14, 2.5, "neon"),
    ("0x41", 0xD40): Cpu("Neoverse V1", 307, 24, 2.6, "sve-bf16-i8mm"),
    ("0x41", 0xD4F): Cpu("Neoverse V2", 538, 24, 2.8, "sve-bf16-i8mm"),
    ("0x48", 0xD01): Cpu("Kunpeng 920", 188, 9, 2.6, "neon"),
}

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = {*_AVX2, "avx512bw", "avx512dq", "avx512vl"}
# The flags that each set needs, the best first.
_NEEDS = {
    "amx": {*_AVX512, "avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16", "amx_int8"},
    "avx512-bf16": {*_AVX512, "avx512_vnni", "avx512_bf16"},
    "avx512-vnni": {*_AVX512, "avx512_vnni"},
    "avx512": _AVX512,
    "avx2-vnni": {*_AVX2, "avx_vnni"},
    "avx2": _AVX2,
    "sve-bf16-i8mm": {"sve", "svebf16", "svei8mm"},
    "sve": {"sve"},
    "neon": {"asimddp"},
    "portable": set(),
}
# One core's multiply-adds a clock in a large product. Those of avx2 are from measurements of our
# kernels, and the others from their instructions' rates, at a like share of the peak.
_FORMATS = "f32", "f16", "bf16", "int8", "int4"
_PRODUCTS = {
    "amx": (27, 120, 120, 130, 110),
    "avx512-bf16": (27, 27, 30, 45, 50),
    "avx512-vnni": (27, 27, 27, 45, 50),
    "avx512": (27, 27, 27, 40, 45),
    "avx2-vnni": (14, 14, 14, 28, 30),
    "avx2": (14, 14, 14, 24, 27),
    "sve-bf16-i8mm": (13, 13, 22, 36, 34),
    "sve": (13, 13, 13, 26, 24),
    "neon": (7, 7, 7, 18, 16),
    "portable": (3, 2, 3, 4, 4),
}
INSTRUCTION_SETS = tuple(_NEEDS)


def typical_cpu(processor: Processor) -> Cpu:
    if processor.vendor == "GenuineIntel" and processor.family == 6:
        return _XEONS.get(processor.model, _UNKNOWN)
    if "EPYC" in processor.name:
        earlier = [key for key in _EPYCS if key <= (processor.family, processor.model)]
        return _EPYCS[earlier[-1]] if earlier else _UNKNOWN
    return _ARMS.get((processor.vendor, processor.model), _UNKNOWN)


def best_instruction_set(processor: Processor) -> str:
    """What a worker will choose, unless its check of the kernels makes it step down."""
    # Only x86 and Arm name a vendor, and a capture may have no cpuinfo at all.
    if not processor.flags and (processor.vendor or not processor.name):
        return typical_cpu(processor).instruction_set
    best = next(name for name, needs in _NEEDS.items() if needs <= processor.flags)
    # Intel's bf16 dot product is slower than widening.
    return "avx512-vnni" if best == "avx512-bf16" and processor.vendor != "AuthenticAMD" else best


def products_per_second(cpu: Cpu, instruction_set: str) -> dict[str, float]:
    """Of one core, by weight format."""
    per_clock = zip(_FORMATS, _PRODUCTS[instruction_set], strict=True)
    return {form: count * cpu.clock * 1e9 for form, count in per_clock}
