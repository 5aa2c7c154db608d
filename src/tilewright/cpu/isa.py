"""Instruction sets, as data. Generators ask what one can do, never what it is called."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from tilewright.core.errors import invalid
from tilewright.core.settings import setting
from tilewright.cpu import host


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bits: int
    registers: int
    features: tuple[str, ...] = ()  # LLVM's names
    converts_half: bool = False
    triple: str = llvm.get_process_triple()

    @property
    def lanes(self) -> int:
        """Of 32 bits."""
        return self.vector_bits // 32

    @property
    def spin_hint(self) -> str | None:
        """The intrinsic that tells the core that it is only waiting."""
        return "llvm.x86.sse2.pause" if self.triple.startswith("x86") else None


PORTABLE = Isa("portable", 128, 16)
AVX2 = Isa("avx2", 256, 16, ("avx2", "fma", "f16c", "bmi", "bmi2"), converts_half=True)
AVX512 = replace(
    AVX2,
    name="avx512",
    vector_bits=512,
    registers=32,
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
)
RECORDS = {record.name: record for record in (PORTABLE, AVX2, AVX512)}  # from least to most able

# The best record that each of oneDNN's names allows.
_CEILINGS = {
    **dict.fromkeys(["portable", "sse41", "avx"], PORTABLE),
    **dict.fromkeys(["avx2", "avx2_vnni", "avx2_vnni_2"], AVX2),
    **{f"avx512_core{suffix}": AVX512 for suffix in ("", "_vnni", "_bf16", "_fp16", "_amx", "_amx_fp16")},
    **{f"avx10_{suffix}": AVX512 for suffix in ("1_512", "1_512_amx", "1_512_amx_fp16", "2", "2_512")},
    **dict.fromkeys(["avx10_2_amx_2", "avx10_2_512_amx_2", "avx512", "all", "default"], AVX512),
}
overrides: list[Isa] = []


def runs_here(record: Isa) -> bool:
    return host.features().issuperset(record.features)


@functools.cache
def _best() -> Isa:
    name = setting("MAX_CPU_ISA") or "default"
    if name.lower() not in _CEILINGS:
        raise invalid("ONEDNN_MAX_CPU_ISA", "one of " + ", ".join(_CEILINGS).upper(), name)
    records = list(RECORDS.values())
    return next(filter(runs_here, records[records.index(_CEILINGS[name.lower()]) :: -1]))


def current() -> Isa:
    return overrides[-1] if overrides else _best()


def emulated(record: Isa) -> Isa:
    """The record's vectors and tiles, which LLVM then splits into this machine's instructions. For tests."""
    here = _best()
    return replace(record, name=f"{record.name} (emulated)", features=here.features, converts_half=here.converts_half)


@contextlib.contextmanager
def using(record: Isa) -> Iterator[None]:
    """Whatever compiles inside, in any thread, compiles for `record`. For tests."""
    overrides.append(record)
    try:
        yield
    finally:
        overrides.pop()
