"""Choosing the instruction set."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.settings import ignore_invalid, setting
from tilewright.cpu.target import host
from tilewright.cpu.target.targets import ISAS, ONEDNN_NAMES, PORTABLE, Isa
from tilewright.engine.machine import overrides

__all__ = ["ISAS", "ONEDNN_NAMES", "PORTABLE", "Isa", "ceilings", "current", "emulated", "runs_here", "using"]

_WITH_AVX_VNNI = re.compile("fp16|amx|avx10")  # oneDNN's levels of AVX-512 that include it


def runs_here(isa: Isa) -> bool:
    if isa.architecture != host.ARCHITECTURE or not host.features().issuperset(isa.features):
        return False
    return not isa.is_scalable or isa.vector_bits == host.system.sve_bits()


def ceilings() -> dict[str, Isa | None]:
    """The names that MAX_CPU_ISA may have on this architecture, and the best instruction set that each allows."""
    own = {name: isa for name, isa in ISAS.items() if isa.architecture == host.ARCHITECTURE}
    aliases = {alias: own[name] for alias, name in ONEDNN_NAMES.items() if name in own}
    return {**own, **aliases, "default": None, "all": None}


@functools.cache
def _best() -> Isa:
    isas = [isa for isa in ISAS.values() if isa.architecture == host.ARCHITECTURE]
    name = setting("MAX_CPU_ISA").lower() or "default"
    if name not in ceilings():
        ignore_invalid("MAX_CPU_ISA", "one of " + ", ".join(sorted(ceilings())).upper())
    if ceiling := ceilings().get(name):
        features = {*ceiling.features, *["avxvnni"] * bool(_WITH_AVX_VNNI.search(name))}
        features |= {"dotprod"} if ceiling.is_scalable else set()  # NEON's lie below SVE, which does not need them
        allowed = [isa for isa in isas if {*isa.features} <= features and isa.vector_bits <= ceiling.vector_bits]
    else:  # a matrix unit is used only where it is asked for by name
        allowed = [isa for isa in isas if not isa.tile_dots]
    if setting("CPU_ISA_HINTS").lower() == "prefer_ymm":
        allowed = [isa for isa in allowed if isa.vector_bits <= 256]
    return next(isa for isa in reversed(allowed) if runs_here(isa) and _is_permitted(isa))


def _is_permitted(isa: Isa) -> bool:
    return not isa.tile_dots or host.system.request_tiles()


def current() -> Isa:
    return overrides[-1] if overrides else _best()


def emulated(isa: Isa) -> Isa:
    """Its vectors, tiles and layouts, on this machine's instructions. For tests."""
    here = _best()
    return replace(
        isa,
        name=f"{isa.name} (emulated)",
        triple=here.triple,
        features=tuple(feature for feature in here.features if feature != "sve"),
        converts=tuple(dtype for dtype in isa.converts if dtype in here.converts),
        flushes=tuple(dtype for dtype in isa.flushes if dtype in here.flushes),
        lookup=isa.lookup if isa.lookup == here.lookup else "",
        lookup_halves=isa.lookup_halves if isa.lookup_halves == here.lookup_halves else "",
        masked_bits=here.masked_bits,
        is_scalable=False,
        is_emulated=True,
    )


@contextlib.contextmanager
def using(isa: Isa) -> Iterator[None]:
    """Whatever compiles inside, in any thread, compiles for `isa`. For tests."""
    assert isa.is_emulated or _is_permitted(isa)
    overrides.append(isa)
    try:
        yield
    finally:
        overrides.pop()
