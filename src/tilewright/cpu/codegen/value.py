"""Values in emitted code. LLVM runs no optimisation pass, so index arithmetic is folded here, as it is written."""

import functools
import math
import operator
import struct
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.core.dtypes import BF16, BOOL, F16, F32, F64, S64, U16, U32, U64, DType
from tilewright.kernels.conversion import bfloat_bits, half_from_bits, small_float_bits
from tilewright.kernels.operators import Operators

if TYPE_CHECKING:
    from tilewright.cpu.codegen.emitter import Emitter

POINTER = DType("pointer", "pointer", 64)

_SCALARS = {BF16: "bfloat", F32: "float", F64: "double", BOOL: "i1", POINTER: "ptr"}  # f16 travels as its bits
_FLOAT_OPS = {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "fma": "fmuladd"}
_INTEGER_OPS = {"div": "udiv", "rem": "urem", "eq": "icmp eq", "ne": "icmp ne"}
_SIGNED_OPS = {"shr": ("lshr", "ashr"), "lt": ("icmp ult", "icmp slt"), "le": ("icmp ule", "icmp sle")}
_FOLDS = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "lt", "le", "eq", "ne", "xor")},
    "div": operator.floordiv,
    "rem": operator.mod,
    "shl": operator.lshift,
    "and": operator.and_,
    "or": operator.or_,
}


@functools.cache
def type_name(dtype: DType, lanes: int = 0) -> str:
    scalar = _SCALARS.get(dtype) or f"i{dtype.bits}"
    return f"<{lanes} x {scalar}>" if lanes else scalar


