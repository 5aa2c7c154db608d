"""Choosing an instruction set, and the code that each one gets."""

import collections
import re
import struct
from dataclasses import replace
from pathlib import Path

import pytest

import tilewright as tw
from benchmarks.inner_loops import codes, inner_loop, micro_kernel
from tests.support import ROOT, f32, network, refused
from tilewright.cpu.codegen import jit
from tilewright.cpu.executable import launch
from tilewright.cpu.facts import describe
from tilewright.cpu.runtime.entry import Entry
from tilewright.cpu.target import host, isa
from tilewright.cpu.target.isa import ISAS
from tilewright.kernels.plan import Map
from tilewright.kernels.view import View

TYPES = [("f32", "f32"), ("u8", "s8"), ("s8", "s8"), ("bf16", "bf16")]
FMA = "vfmadd231ps"
INSTRUCTIONS = {  # for each of TYPES. AMX's are in test_matrix_unit.py; the portable ISA leaves integers to LLVM.
    "portable": ("mulps|fmla", None, None, "mulps|fmla"),
    "sse41": ("mulps", "pmaddwd", "pmaddwd", "mulps"),
    "avx": ("vmulps", "vpmaddwd", "vpmaddwd", "vmulps"),
    **dict.fromkeys(["avx2", "avx512"], (FMA, "vpmaddwd", "vpmaddwd", FMA)),
    "avx2_vnni": (FMA, "{vex} vpdpbusd", "{vex} vpdpbusd", FMA),
    "avx512_vnni": (FMA, "vpdpbusd", "vpdpbusd", FMA),
    "avx512_bf16": (FMA, "vpdpbusd", "vpdpbusd", "vdpbf16ps"),
    "avx512_amx": (FMA, None, None, None),
    "neon": ("fmla", "mla", "mla", "fmla"),
    **dict.fromkeys(["neon_dot", "sve128", "sve256", "sve512"], ("fmla", "sdot", "sdot", "fmla")),
    **{f"{base}_i8mm": ("fmla", "usmmla", "smmla", "bfmmla") for base in ("neon", "sve128", "sve256", "sve512")},
}
WHOLE_REGISTER = {128: r"%xmm|\b[vz]\d+\.4?s\b", 256: r"%ymm|\bz\d+\.s", 512: r"%zmm|\bz\d+\.s"}
STACK = r"%rsp|%rbp|\[sp|\[x29"


