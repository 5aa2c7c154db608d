"""Instruction sets, as data. Generators ask what one can do, never what it is called."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from tilewright.core.dtypes import BF16, F16, F32, S8, S16, S32, U8, DType
from tilewright.core.errors import invalid
from tilewright.core.settings import setting
from tilewright.cpu import host
from tilewright.kernels.plan import Dot


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bits: int
    registers: int
    features: tuple[str, ...] = ()  # LLVM's names
    dots: tuple[Dot, ...] = ()
    converts: tuple[DType, ...] = ()  # the 16-bit floats that one instruction makes from f32
    lookup: str = ""  # the intrinsic that reads a table of 16 floats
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
AVX2 = Isa(
    "avx2",
    vector_bits=256,
    registers=16,
    features=("avx2", "fma", "f16c", "bmi", "bmi2"),
    dots=(Dot(S16, S16, S32, 2, "llvm.x86.avx2.pmadd.wd", accumulates=False),),  # unlike the one for bytes, it is exact
    converts=(F16,),
)
AVX512 = replace(
    AVX2,
    name="avx512",
    vector_bits=512,
    registers=32,
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    dots=(Dot(S16, S16, S32, 2, "llvm.x86.avx512.pmaddw.d.512", accumulates=False),),
    lookup="llvm.x86.avx512.permvar.sf.512",
)
AVX512_VNNI = replace(
    AVX512,
    name="avx512_vnni",
    features=(*AVX512.features, "avx512vnni"),
    dots=(*(Dot(a, b, S32, 4, "llvm.x86.avx512.vpdpbusd.512") for a, b in ((U8, S8), (S8, U8))), *AVX512.dots),
)
AVX512_BF16 = replace(
    AVX512_VNNI,
    name="avx512_bf16",
    features=(*AVX512_VNNI.features, "avx512bf16"),
    dots=(*AVX512_VNNI.dots, Dot(BF16, BF16, F32, 2, "llvm.x86.avx512bf16.dpbf16ps.512")),
    converts=(F16, BF16),
)
RECORDS = {record.name: record for record in (PORTABLE, AVX2, AVX512, AVX512_VNNI, AVX512_BF16)}  # least able first

# The best record that each of oneDNN's names allows.
_CEILINGS = {
    **dict.fromkeys(["portable", "sse41", "avx"], PORTABLE),
    **dict.fromkeys(["avx2", "avx2_vnni", "avx2_vnni_2"], AVX2),
    "avx512_core": AVX512,
    "avx512_core_vnni": AVX512_VNNI,
    **{f"avx512_core_{suffix}": AVX512_BF16 for suffix in ("bf16", "fp16", "amx", "amx_fp16")},
    **{f"avx10_{suffix}": AVX512_BF16 for suffix in ("1_512", "1_512_amx", "1_512_amx_fp16", "2", "2_512")},
    **dict.fromkeys(["avx10_2_amx_2", "avx10_2_512_amx_2", "all", "default"], AVX512_BF16),
    **RECORDS,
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
    here, dots = _best(), tuple(dot._replace(instruction="") for dot in record.dots)
    name = f"{record.name} (emulated)"
    return replace(record, name=name, features=here.features, dots=dots, converts=here.converts, lookup="")


@contextlib.contextmanager
def using(record: Isa) -> Iterator[None]:
    """Whatever compiles inside, in any thread, compiles for `record`. For tests."""
    overrides.append(record)
    try:
        yield
    finally:
        overrides.pop()
