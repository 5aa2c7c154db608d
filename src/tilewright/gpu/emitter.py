"""Printing Triton source. A value is a scalar or a tile of two axes, and operators broadcast."""

import contextlib
import math
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.core.dims import Dim
from tilewright.core.dtypes import BF16, BOOL, F16, F32, F64, S32, S64, U32, U64, DType
from tilewright.gpu.code import ALIGNMENT, Address, Argument, Code, Descriptor, Facts, Number, Scalar, Schedule, Source
from tilewright.kernels.formula import Buffer
from tilewright.kernels.operators import Operators

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "rem": "%", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_SYMBOLS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_CALLS = {"abs": "abs", "fma": "fma", "select": "where", "sqrt": "sqrt", "exp2": "exp2", "quick_div": "fdiv"}
_F32_CALLS = _CALLS | {"div": "div_rn", "sqrt": "sqrt_rn"}  # Triton's plain ones are approximate in f32
_MAX_DIVISOR = 1 << 12


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{dtype.long_name}"


def signature_name(dtype: DType) -> str:
    if dtype.is_float:
        return {BF16: "bf16", F16: "fp16", F32: "fp32", F64: "fp64"}[dtype]
    return f"{'i' if dtype.kind == 'signed' else 'u'}{dtype.bits}"


class Value(Operators):
    """A pointer has the type that it points to."""

    __slots__ = ("divisor", "dtype", "e", "known", "shape", "text")

    def __init__(self, e: "Emitter", dtype: DType, text: str, shape: tuple[int, ...] = (), known: Any = None) -> None:
        self.e, self.dtype, self.text, self.shape, self.known = e, dtype, text, shape, known
        self.divisor = abs(known) if isinstance(known, int) else 1  # of a scalar integer

    def __str__(self) -> str:
        return self.text

    def constant(self, value: Any, dtype: DType) -> "Value":
        return self.e.constant(value, dtype)

    def apply(self, op: str, dtype: DType, *operands: "Value") -> "Value":
        a, *rest = operands
        if not a.dtype.is_float and (simpler := _simplified(op, dtype, *operands)) is not None:
            return simpler
        if op in ("convert", "bitcast"):
            text = f"tl.cast({a}, {type_name(dtype)}{', bitcast=True' * (op == 'bitcast')})"
        elif op == "neg":
            return a * -1.0  # Triton's own gives 0 for -0
        elif function := (_F32_CALLS if dtype is F32 else _CALLS).get(op):
            text = f"tl.{function}({', '.join(map(str, operands))})"
        else:
            text = f"{a} {_SYMBOLS.get(op) or ('/' if dtype.is_float else '//')} {rest[0]}"
        shape = shape_of(*operands)
        divisor = 1 if dtype.is_float or shape else _divisor(op, operands)
        if op in ("rem", "div") and math.gcd(divisor, _MAX_DIVISOR) > 1:  # which Triton does not see
            text = f"tl.multiple_of({text}, {math.gcd(divisor, _MAX_DIVISOR)})"
        result = self.e.pure(dtype, text, shape)
        result.divisor = divisor
        return result

    def broadcast(self, shape: tuple[int, ...]) -> "Value":
        return self if self.shape == shape else self.e.pure(self.dtype, f"tl.broadcast_to({self}, {shape})", shape)

    def fresh(self) -> "Value":
        """A copy that Triton tells from the original. It carries a variable only if a first turn makes it another."""
        return self.e.assign(self.dtype, f"tl.where(True, {self}, {self})", self.shape)

    def transposed(self) -> "Value":
        return self.e.pure(self.dtype, f"tl.trans({self})", self.shape[::-1])

    def at(self, offset: "Value") -> "Value":
        """This pointer, `offset` elements on."""
        return self if offset.known == 0 else self.e.pure(self.dtype, f"{self} + {offset}", shape_of(self, offset))

    def reduced(self, function: str, axis: int | None = None, *more: str) -> "Value":
        """Along one axis, which stays; or to a scalar."""
        if not self.shape:
            return self
        shape = () if axis is None else tuple(1 if n == axis else extent for n, extent in enumerate(self.shape))
        arguments = ", ".join([self.text, str(axis), *more, f"keep_dims={axis is not None}"])
        return self.e.pure(self.dtype, f"tl.{function}({arguments})", shape)


