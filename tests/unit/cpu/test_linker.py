"""Linking, and what the processor is found to have."""

from dataclasses import dataclass

import llvmlite.binding as llvm
import pytest

import tilewright as tw
from tilewright.cpu.codegen import jit
from tilewright.cpu.target import host
from tilewright.cpu.target.isa import ISAS, PORTABLE


@dataclass(frozen=True)
class CallsOut(jit.Code):
    def emit(self, e):
        with e.function("kernel"):
            e.call("abort")


@pytest.mark.parametrize("isa", [PORTABLE, ISAS["neon"]], ids=["here", "arm"])
def test_a_symbol_from_outside_is_an_error(isa):
    with pytest.raises(tw.Unsupported, match="calls abort, which is not part of it"):
        jit.compiled([CallsOut(isa)])


@pytest.mark.skipif(host.ARCHITECTURE != "x86_64", reason="it is x86-64's instruction")
def test_cpuid_tells_what_llvm_finds():
    assert {name for isa in ISAS.values() if isa.architecture == "x86_64" for name in isa.features} == {
        *host.X86_FEATURES
    }
    assert host.features() == {name for name in host.X86_FEATURES if llvm.get_host_cpu_features()[name]}
