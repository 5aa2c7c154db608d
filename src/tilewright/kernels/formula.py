"""Formulas: typed expressions of loop indices and of operands read through index maps."""

import functools
import hashlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tilewright.core.dims import Dim, Symbolic, evaluate, is_static
from tilewright.core.dtypes import BOOL, S64, DType
from tilewright.core.locks import cached_property, interning
from tilewright.kernels.operators import Operators


@dataclass(eq=False)
class Buffer:
    """Bytes that kernels name. Where they lie is decided later."""

    nbytes: Dim
    is_constant: bool = False


class Term(NamedTuple):
    """Adds `index(axis) // divisor * stride`. Divisors express blocked layouts and scales shared by groups."""

    axis: int
    divisor: int
    stride: Dim


class IndexMap(NamedTuple):
    """Where in a buffer each point of the loops lies, in elements."""

    buffer: Buffer
    offset: Dim
    terms: tuple[Term, ...]

    def stride(self, axis: int) -> Dim:
        return next((term.stride for term in self.terms if term[:2] == (axis, 1)), 0)

    def divisors(self, axis: int) -> list[int]:
        return [term.divisor for term in self.terms if term.axis == axis and term.divisor > 1]


class Expr(Operators):
    """Equal formulas are one object.

    Besides the operators there are five leaves, each with its `detail`: "const" (the value), "size" (a Dim, which
    stays out of the code), "index" (the axis), "total" (which fold) and "load" (an IndexMap; its operands are a further
    offset and the condition under which it is read at all, else it gives 0).
    """

    op: str
    operands: tuple["Expr", ...]
    detail: Any
    _known: ClassVar["weakref.WeakValueDictionary[Any, Expr]"] = weakref.WeakValueDictionary()

    def __new__(cls, op: str, dtype: DType, operands: tuple["Expr", ...] = (), detail: Any = None) -> "Expr":
        key = (op, dtype, operands, repr(detail) if op == "const" else detail)  # repr tells -0.0 from 0.0
        self = cls._known.get(key)
        if self is None:
            new = super().__new__(cls)
            new.op, new.dtype, new.operands, new.detail = op, dtype, operands, detail
            with interning:
                self = cls._known.setdefault(key, new)
        return self

    def apply(self, op: str, dtype: DType, *operands: "Expr") -> "Expr":
        return Expr(op, dtype, operands)

    def constant(self, value: Any, dtype: DType) -> "Expr":
        return size(value).to(dtype) if isinstance(value, Symbolic) else const(value, dtype)

    def plus(self, addend: Any) -> "Expr":
        return self.operands[0].fma(self.operands[1], addend) if self.op == "mul" else self + addend

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha1(repr((self.op, self.dtype, self.operands, self.detail)).encode()).hexdigest()

    def __repr__(self) -> str:
        """Short however much is shared, and different for different formulas, so that it can key the disk cache."""
        if not all("_digest" in vars(operand) for operand in self.operands):
            _ = [part._digest for part in nodes([self])]  # operands first, since a fused formula is too deep to recurse
        return f"{self.op}:{self._digest}"


def const(value: Any, dtype: DType) -> Expr:
    return Expr("const", dtype, (), float(value) if dtype.is_float else int(value))


def size(dim: Dim) -> Expr:
    return Expr("size", S64, (), dim)


def index(axis: int) -> Expr:
    return Expr("index", S64, (), axis)


def total(dtype: DType, fold: int = 0) -> Expr:
    return Expr("total", dtype, (), fold)


ZERO, ALWAYS = const(0, S64), const(True, BOOL)


def load(
    dtype: DType, buffer: Buffer, offset: Dim, terms: Iterable[Term], further: Expr = ZERO, valid: Expr = ALWAYS
) -> Expr:
    strides: dict[tuple[int, int], Dim] = {}
    for axis, divisor, stride in terms:
        strides[axis, divisor] = strides.get((axis, divisor), 0) + stride
    merged = tuple(Term(*key, strides[key]) for key in sorted(strides) if strides[key] != 0)
    return Expr("load", dtype, (further, valid), IndexMap(buffer, offset, merged))


def only_where(place: Expr, condition: Expr) -> Expr:
    further, valid = place.operands
    return Expr("load", place.dtype, (further, condition if valid is ALWAYS else valid & condition), place.detail)


def conjuncts(condition: Expr) -> list[Expr]:
    if condition.op == "and":
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if condition is ALWAYS else [condition]


class Iteration(NamedTuple):
    """One turn of a loop, as formulas of `arguments`: the values that it changes, then those that it reads."""

    arguments: tuple[Expr, ...]
    again: Expr
    results: tuple[Expr, ...]