@pytest.mark.parametrize(
    ("name", "types", "instruction"),
    [(name, *case) for name in ISAS for case in zip(TYPES, INSTRUCTIONS[name]) if case[1]]
    + [(name, ("u8", "s8", 64), "v?pmaddubsw") for name in ("sse41", "avx", "avx2", "avx512")],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_the_inner_loop_uses_its_instruction_and_spills_nothing(name, types, instruction):
    target = ISAS[name]
    code = micro_kernel(target, *types)
    loop = inner_loop(code)
    products = [line for line in loop if re.match(f"({instruction}) ", line)]
    accumulators = code.rows * code.tile.vectors
    assert accumulators >= target.registers * 5 // 8
    assert products and len(products) % accumulators == 0
    bits = target.vector_bits if code.dot.acc.is_float else target.integer_bits or target.vector_bits
    assert all(re.search(WHOLE_REGISTER[bits], line) for line in products)
    assert [line for line in loop if re.search(STACK, line) or re.match(r"st|.*mov.*\)$", line)] == []


@pytest.mark.parametrize(
    ("name", "triple", "header", "prefix"),
    [
        ("neon_i8mm", "arm64-apple-macosx14.0.0", struct.pack("<4I", 0xFEEDFACF, 0x0100000C, 0, 1), "_"),
        ("avx2", "x86_64-pc-windows-msvc", struct.pack("<H", 0x8664), ""),
        ("avx512_amx", "x86_64-pc-windows-msvc", struct.pack("<H", 0x8664), ""),
    ],
    ids=["mach_o", "coff", "coff_amx"],
)
def test_every_kind_of_kernel_compiles_for_another_system(name, triple, header, prefix):
    target = replace(ISAS[name], triple=triple)
    with isa.using(isa.emulated(target)):
        kernels = tw.compile(network, f32(1, 3, 9, 9)).kernels
    assert {kernel.name for kernel in kernels} >= {"map", "reduce", "window", "contract"}
    found = [Entry(target), *(replace(code, isa=target) for kernel in kernels for code in kernel._codes)]
    for code in [*found, *codes(target, "u8", "s8"), *codes(target, "bf16", "bf16")]:
        image = jit.object_code(code)
        assert image.startswith(header)
        assert all(f"{prefix}{symbol}\0".encode() in image for symbol in code.exports)


def test_a_conversion_to_bf16_looks_for_subnormals_that_the_instruction_would_flush():
    source, result = (View.new(tw.Desc((64,), name)) for name in ("f32", "bf16"))
    [code] = launch(Map(sizes=(64,), stores=(result.write(source.read()),)), ISAS["avx512_bf16"]).codes
    assert "vfpclass" in jit.assembly(code)
    assert "vfpclass" not in jit.assembly(replace(code, isa=ISAS["avx512_bf16"]))


def test_a_shared_cache_gives_each_isa_its_own_code(tmp_path, monkeypatch):
    [code] = tw.compile(tw.tanh, f32(64)).kernels[0]._codes
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    avx2 = ISAS["avx2"]
    namesakes = replace(avx2, features=("avx2",)), replace(avx2, triple="x86_64-pc-windows-msvc")
    variants = [replace(code, isa=target) for target in (*ISAS.values(), *namesakes)]
    monkeypatch.setattr(jit, "Compiled", lambda code, image: image)  # most of these cannot be linked here
    images, before = [*map(jit.object_code, variants)], jit.statistics.copy()
    for _ in range(2):
        monkeypatch.setattr(jit, "recent", collections.OrderedDict())
        assert [*jit.compiled(variants, threads=2).values()] == images
    assert jit.statistics - before == {"compiled": len(variants), "from disk": len(variants)}


def test_an_isa_cannot_inherit_lookups_that_are_wider_than_its_vectors():
    with pytest.raises(AssertionError, match="narrower: lookup"):
        ISAS["avx512"].extended("narrower", vector_bits=256)


def test_only_one_module_assumes_linux():
    linux = re.compile(
        r"/(proc|sys|dev)\b|\.so\b|\bsched_\w+|\b(getauxval|\w*prctl|syscall|futex|madvise|mprotect|sysconf)\b"
        r"|\bpthread_|CDLL|\bos\.(fork|register_at_fork|get\w*[gt]id|uname|memfd_create)|import (fcntl|resource|pwd)"
    )
    package = Path(tw.__file__).parent
    naming = [path for path in package.rglob("*.py") if linux.search(path.read_text(encoding="utf-8"))]
    assert naming == [package / "cpu" / "target" / "linux.py"]


HASWELL = "sse4.1 avx avx2 fma f16c"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512dq avx512vl"
MACHINES = {  # the architecture, the features, and the bits of SVE
    "nehalem": ("x86_64", "sse4.1", 0),
    "sandy_bridge": ("x86_64", "sse4.1 avx", 0),
    "alder_lake": ("x86_64", f"{HASWELL} avxvnni", 0),
    "skylake": ("x86_64", SKYLAKE, 0),
    "sapphire_rapids": ("x86_64", f"{SKYLAKE} avxvnni avx512vnni avx512bf16 amx-tile amx-int8 amx-bf16", 0),
    "graviton3": ("aarch64", "neon dotprod i8mm bf16 sve", 256),
    "a64fx": ("aarch64", "neon sve", 512),
    "sve384": ("aarch64", "neon dotprod sve", 384),
}
# The best ISA here that lies within each of oneDNN's x86 levels, and whether the level has AVX-VNNI.
ONEDNN = {
    "SSE41": ("sse41", False),
    "AVX": ("avx", False),
    "AVX2": ("avx2", False),
    **dict.fromkeys(["AVX2_VNNI", "AVX2_VNNI_2"], ("avx2_vnni", True)),
    "AVX512_CORE": ("avx512", False),
    "AVX512_CORE_VNNI": ("avx512_vnni", False),
    "AVX512_CORE_BF16": ("avx512_bf16", False),
    **dict.fromkeys(["AVX512_CORE_FP16", "AVX10_1_512", "AVX10_2", "AVX10_2_512"], ("avx512_bf16", True)),
    "AVX10_2_ACE": ("avx512_bf16", True),
    **dict.fromkeys(["AVX512_CORE_AMX", "AVX512_CORE_AMX_FP16", "AVX10_1_512_AMX"], ("avx512_amx", True)),
    **dict.fromkeys(["AVX10_1_512_AMX_FP16", "AVX10_2_AMX_2", "AVX10_2_512_AMX_2"], ("avx512_amx", True)),
}


@pytest.fixture
def choose(monkeypatch):
    """Gives the name of the ISA that a new process would choose on one of MACHINES."""

    def on(machine, ceiling="", request_tiles=lambda: True):
        architecture, features, bits = MACHINES[machine]
        monkeypatch.setattr(host, "ARCHITECTURE", architecture)
        monkeypatch.setattr(host, "features", lambda: frozenset(features.split()))
        monkeypatch.setattr(host.system, "sve_bits", lambda: bits)
        monkeypatch.setattr(host.system, "request_tiles", request_tiles)
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", ceiling)
        return isa.current().name

    monkeypatch.delenv("TILEWRIGHT_MAX_CPU_ISA", raising=False)
    monkeypatch.setattr(isa, "_best", isa._best.__wrapped__)
    return on


@pytest.mark.parametrize(
    ("machine", "ceiling", "chosen"),
    [
        ("nehalem", "", "sse41"),
        ("nehalem", "AVX512_CORE_AMX", "sse41"),
        ("sandy_bridge", "", "avx"),
        ("alder_lake", "", "avx2_vnni"),
        ("skylake", "", "avx512"),
        ("skylake", "AVX2_VNNI", "avx2"),
        ("graviton3", "", "sve256_i8mm"),
        ("graviton3", "SVE_512", "sve256_i8mm"),
        ("graviton3", "SVE_256", "sve256_i8mm"),
        ("graviton3", "SVE_128", "neon_i8mm"),
        ("graviton3", "ADVANCED_SIMD", "neon_i8mm"),
        ("graviton3", "neon", "neon"),
        ("a64fx", "", "sve512"),
        ("sve384", "", "neon_dot"),
    ],
)
def test_the_best_isa_that_runs_is_chosen(machine, ceiling, chosen, choose):
    assert choose(machine, ceiling) == chosen


@pytest.mark.parametrize("name", ONEDNN)
def test_each_of_onednns_names_lowers_the_choice(name, choose):
    chosen, has_avx_vnni = ONEDNN[name]
    assert choose("sapphire_rapids", name) == choose("sapphire_rapids", name.lower()) == chosen
    assert (choose("alder_lake", name) == "avx2_vnni") == has_avx_vnni


@pytest.mark.parametrize("ceiling", ["", "DEFAULT", "ALL"])
def test_amx_is_neither_chosen_nor_requested_unless_named(ceiling, choose):
    assert choose("sapphire_rapids", ceiling, lambda: pytest.fail("tiles were requested")) == "avx512_bf16"


def test_amx_needs_the_systems_permission(choose):
    assert choose("sapphire_rapids", "AVX512_CORE_AMX", lambda: False) == "avx512_bf16"


@pytest.mark.parametrize(("machine", "name"), [("skylake", "AVX3"), ("skylake", "SVE_256"), ("graviton3", "AVX2")])
def test_an_unknown_name_is_passed_over_unless_it_is_meant_for_us(machine, name, choose, monkeypatch):
    assert choose(machine) == choose(machine, name)
    assert describe()["MAX_CPU_ISA"] == f"{name} (not known here, so passed over)"
    with monkeypatch.context() as patch, refused("TILEWRIGHT_MAX_CPU_ISA: expected one of ") as error:
        patch.setenv("TILEWRIGHT_MAX_CPU_ISA", name)
        choose(machine)
    valid, got = str(error.value).partition("one of ")[2].split(", got ")
    assert got == repr(name)
    assert {*valid.split(", ")} > ({*ONEDNN} if machine == "skylake" else {"SVE_256"})
    assert all(choose(machine, name) in ISAS for name in valid.split(", "))


def test_what_was_found_is_told_apart_from_what_was_chosen(choose):
    choose("sapphire_rapids", "Avx2")
    facts = describe()
    assert {*facts["Features"].split()} == {*MACHINES["sapphire_rapids"][1].split()}
    assert facts["Available"].endswith("avx512_bf16, avx512_amx (if named)")
    assert (facts["MAX_CPU_ISA"], facts["Instruction set"]) == ("Avx2", "avx2")


def test_the_docs_list_every_isa():
    page = (ROOT / "docs" / "reference" / "targets.md").read_text(encoding="utf-8")
    assert {*ISAS} <= {*re.findall(r"`(\w+)`", page)}


@pytest.mark.parametrize("name", ["sve256_i8mm", "sve512"])
def test_guarded_gathers_of_bytes_compile_for_sve(name):
    """LLVM aborts on some of these if it is left to gather them."""
    with isa.using(isa.emulated(ISAS[name])):
        program = tw.compile(tw.conv, tw.Desc((2, 5, 9, 9), "s8"), tw.Desc((19, 5, 3, 3), "u8"))
    for code in (replace(code, isa=ISAS[name]) for kernel in program.kernels for code in kernel._codes):
        assert not re.search(r"masked\.gather\.v\d+i(8|16)", code.text()) and jit.object_code(code)