def shape_of(*values: Value | None) -> tuple[int, ...]:
    return np.broadcast_shapes(*(value.shape for value in values if value is not None))


def _simplified(op: str, dtype: DType, a: Value, b: Value | None = None, c: Value | None = None) -> Value | None:
    if op == "convert" and a.known is not None and a.dtype is not BOOL:
        return a.e.constant(a.known, dtype)
    if op == "select" and a.known is not None:
        return b if a.known else c
    if b is None or c is not None:
        return None
    if a.known is not None and b.known is not None and op in ("add", "sub", "mul"):
        return a.lift(getattr(int, f"__{op}__")(a.known, b.known))
    if a.known is not None and op in ("add", "mul"):
        a, b = b, a
    if (op, b.known) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1), ("div", 0), ("shl", 0), ("shr", 0)):
        return a
    return a.lift(0) if (op, b.known) in (("mul", 0), ("rem", 1), ("rem", 0)) else None


def _divisor(op: str, operands: Sequence[Value]) -> int:
    divisors = [operand.divisor for operand in operands]
    if op == "div" and operands[1].known and divisors[0] % divisors[1] == 0:
        return divisors[0] // divisors[1]
    if op in ("mul", "convert"):
        return math.prod(divisors)
    return math.gcd(*divisors[-2:]) if op in ("add", "sub", "rem", "select") else 1


