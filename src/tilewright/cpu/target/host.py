"""What this machine offers."""

import ctypes
import functools
import platform
from typing import NamedTuple

from tilewright.cpu.target import linux as system

__all__ = ["ARCHITECTURE", "TRIPLE", "caches", "features", "system"]

STREAMS = 16  # that the processor can follow through memory at once

ARCHITECTURE = platform.machine()
TRIPLE = f"{ARCHITECTURE}-unknown-linux-gnu"
ELF_MACHINE = 62 if ARCHITECTURE == "x86_64" else 183


class Caches(NamedTuple):
    """Bytes of data cache that one core sees. The defaults are for a level that the system does not list."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


class CpuidBit(NamedTuple):
    leaf: int
    subleaf: int
    register: int  # of eax, ebx, ecx and edx
    bit: int
    state: int = 0  # the bits of XCR0 for the registers that it uses, which the system must save


_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000
_HAS_XCR0 = CpuidBit(1, 0, 2, 27)
X86_FEATURES = {  # by LLVM's names
    "sse4.1": CpuidBit(1, 0, 2, 19),
    **{name: CpuidBit(1, 0, 2, bit, _YMM) for name, bit in {"fma": 12, "avx": 28, "f16c": 29}.items()},
    "avx2": CpuidBit(7, 0, 1, 5, _YMM),
    "avxvnni": CpuidBit(7, 1, 0, 4, _YMM),
    **{f"avx512{name}": CpuidBit(7, 0, 1, bit, _ZMM) for name, bit in {"f": 16, "dq": 17, "bw": 30, "vl": 31}.items()},
    "avx512vnni": CpuidBit(7, 0, 2, 11, _ZMM),
    "avx512bf16": CpuidBit(7, 1, 0, 5, _ZMM),
    **{f"amx-{name}": CpuidBit(7, 0, 3, bit, _TILES) for name, bit in {"bf16": 22, "tile": 24, "int8": 25}.items()},
}
# Each takes four 32-bit words. The first sets eax and ecx from them, and stores all four registers back.
_CPUID = bytes.fromhex("53 8b07 8b4f08 0fa2 8907 895f04 894f08 89570c 5b c3")
_XGETBV = bytes.fromhex("31c9 0f01d0 8907 c3")


@functools.cache
def caches() -> Caches:
    return Caches(**{level: size for level, size in system.cache_sizes().items() if level in Caches._fields})


@functools.cache
def features() -> frozenset[str]:
    """It asks the processor itself, since an emulator may leave the system's files describing the real one."""
    if ARCHITECTURE == "aarch64":
        return frozenset(system.arm_features())
    memory = system.ExecutableMemory(_CPUID + _XGETBV)

    @functools.cache  # a hypervisor takes long over each
    def registers(offset: int, leaf: int = 0, subleaf: int = 0) -> list[int]:
        words = (ctypes.c_uint32 * 4)(leaf, 0, subleaf, 0)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(memory.address + offset)(words)
        return [*words]

    def is_set(leaf: int, subleaf: int, register: int, bit: int, _: int) -> bool:
        return leaf <= registers(0)[0] and bool(registers(0, leaf, subleaf)[register] >> bit & 1)

    saved = registers(len(_CPUID))[0] if is_set(*_HAS_XCR0) else 0
    return frozenset(name for name, each in X86_FEATURES.items() if is_set(*each) and saved & each.state == each.state)
