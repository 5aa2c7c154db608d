"""Instruction sets, as data. Generators ask what one can do, never what it is called."""

from dataclasses import dataclass, replace

from tilewright.core.dtypes import BF16, F16, F32, S8, S16, S32, U8, DType
from tilewright.cpu.target import host
from tilewright.kernels.plan import Dot


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bits: int
    registers: int
    triple: str
    features: tuple[str, ...] = ()  # LLVM's names
    dots: tuple[Dot, ...] = ()
    tile_dots: tuple[Dot, ...] = ()  # those that a matrix unit does, a whole tile at a time
    converts: tuple[DType, ...] = ()  # the 16-bit floats that one instruction makes from f32
    flushes: tuple[DType, ...] = ()  # those of them whose subnormals it turns to zero, as their dot instruction does
    classify: str = ""  # the intrinsic that finds the subnormals which those would flush
    lookup: str = ""  # the intrinsic that reads a table of 16 floats
    lookup_halves: str = ""  # the one that reads a table of 32 values of 16 bits
    interleave: str = ""  # the intrinsic that alternates two vectors' 64-bit lanes, where LLVM finds no way itself
    unroll: int = 1  # steps of K in a loop's body. Elsewhere LLVM overlaps them, and runs out of registers.
    integer_bits: int = 0  # where integer vectors are the narrower
    masked_bits: int = 128  # the narrowest elements that a load can mask. For others, LLVM branches at each lane.
    is_scalable: bool = False  # whether its intrinsics take vectors of unstated length
    is_emulated: bool = False  # whether plain vector code stands in for its dot and tile instructions

    def __post_init__(self) -> None:
        has_tables = self.lookup or self.lookup_halves
        assert self.vector_bits == 512 or not has_tables, f"{self.name}: lookup and lookup_halves need 512-bit vectors"

    @property
    def lanes(self) -> int:
        """Of 32 bits."""
        return self.vector_bits // 32

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def spin_hint(self) -> tuple[str, tuple[int, ...]] | None:
        """The intrinsic, with its arguments, that idles a core for some tens of cycles."""
        return {"x86_64": ("llvm.x86.sse2.pause", ()), "aarch64": ("llvm.aarch64.isb", (15,))}.get(self.architecture)

    def keeping_subnormals(self) -> "Isa":
        return replace(self, converts=tuple(dtype for dtype in self.converts if dtype not in self.flushes))

    def extended(self, name: str, *features: str, dots: tuple[Dot, ...] = (), **changes: object) -> "Isa":
        return replace(self, name=name, features=self.features + features, dots=dots or self.dots, **changes)  # type: ignore[arg-type]


def _triple(architecture: str) -> str:
    return host.TRIPLE if architecture == host.ARCHITECTURE else f"{architecture}-unknown-linux-gnu"


def _pairs(of_bytes: str, of_halves: str) -> tuple[Dot, ...]:
    """The instruction for bytes saturates, so those that use their whole range are widened for the other."""
    halves = Dot(S16, S16, S32, 2, f"llvm.x86.{of_halves}", accumulates=False)
    quads = halves._replace(k_pack=4, instruction=f"llvm.x86.{of_bytes}", widening=halves.instruction)
    return quads._replace(a=U8, b=S8), quads._replace(a=S8, b=U8), halves


def _vnni(bits: int) -> tuple[Dot, ...]:
    quads = (Dot(a, b, S32, 4, f"llvm.x86.avx512.vpdpbusd.{bits}") for a, b in ((U8, S8), (S8, U8)))
    return *quads, Dot(S16, S16, S32, 2, f"llvm.x86.avx512.vpdpwssd.{bits}")