class Emitter:
    def __init__(self, facts: Facts, schedule: Schedule) -> None:
        self.facts, self.schedule = facts, schedule
        self.index_type = S64 if facts.is_wide else S32
        self._lines: list[str] = []
        self._scopes: list[dict[Hashable, Value]] = [{}]
        self._arguments: dict[object, tuple[Argument, str, Value]] = {}

    def code(self, name: str, programs: Dim) -> Code:
        arguments, types, values = zip(*self._arguments.values())
        text = "\n".join([f"def {name}({', '.join(map(str, values))}):", *self._lines, ""])
        divisors = tuple(math.gcd(value.divisor, _MAX_DIVISOR) for value in values)
        return Code(Source(text, types, divisors, self.schedule.warps, self.schedule.stages), arguments, programs)

    def constant(self, value: Any, dtype: DType) -> Value:
        if not dtype.is_float:
            low, high = dtype.limits
            value = (int(value) - low) % (high - low + 1) + low
            return Value(self, dtype, f"tl.full((), {value}, {type_name(dtype)})", known=value)
        with np.errstate(over="ignore"):
            value = float(dtype.numpy.type(value))
        if math.isfinite(value) and str(value) != "-0.0":
            return Value(self, dtype, f"tl.full((), {value!r}, {type_name(dtype)})", known=value)
        is_double = dtype is F64
        bits = int.from_bytes(struct.pack(">d" if is_double else ">f", value))
        return self.constant(bits, U64 if is_double else U32).bitcast(F64 if is_double else F32).to(dtype)

    def integer(self, value: Value | Dim) -> Value:
        """In the type of indices."""
        return value.to(self.index_type) if isinstance(value, Value) else self.size(value, self.index_type)

    def size(self, dim: Dim, dtype: DType) -> Value:
        """A known one is part of the code."""
        return self.constant(dim, dtype) if isinstance(dim, int) else self.number(dim, dtype=dtype)

    def number(self, dim: Dim, grain: int = _MAX_DIVISOR, dtype: DType | None = None) -> Value:
        """A size that stays out of the code, which knows only how much of `grain` divides it."""
        dtype, divisor = dtype or self.index_type, math.gcd(self.facts.divisor_of(dim), grain)
        return self._argument(Number(dim), signature_name(dtype), dtype, divisor)

    def pointer(self, address: Address) -> Value:
        divisor = ALIGNMENT if self.facts.is_aligned(address) else 1
        return self._argument(address, "*" + signature_name(address.dtype), address.dtype, divisor)

    def scalar(self, buffer: Buffer, dtype: DType) -> Value:
        return self._argument(Scalar(buffer), signature_name(dtype), dtype)

    def descriptor(self, descriptor: Descriptor) -> Value:
        dtype = descriptor.address.dtype
        return self._argument(descriptor, f"tensordesc<{signature_name(dtype)}{list(descriptor.block_shape)}>", dtype)

    def program(self) -> Value:
        return self.integer(self.pure(S32, "tl.program_id(0)"))

    def lanes(self, count: int, axis: int) -> Value:
        shape = (1, count) if axis else (count, 1)
        return self.integer(self.pure(S32, f"tl.arange(0, {count})[{'None, :' if axis else ':, None'}]", shape))

    def pure(self, dtype: DType, text: str, shape: tuple[int, ...] = ()) -> Value:
        return self.once(text, lambda: self.assign(dtype, text, shape))

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Made here, unless this block or one around it has it already."""
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        value = self._scopes[-1][key] = make()
        return value

    def assign(self, dtype: DType, text: str, shape: tuple[int, ...] = ()) -> Value:
        value = Value(self, dtype, f"v{len(self._lines)}", shape)
        self.line(f"{value} = {text}")
        return value

    def line(self, text: str) -> None:
        self._lines.append("    " * len(self._scopes) + text)

    def _argument(self, argument: Argument, type_text: str, dtype: DType, divisor: int = 1) -> Value:
        key = type(argument), argument, type_text, divisor
        if key not in self._arguments:
            self._arguments[key] = argument, type_text, Value(self, dtype, f"a{len(self._arguments)}")
            self._arguments[key][2].divisor = divisor
        return self._arguments[key][2]

    @contextlib.contextmanager
    def loop(
        self,
        start: Value | Dim,
        stop: Value | Dim,
        step: Value | int = 1,
        carried: list[Value] | None = None,
        options: str = "",
    ) -> Iterator[Value]:
        """What the body leaves in `carried` is there at its next iteration and after it, in the same shapes."""
        start, stop, carried = self.integer(start), self.integer(stop), [] if carried is None else carried
        stride = start.lift(step)
        if None not in (start.known, stop.known, stride.known) and 0 < stop.known - start.known <= stride.known:
            yield start
            return
        carried[:] = map(self._copy, carried)
        counter = Value(self, self.index_type, f"v{len(self._lines)}")
        counter.divisor = math.gcd(start.divisor, stride.divisor)
        with self._carrying(
            f"for {counter} in tl.range({start}, {stop}, {step}{', ' * bool(options)}{options}):", carried
        ):
            yield counter

    def while_any(self, carried: list[Value]) -> contextlib.AbstractContextManager[None]:
        """A loop that goes on while the first of `carried` holds anywhere in the tile."""
        carried[:] = map(self._copy, carried)
        test = f"tl.max({carried[0]}.to(tl.int32)) != 0" if carried[0].shape else carried[0].text
        return self._carrying(f"while {test}:", carried)

    @contextlib.contextmanager
    def _carrying(self, head: str, carried: list[Value]) -> Iterator[None]:
        held = list(carried)
        with self._indented(head):
            yield
            for variable, value in zip(held, [new.broadcast(old.shape) for old, new in zip(held, carried)]):
                self.line(f"{variable} = {value}")
        carried[:] = map(self._copy, held)

    def _copy(self, value: Value) -> Value:
        return self.assign(value.dtype, value.text, value.shape)

    def when(self, condition: Value, carried: list[Value] | None = None) -> contextlib.AbstractContextManager[None]:
        carried = [] if carried is None else carried
        carried[:] = map(self._copy, carried)
        return self._carrying(f"if {condition}:", carried)

    def return_if(self, condition: Value) -> None:
        with self.when(condition):
            self.line("return")

    def barrier(self) -> None:
        """What the program's threads have read and written so far is done."""
        self.line("tl.debug_barrier()")

    @contextlib.contextmanager
    def _indented(self, head: str) -> Iterator[None]:
        self.line(head)
        self._scopes.append({})
        count = len(self._lines)
        yield
        if len(self._lines) == count:
            self.line("pass")
        self._scopes.pop()


def unravel(flat: Value, sizes: Sequence[Dim]) -> list[Value]:
    indices = []
    for size in map(flat.e.integer, sizes[:0:-1]):
        indices.append(flat % size)
        flat = flat // size
    return [flat, *indices[::-1]][: len(sizes)]
