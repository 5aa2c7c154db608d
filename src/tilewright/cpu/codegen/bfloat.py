"""Rounding to bf16 with the instruction that flushes subnormals to zero, and that keeps a NaN's payload."""

import functools
import operator

from tilewright.core.dtypes import BF16, BOOL, S32, U16
from tilewright.cpu.codegen.value import Value, type_name
from tilewright.kernels.conversion import bfloat_bits, with_usual_nan

_NAN_OR_SUBNORMAL = 0b1010_0001  # as `Isa.classify` numbers the classes of floats


def to_bfloat(singles: list[Value]) -> list[Value]:
    """Where the ISA keeps subnormals, one test of all the vectors sends the rare ones the long way."""
    e, lanes = singles[0].emitter, singles[0].lanes
    found = [e.pure(BF16, lanes, f"fptrunc {x} to {type_name(BF16, lanes)}", x) for x in singles]
    if BF16 in e.isa.converts:
        return found
    found = [value.bitcast(U16) for value in found]
    name, classes = e.isa.classify, e.constant(_NAN_OR_SUBNORMAL, S32)
    is_rare = functools.reduce(operator.or_, (e.intrinsic(name, BOOL, lanes, x, classes) for x in singles))
    with e.when(is_rare.any(), found):
        found[:] = (bfloat_bits(with_usual_nan(e.opaque(x))) for x in singles)
    return found