@functools.cache
def mangled(dtype: DType, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    return (f"v{lanes}" if lanes else "") + (str(dtype) if dtype in (BF16, F32, F64) else type_name(dtype))


def literal(value: Any, dtype: DType) -> str:
    if dtype is POINTER:
        return "null"
    if dtype not in (F32, F64):
        return str(int(value))
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", dtype.numpy.type(value)).hex()


class Value(Operators):
    """A scalar (`lanes` is 0) or a vector. Scalars are broadcast where they meet vectors.

    An index or pointer is kept as `base + addend`, so that the constant ends up in an instruction's displacement.
    """

    __slots__ = ("_multiple", "addend", "base", "depth", "dtype", "emitter", "known", "lanes", "text")

    def __init__(self, emitter: "Emitter", dtype: DType, lanes: int, text: str, depth: int, known: Any = None) -> None:
        self.emitter, self.dtype, self.lanes, self.text = emitter, dtype, lanes, text
        self.depth = depth  # of the scope that defines it
        self.known = known  # its value, if it is a constant
        self.base: Value = self
        self.addend, self._multiple = 0, 1

    @property
    def multiple(self) -> int:
        """A number that is known to divide it. `Emitter.assume_multiple` states one."""
        return math.gcd(self.base._multiple, self.addend) if self.known is None else int(self.known)

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def constant(self, value: Any, dtype: DType) -> "Value":
        return self.emitter.constant(value, dtype)

    def divisible_by(self, divisor: int) -> bool:
        return self.multiple % divisor == 0

    def at(self, offset: "Value | int") -> "Value":
        """This pointer, `offset` bytes on."""
        if isinstance(offset, Value) and offset.known is None:
            moved = self.emitter.pure(
                POINTER, max(self.lanes, offset.lanes), f"getelementptr i8, {self.base}, {offset.base}", self, offset
            )
            return moved._plus(self.addend + offset.addend)
        return self.base._plus(self.addend + (offset.known if isinstance(offset, Value) else offset))

    def splat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        if self.known is not None:
            return self.emitter.constant(self.known, self.dtype, lanes)
        text = f"insertelement {type_name(self.dtype, 1)} poison, {self}, i32 0"
        return self.emitter.pure(self.dtype, 1, text, self).shuffle([0] * lanes)

    def shuffle(self, picks: list[int], other: "Value | None" = None) -> "Value":
        """Lanes of `self` and then of `other`."""
        other = self if other is None else other
        text = f"shufflevector {self}, {other}, {_mask(*picks)}"
        return self.emitter.pure(self.dtype, len(picks), text, self, other)

    def lane(self, number: int) -> "Value":
        return self.emitter.pure(self.dtype, 0, f"extractelement {self}, i32 {number}", self) if self.lanes else self

    def any(self) -> "Value":
        return self._across("or")

    def all(self) -> "Value":
        return self._across("and")

    def _across(self, op: str) -> "Value":
        return self.emitter.intrinsic(f"llvm.vector.reduce.{op}.v{self.lanes}i1", BOOL, 0, self) if self.lanes else self

    def reinterpret(self, dtype: DType, lanes: int) -> "Value":
        return self.emitter.pure(dtype, lanes, f"bitcast {self} to {type_name(dtype, lanes)}", self)

    def apply(self, op: str, dtype: DType, *operands: "Value") -> "Value":
        if (simpler := _simplified(op, dtype, *operands)) is not None:
            return simpler
        lanes = max([operand.lanes for operand in operands])
        operands = tuple([operand.splat(lanes) for operand in operands]) if lanes else operands
        a = operands[0]
        if op == "convert":
            return a._converted(dtype)
        if op == "bitcast":
            return a.reinterpret(dtype, lanes)
        if op in _INTRINSICS:
            return self.emitter.intrinsic(f"llvm.{_INTRINSICS[op]}.{mangled(dtype, lanes)}", dtype, lanes, *operands)
        if op == "select":
            text = "select " + ", ".join(map(str, operands))
        else:
            text = f"{_instruction(op, a.dtype)} {a.type} " + ", ".join([operand.text for operand in operands])
        may_trap = op in ("div", "rem") and not dtype.is_float and operands[1].known is None
        return self.emitter.pure(dtype, lanes, text, *operands, guarded=may_trap)

    def _copy(self, multiple: int = 1) -> "Value":
        """The emitter shares values between all who compute them, so what only some of them know goes on a copy."""
        copy = Value(self.emitter, self.dtype, self.lanes, self.text, self.depth)
        copy._multiple = multiple
        return copy

    def _plus(self, addend: int) -> "Value":
        if addend == 0:
            return self
        text = f"getelementptr i8, {self}, i64 {addend}" if self.dtype is POINTER else f"add {self}, {addend}"
        result = self.emitter.pure(self.dtype, self.lanes, text, self)._copy()
        result.base, result.addend = self, addend
        return result

    def _converted(self, dtype: DType) -> "Value":
        source, emitter = self.dtype, self.emitter
        if F16 in (source, dtype):
            return self._from_half().to(dtype) if source is F16 else self.to(F32)._to_half()
        if dtype is BF16 and BF16 not in emitter.isa.converts:
            return bfloat_bits(self)
        signed = source.kind == "signed"
        if source is POINTER or dtype is POINTER:
            cast = "ptrtoint" if source is POINTER else "inttoptr"
        elif source.is_float:
            cast = "fptosi" if not dtype.is_float else "fpext" if dtype is F64 else "fptrunc"
        elif dtype.is_float:
            cast = "sitofp" if signed else "uitofp"
        elif source is BOOL or source.bits < dtype.bits:
            cast = "sext" if signed else "zext"
        else:
            cast = "trunc" if source.bits > dtype.bits else "bitcast"
        return emitter.pure(dtype, self.lanes, f"{cast} {self} to {type_name(dtype, self.lanes)}", self)

    def _from_half(self) -> "Value":
        if F16 not in self.emitter.isa.converts:
            return half_from_bits(self.bitcast(U16))
        half = f"<{self.lanes} x half>" if self.lanes else "half"
        bits = self.emitter.pure(F16, self.lanes, f"bitcast {self} to {half}", self)
        return self.emitter.pure(F32, self.lanes, f"fpext {half} {bits.text} to {type_name(F32, self.lanes)}", self)

    def _to_half(self) -> "Value":
        if F16 not in self.emitter.isa.converts:
            return small_float_bits(self, F16).to(U16).bitcast(F16)
        half = f"<{self.lanes} x half>" if self.lanes else "half"
        rounded = self.emitter.pure(F16, self.lanes, f"fptrunc {self} to {half}", self)
        return self.emitter.pure(F16, self.lanes, f"bitcast {half} {rounded.text} to {rounded.type}", self)


class Scalable(Value):
    """A vector whose `lanes` are those in each 128 bits of it."""

    @property
    def type(self) -> str:
        return f"<vscale x {self.lanes} x {type_name(self.dtype)}>"


def unravel(flat: Value, sizes: list[Value]) -> list[Value]:
    indices = []
    for size in sizes[:0:-1]:
        indices.append(flat % size)
        flat = flat // size
    return [flat, *indices[::-1]][: len(sizes)]


@functools.lru_cache(256)
def _mask(*picks: int) -> str:
    return f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"


def _instruction(op: str, operands: DType) -> str:
    if operands.is_float:
        return _FLOAT_OPS.get(op, "f" + op)
    return _SIGNED_OPS[op][operands.kind == "signed"] if op in _SIGNED_OPS else _INTEGER_OPS.get(op, op)


def _simplified(op: str, dtype: DType, a: Value, b: Value | None = None, c: Value | None = None) -> Value | None:
    if op == "select" and a.known is not None:
        return b if a.known else c
    if a.known is not None and not a.lanes and a.dtype in (S64, U32) and 0 <= a.known < 1 << 31:
        if op == "convert" and dtype in (U32, U64):
            return a.constant(a.known, dtype)
        if (op, dtype) == ("bitcast", F32) and a.known < 0x7F800000:
            return a.constant(float(np.uint32(a.known).view(np.float32)), F32)
    if b is None or c is not None or a.dtype.is_float:
        return None
    if a.known is not None and b.known is not None and op in _FOLDS and a.dtype in (S64, BOOL):
        if b.known == 0 and op in ("div", "rem"):  # in code that never runs
            return a
        return a.emitter.constant(_FOLDS[op](a.known, b.known), dtype, max(a.lanes, b.lanes))
    if a.known is not None and op in ("add", "mul", "and"):
        a, b = b, a
    if (op, b.known) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1), ("shl", 0), ("shr", 0)):
        return a
    if (op, b.known) in (("mul", 0), ("and", 0), ("rem", 1)):
        return a.lift(0)
    if dtype is BOOL and op == "and" and b.known is not None:
        return a if b.known else b
    return _simplified_index(op, a, b) if dtype is S64 and not a.lanes and not b.lanes else None


def _simplified_index(op: str, a: Value, b: Value) -> Value | None:
    emitter = a.emitter
    if b.known is None:
        if op != "add":
            return None
        result = emitter.pure(S64, 0, f"add {a.base}, {b.base.text}", a, b)
        return result._copy(math.gcd(a.base.multiple, b.base.multiple))._plus(a.addend + b.addend)
    known: int = b.known
    if known == 0:  # a division by the size of an empty axis, which never runs
        return a
    if op in ("add", "sub"):
        return a.base._plus(a.addend + (known if op == "add" else -known))
    if op == "mul":
        result = emitter.pure(S64, 0, f"mul {a.base}, {known}", a)
        return result._copy(a.base.multiple * known if known > 0 else 1)._plus(a.addend * known)
    if op == "rem" and a.base.multiple % known == 0:
        return a.lift(a.addend % known)
    if op == "div" and a.addend > 0 and a.base.multiple > 1:  # such a base is a loop index, so it is not negative
        if a.base.multiple % known == 0:
            return a.base // known + a.addend // known
        if known % a.base.multiple == 0 and a.addend < a.base.multiple:
            return a.base // known
    return None