PORTABLE = Isa("portable", 128, 16, host.TRIPLE)
SSE41 = Isa("sse41", 128, 16, _triple("x86_64"), ("sse4.1",), _pairs("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"))
AVX = SSE41.extended("avx", "avx", vector_bits=256, integer_bits=128, masked_bits=32)
AVX2 = AVX.extended(
    "avx2",
    "avx2",
    "fma",
    "f16c",
    dots=_pairs("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    converts=(F16,),
    unroll=4,
    integer_bits=0,
)
AVX2_VNNI = AVX2.extended("avx2_vnni", "avxvnni", dots=_vnni(256))
AVX512 = AVX2.extended(
    "avx512",
    *("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    dots=_pairs("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    vector_bits=512,
    registers=32,
    masked_bits=8,
    lookup="llvm.x86.avx512.permvar.sf.512",
    lookup_halves="llvm.x86.avx512.permvar.hi.512",
)
AVX512_VNNI = AVX512.extended("avx512_vnni", "avx512vnni", dots=_vnni(512))
AVX512_BF16 = AVX512_VNNI.extended(
    "avx512_bf16",
    "avx512bf16",
    dots=(*AVX512_VNNI.dots, Dot(BF16, BF16, F32, 2, "llvm.x86.avx512bf16.dpbf16ps.512")),
    converts=(F16, BF16),
    flushes=(BF16,),
    classify="llvm.x86.avx512.fpclass.ps.512",
)
AVX512_AMX = AVX512_BF16.extended(
    "avx512_amx",
    *("amx-tile", "amx-int8", "amx-bf16"),
    tile_dots=(
        Dot(U8, S8, S32, 4, "llvm.x86.tdpbusd"),
        Dot(S8, U8, S32, 4, "llvm.x86.tdpbsud"),
        Dot(BF16, BF16, F32, 2, "llvm.x86.tdpbf16ps"),
    ),
)
NEON = Isa("neon", 128, 32, _triple("aarch64"), ("neon",), converts=(F16,))


def _arm(base: Isa, plain_name: str, family: str, types: str) -> tuple[Isa, Isa]:
    """With the dot instructions, and with the matrix ones too, each of which sums 2 rows by 2 columns."""
    prefix, signs = f"llvm.aarch64.{family}.", {"s": (S8, S8), "u": (U8, U8)}
    dots = tuple(Dot(*pair, S32, 4, f"{prefix}{sign}dot.{types}") for sign, pair in signs.items())
    pairs = (*signs.items(), ("us", (U8, S8)), ("us", (S8, U8)))
    squares = tuple(Dot(*pair, S32, 8, f"{prefix}{sign}mmla.{types}", rows=2) for sign, pair in pairs)
    plain = base.extended(plain_name, *["dotprod"] * (family == "neon"), dots=dots)  # A64FX has only SVE's
    bfloats = Dot(BF16, BF16, F32, 4, f"{prefix}bfmmla", rows=2)
    return plain, plain.extended(f"{base.name}_i8mm", "i8mm", "bf16", dots=(*squares, bfloats), converts=(F16, BF16))


def _sve(bits: int) -> tuple[Isa, Isa]:
    name = f"sve{bits}"
    base = NEON.extended(name, "sve", vector_bits=bits, is_scalable=True, interleave="llvm.aarch64.sve.zip1.nxv2i64")
    return _arm(replace(base, masked_bits=8), name, "sve", "nxv4i32")


_X86 = (SSE41, AVX, AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, AVX512_BF16, AVX512_AMX)
_ARM = (NEON, *_arm(NEON, "neon_dot", "neon", "v4i32.v16i8"), *_sve(128), *_sve(256), *_sve(512))
ISAS = {isa.name: isa for isa in (PORTABLE, *_X86, *_ARM)}  # least able first

# The best instruction set that each of oneDNN's names allows.
ONEDNN_NAMES = {
    "avx2_vnni_2": "avx2_vnni",
    "avx512_core": "avx512",
    "avx512_core_vnni": "avx512_vnni",
    **dict.fromkeys(["avx512_core_bf16", "avx512_core_fp16", "avx10_1_512"], "avx512_bf16"),
    **dict.fromkeys(["avx10_2", "avx10_2_512", "avx10_2_ace"], "avx512_bf16"),
    **dict.fromkeys(["avx512_core_amx", "avx512_core_amx_fp16", "avx10_1_512_amx"], "avx512_amx"),
    **dict.fromkeys(["avx10_1_512_amx_fp16", "avx10_2_amx_2", "avx10_2_512_amx_2"], "avx512_amx"),
    "advanced_simd": "neon_i8mm",
    **{f"sve_{bits}": f"sve{bits}_i8mm" for bits in (128, 256, 512)},
}