def iterate(turn: Callable[..., Sequence[Expr]], condition: Expr, state: Sequence[Expr], *context: Expr) -> list[Expr]:
    """`while condition: condition, *state = turn(*state, *context)`, for each element by itself.

    A vector costs only the test while none of its elements meets the condition, so this suits rare, long cases too.
    """
    arguments = tuple(Expr("argument", value.dtype, (), number) for number, value in enumerate([*state, *context]))
    again, *results = turn(*arguments)
    iteration = Iteration(arguments, again, tuple(results))
    return siblings(Expr("iterate", state[0].dtype, (condition, *state, *context), (iteration, 0)))


def siblings(node: Expr) -> list[Expr]:
    """All the results of the loop that `node` is one result of."""
    iteration = node.detail[0]
    return [Expr("iterate", new.dtype, node.operands, (iteration, n)) for n, new in enumerate(iteration.results)]


def nodes(formulas: Iterable[Expr], op: str | None = None) -> list[Expr]:
    """Each part once, operands first."""
    seen: dict[Expr, None] = {}
    pending = list(formulas)[::-1]
    while pending:
        for operand in pending[-1].operands:
            if operand not in seen:
                pending.append(operand)
                break
        else:
            seen[pending.pop()] = None
    return list(seen) if op is None else [node for node in seen if node.op == op]


def rewrite(
    formulas: Sequence[Expr], change: Callable[[Expr], Expr] = lambda node: node, given: Mapping[Expr, Expr] = {}
) -> list[Expr]:
    """Replaces the parts that are `given`, and applies `change` to each of the others, after its operands."""
    done = dict(given)
    for node in nodes(formulas):
        if node not in done:
            operands = tuple(done[operand] for operand in node.operands)
            done[node] = change(node if operands == node.operands else Expr(node.op, node.dtype, operands, node.detail))
    return [done[formula] for formula in formulas]


def axes_of(formula: Expr) -> set[int]:
    """The axes along which it varies."""
    in_loads = {term.axis for node in nodes([formula], "load") for term in node.detail.terms}
    return in_loads | {node.detail for node in nodes([formula], "index")}


@dataclass(frozen=True)
class Affine:
    """An operand's index, as a sum of loop indices times factors."""

    factors: tuple[tuple[int, Dim], ...] = ()
    shift: Dim = 0

    def __add__(self, other: "Affine | Dim") -> "Affine":
        other = other if isinstance(other, Affine) else Affine((), other)
        return Affine(self.factors + other.factors, self.shift + other.shift)

    def __mul__(self, scale: Dim) -> "Affine":
        return Affine(tuple((axis, factor * scale) for axis, factor in self.factors), self.shift * scale)

    @property
    def formula(self) -> Expr:
        terms = (index(axis) if factor == 1 else index(axis) * size(factor) for axis, factor in self.factors)
        return functools.reduce(Expr.__add__, [*terms, *[size(self.shift)] * (self.shift != 0)] or [ZERO])

    def divides_by(self, divisor: int) -> bool:
        """Whether its quotient is the sum of its parts' quotients."""
        uneven = [factor for _, factor in self.factors if factor % divisor != 0]
        if len(uneven) != 1 or not is_static(*uneven, self.shift % divisor):
            return not uneven
        return 0 <= evaluate(self.shift % divisor) < evaluate(uneven[0]) and divisor % evaluate(uneven[0]) == 0


def loop(axis: int) -> Affine:
    return Affine(((axis, 1),))


def reindex(formulas: Sequence[Expr], at: Sequence[Affine | Expr]) -> list[Expr]:
    """Puts `at[axis]` for the index of each axis. A formula there makes a gather."""

    def formula(position: Affine | Expr) -> Expr:
        return position if isinstance(position, Expr) else position.formula

    def change(node: Expr) -> Expr:
        if node.op == "index":
            return formula(at[node.detail])
        if node.op != "load":
            return node
        buffer, offset, old_terms = node.detail
        further, valid = node.operands
        terms = []
        for axis, divisor, stride in old_terms:
            position = at[axis]
            if isinstance(position, Affine) and position.divides_by(divisor):
                offset += position.shift // divisor * stride
                for a, factor in position.factors:
                    whole = factor % divisor == 0
                    terms.append(
                        Term(a, 1, factor // divisor * stride) if whole else Term(a, divisor // int(factor), stride)
                    )
            else:
                further = further + formula(position) // divisor * size(stride)
        return load(node.dtype, buffer, offset, terms, further, valid)

    return rewrite(formulas, change)
