"""Formulas: typed expressions of loop indices and of operands read through index maps."""

import functools
import hashlib
import inspect
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, cast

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


class Expr(Operators):
    """An operator on its operands. Subclasses are the nodes that have further fields. Equal formulas are one object."""

    op: str
    operands: tuple["Expr", ...]
    _key: tuple[Any, ...]  # its class, op, type, operands and further fields
    _field_names: ClassVar[tuple[str, ...]] = ()
    _known: ClassVar["weakref.WeakValueDictionary[object, Any]"] = weakref.WeakValueDictionary()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._field_names = tuple(dict.fromkeys([*cls._field_names, *inspect.get_annotations(cls)]))

    def __new__(cls, op: str, dtype: DType, operands: tuple["Expr", ...] = ()) -> Self:
        return cls._of_key(cls, op, dtype, operands)

    @classmethod
    def intern(cls, op: str, dtype: DType, operands: tuple["Expr", ...] = (), **fields: Hashable) -> Self:
        assert len(fields) == len(cls._field_names)
        return cls._of_key(cls, op, dtype, operands, *[fields[name] for name in cls._field_names])

    @classmethod
    def _of_key(cls, *key: Any) -> Self:
        self = cls._known.get(key)
        if self is None:
            new = object.__new__(cls)
            new._key, (new.op, new.dtype, new.operands) = key, key[1:4]
            for name, value in zip(cls._field_names, key[4:]):
                setattr(new, name, value)  # not through `vars`, which would give the collector a dict for each node
            with interning:
                self = cls._known.setdefault(key, new)
        return cast(Self, self)

    def on(self, *operands: "Expr") -> Self:
        """The same node on other operands."""
        return self._of_key(*self._key[:3], operands, *self._key[4:])

    def apply(self, op: str, dtype: DType, *operands: "Expr") -> "Expr":
        return Expr(op, dtype, operands)

    def constant(self, value: Any, dtype: DType) -> "Expr":
        return size(value).to(dtype) if isinstance(value, Symbolic) else const(value, dtype)

    def plus(self, addend: Any) -> "Expr":
        return self.operands[0].fma(self.operands[1], addend) if self.op == "mul" else self + addend

    @cached_property
    def _axes(self) -> frozenset[int]:
        parts = nodes([self])
        in_loads = (axis for place in parts if isinstance(place, Access) for axis, _, _ in place.terms)
        return frozenset([*in_loads, *(part.axis for part in parts if isinstance(part, Index))])

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha1(repr(self._key).encode()).hexdigest()

    def __repr__(self) -> str:
        """Short however much is shared, and different for different formulas, so that it can key the disk cache."""
        if not all("_digest" in vars(operand) for operand in self.operands):
            _ = [part._digest for part in nodes([self])]  # operands first, since a fused formula is too deep to recurse
        return f"{self.op}:{self._digest}"


Node = TypeVar("Node", bound=Expr)
Stride = TypeVar("Stride", covariant=True)


class Const(Expr):
    text: str  # unlike the number, it tells -0.0 from 0.0, and NaN equals itself

    @cached_property
    def value(self) -> float:
        return float(self.text) if self.dtype.is_float else int(self.text)


class Size(Expr):
    """A size, which stays out of the code."""

    dim: Dim


class Index(Expr):
    axis: int


class Accumulator(Expr):
    """The result of the kernel's reduction with this number."""

    number: int


def const(value: Any, dtype: DType) -> Expr:
    return Const.intern("const", dtype, text=repr(float(value) if dtype.is_float else int(value)))


def size(dim: Dim) -> Expr:
    return Size.intern("size", S64, dim=dim)


def index(axis: int) -> Expr:
    return Index.intern("index", S64, axis=axis)


def accumulator(dtype: DType, number: int = 0) -> Expr:
    return Accumulator.intern("accumulator", dtype, number=number)


ZERO, ALWAYS = const(0, S64), const(True, BOOL)


class Access(Expr, Generic[Stride]):
    """An element in memory. Its index map, `offset` and `terms`, says where for each point of the loops."""

    offset: Stride
    terms: tuple[tuple[int, int, Stride], ...]

    @property
    def further(self) -> Expr:
        """A computed offset on top of the index map's, which makes a gather."""
        return self.operands[0]

    @property
    def valid(self) -> Expr:
        """The condition under which it is read or written at all. Elsewhere it reads as 0."""
        return self.operands[1]

    @property
    def is_regular(self) -> bool:
        """Whether the index map says all: it is neither a gather nor masked."""
        return self.operands == (ZERO, ALWAYS)

    def stride(self, axis: int) -> Stride | int:
        for own, divisor, stride in self.terms:
            if own == axis and divisor == 1:
                return stride
        return 0

    def divisors(self, axis: int) -> list[int]:
        return [divisor for own, divisor, _ in self.terms if own == axis and divisor > 1]

    def only_where(self, condition: Expr) -> Self:
        return self.on(self.further, condition if self.valid is ALWAYS else self.valid & condition)


class Load(Access[Dim]):
    buffer: Buffer
    terms: tuple[Term, ...]


