"""Choosing the instruction set."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.settings import pass_over, setting
from tilewright.cpu.target import host
from tilewright.cpu.target.targets import ISAS, ONEDNN_NAMES, PORTABLE, Isa

__all__ = ["ISAS", "PORTABLE", "Isa", "ceilings", "current", "emulated", "overrides", "runs_here", "using"]

overrides: list[Isa] = []
_WITH_AVX_VNNI = re.compile("fp16|amx|avx10")  # oneDNN's levels of AVX-512 that include it


def runs_here(record: Isa) -> bool:
    if record.architecture != host.ARCHITECTURE or not host.features().issuperset(record.features):
        return False
    return not record.is_scalable or record.vector_bits == host.system.sve_bits()


def ceilings() -> dict[str, Isa | None]:
    """The names that MAX_CPU_ISA may have on this architecture, and the best record that each allows."""
    own = {name: record for name, record in ISAS.items() if record.architecture == host.ARCHITECTURE}
    aliases = {alias: own[name] for alias, name in ONEDNN_NAMES.items() if name in own}
    return {**own, **aliases, "default": None, "all": None}


@functools.cache
def _best() -> Isa:
    records = [record for record in ISAS.values() if record.architecture == host.ARCHITECTURE]
    name = setting("MAX_CPU_ISA").lower() or "default"
    if name not in ceilings():
        pass_over("MAX_CPU_ISA", "one of " + ", ".join(sorted(ceilings())).upper())
    if ceiling := ceilings().get(name):
        features = {*ceiling.features, *["avxvnni"] * bool(_WITH_AVX_VNNI.search(name))}
        features |= {"dotprod"} if ceiling.is_scalable else set()  # NEON's lie below SVE, which does not need them
        allowed = [r for r in records if {*r.features} <= features and r.vector_bits <= ceiling.vector_bits]
    else:  # a matrix unit is used only where it is asked for by name
        allowed = [record for record in records if not record.tile_dots]
    if setting("CPU_ISA_HINTS").lower() == "prefer_ymm":
        allowed = [record for record in allowed if record.vector_bits <= 256]
    return next(record for record in reversed(allowed) if runs_here(record) and _is_permitted(record))


def _is_permitted(record: Isa) -> bool:
    return not record.tile_dots or host.system.request_tiles()


def current() -> Isa:
    return overrides[-1] if overrides else _best()


def emulated(record: Isa) -> Isa:
    """The record's vectors, tiles and layouts, on this machine's instructions. For tests."""
    here = _best()
    return replace(
        record,
        name=f"{record.name} (emulated)",
        triple=here.triple,
        features=tuple(feature for feature in here.features if feature != "sve"),
        converts=tuple(dtype for dtype in record.converts if dtype in here.converts),
        lookup=record.lookup if record.lookup == here.lookup else "",
        lookup_halves=record.lookup_halves if record.lookup_halves == here.lookup_halves else "",
        masked_bits=here.masked_bits,
        is_scalable=False,
        is_emulated=True,
    )


@contextlib.contextmanager
def using(record: Isa) -> Iterator[None]:
    """Whatever compiles inside, in any thread, compiles for `record`. For tests."""
    assert record.is_emulated or _is_permitted(record)
    overrides.append(record)
    try:
        yield
    finally:
        overrides.pop()