def load(
    dtype: DType, buffer: Buffer, offset: Dim, terms: Iterable[Term], further: Expr = ZERO, valid: Expr = ALWAYS
) -> Load:
    strides: dict[tuple[int, int], Dim] = {}
    for axis, divisor, stride in terms:
        key = axis, divisor
        strides[key] = strides[key] + stride if key in strides else stride
    merged = tuple([Term(*key, stride) for key, stride in sorted(strides.items()) if stride != 0])
    return Load.intern("load", dtype, (further, valid), buffer=buffer, offset=offset, terms=merged)


def conjuncts(condition: Expr) -> list[Expr]:
    if condition.op == "and":
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if condition is ALWAYS else [condition]


class Iteration(NamedTuple):
    """One turn of a loop, as formulas of `arguments`: the values that it changes, then those that it reads."""

    arguments: tuple[Expr, ...]
    again: Expr
    results: tuple[Expr, ...]


class Variable(Expr):
    """A value that an `Iteration` takes."""

    number: int


class Iterate(Expr):
    """One result of a loop. Its operands are the condition to start, and the first values of the variables."""

    iteration: Iteration
    number: int

    @classmethod
    def results(cls, iteration: Iteration, operands: tuple[Expr, ...]) -> list[Expr]:
        return [
            cls.intern("iterate", result.dtype, operands, iteration=iteration, number=number)
            for number, result in enumerate(iteration.results)
        ]


def iterate(turn: Callable[..., Sequence[Expr]], condition: Expr, state: Sequence[Expr], *context: Expr) -> list[Expr]:
    """`while condition: condition, *state = turn(*state, *context)`, for each element by itself.

    A vector costs only the test while none of its elements meets the condition, so this suits rare, long cases too.
    """
    arguments = tuple(Variable.intern("variable", x.dtype, number=n) for n, x in enumerate([*state, *context]))
    again, *results = turn(*arguments)
    return Iterate.results(Iteration(arguments, again, tuple(results)), (condition, *state, *context))


def nodes_of(kind: type[Node], *formulas: Expr) -> list[Node]:
    return [node for node in nodes(formulas) if isinstance(node, kind)]


def nodes(formulas: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Each part once, operands first. It does not look into the operands that are `known`, and leaves them out."""
    seen: dict[Expr, None] = {}
    pending = list(formulas)[::-1]
    while pending:
        for operand in pending[-1].operands:
            if operand not in seen and operand not in known:
                pending.append(operand)
                break
        else:
            seen[pending.pop()] = None
    return list(seen)


def rewrite(
    formulas: Sequence[Expr], change: Callable[[Expr], Expr] = lambda node: node, given: Mapping[Expr, Expr] = {}
) -> list[Expr]:
    """Replaces the parts that are `given`, and applies `change` to each of the others, after its operands."""
    return rewrite_further(formulas, change, dict(given))


def rewrite_further(formulas: Sequence[Expr], change: Callable[[Expr], Expr], done: dict[Expr, Expr]) -> list[Expr]:
    """`done` has what earlier calls made of each part, and gets the new ones."""
    for node in nodes(formulas, done):
        if node not in done:
            operands = node.operands and tuple([done[operand] for operand in node.operands])
            done[node] = change(node if operands == node.operands else node.on(*operands))
    return [done[formula] for formula in formulas]


def masked(formula: Expr, condition: Expr, which: Callable[[Load], bool] = lambda _: True) -> Expr:
    """With loads that are made only under `condition`."""
    return rewrite([formula], lambda x: x.only_where(condition) if isinstance(x, Load) and which(x) else x)[0]


def axes_of(formula: Expr) -> frozenset[int]:
    """The axes along which it varies."""
    return formula._axes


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


@functools.cache
def loop(axis: int) -> Affine:
    return Affine(((axis, 1),))


def is_identity(at: Sequence[Affine | Expr]) -> bool:
    return all(position is loop(axis) for axis, position in enumerate(at))


def reindex(formulas: Sequence[Expr], at: Sequence[Affine | Expr]) -> list[Expr]:
    """Puts `at[axis]` for the index of each axis. A formula there makes a gather."""

    def formula(position: Affine | Expr) -> Expr:
        return position if isinstance(position, Expr) else position.formula

    def change(node: Expr) -> Expr:
        if isinstance(node, Index):
            return formula(at[node.axis])
        if not isinstance(node, Load):
            return node
        offset, further, terms = node.offset, node.further, []
        for axis, divisor, stride in node.terms:
            position = at[axis]
            if isinstance(position, Affine) and divisor == 1:
                offset += position.shift * stride
                terms += [Term(a, 1, factor * stride) for a, factor in position.factors]
            elif isinstance(position, Affine) and position.divides_by(divisor):
                offset += position.shift // divisor * stride
                for a, factor in position.factors:
                    whole = factor % divisor == 0
                    terms.append(
                        Term(a, 1, factor // divisor * stride) if whole else Term(a, divisor // int(factor), stride)
                    )
            else:
                further = further + formula(position) // divisor * size(stride)
        return load(node.dtype, node.buffer, offset, terms, further, node.valid)

    return list(formulas) if is_identity(at) else rewrite(formulas, change)
