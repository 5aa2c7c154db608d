"""Proving that the scores are -inf beyond a diagonal, so that the kernel can skip those keys."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from tilewright.compiler.passes.graph.attention.builder import Builder
from tilewright.core.dims import Dim, Shape, product
from tilewright.core.dtypes import BF16, BOOL, F16, F32, F64, S32, S64
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.elementwise.eltwise import Binary, Eltwise, Select
from tilewright.primitives.elementwise.iota import Iota
from tilewright.primitives.elementwise.reorder import Reorder, Size
from tilewright.primitives.movement.indexing import Span
from tilewright.primitives.movement.views import Reshape, Slice, Transpose, ViewOperation

MAX_CLUES = 256
MAX_TERMS = 32
# For each comparison: the sign of a - b where it holds, and the least size of that difference.
_ORDERS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}
_BOTH = {"true": ("min", "mul"), "false": ("max",)}  # the operations that give this only where both operands are so


class _Place(NamedTuple):
    """Where the index of a query or a key stands in a value: on `axis`, counted from the end, plus `shift`."""

    axis: int | None
    shift: Dim = 0


class _Clue(NamedTuple):
    """A score is above -inf only where `value` is `seen_if`."""

    value: Operand
    places: tuple[_Place, ...]  # of the query and the key
    seen_if: Literal["true", "false", "finite"]
    undo: tuple[Value, Operand] | None = None  # if it does nothing else: the masked value, and that without the mask
    fill: Value | None = None  # all this holds only if that is -inf


class Diagonal(NamedTuple):
    """Query i sees no key beyond i + shift + the sum of the terms, each times its sign."""

    shift: Dim
    terms: list[tuple[int, Value]]
    undo: tuple[Value, Operand] | None
    fill: Value | None

    def fields(self, builder: Builder, scores: Shape) -> dict[str, Any]:
        """Of the ops."""
        queries, keys = scores[-2:]
        if not self.terms and self.fill is None and self.shift in (0, keys - queries):
            return {"causal": "top_left" if self.shift == 0 else "bottom_right"}
        reach = builder.scalar(self.shift)
        for sign, term in self.terms:
            reach = builder.binary(reach, builder.shaped(term, ()), "add" if sign > 0 else "sub", S64)
        if self.fill is not None:
            hides = builder.binary(builder.shaped(self.fill, ()), builder.scalar(-math.inf), "eq", BOOL)
            reach = builder.add(Select(hides, reach, builder.scalar(keys)), S64)
        return {"causal": "top_left", "reach": reach}


def diagonal(builder: Builder, score: Value) -> Diagonal | None:
    clues = [_Clue(score, (_Place(-2), _Place(-1)), "finite")]
    for clue in clues:
        if not isinstance(value := clue.value, Value) or len(clues) > MAX_CLUES:
            continue
        clue = clue._replace(places=_within(value, clue.places))
        if any(place.axis is None for place in clue.places):
            continue
        operation = _operation(builder, value)
        if value in builder.editor.graph.constants:
            found = _of_constant(np.asarray(builder.editor.graph.constants[value]), clue)
        elif isinstance(operation, Binary) and operation.algorithm in _ORDERS and clue.seen_if != "finite":
            found = _of_comparison(builder, operation, clue)
        elif isinstance(operation, ViewOperation):
            found, places = None, _in_source(operation, value, clue.places)
            clues += [clue._replace(value=operation.src, places=places)] if places else []
        else:
            found, follow = None, _infinities if clue.seen_if == "finite" else _conditions
            clues += follow(builder, operation, value, clue)
        if found:
            return found
    return None


def _operation(builder: Builder, value: Value) -> Operation | None:
    node = builder.producer(value)
    return node.operation if node and node.operation.is_bare else None


def _infinities(builder: Builder, operation: Operation | None, value: Value, clue: _Clue) -> Iterator[_Clue]:
    if value.dtype not in (F64, F32, BF16, F16):
        return
    match operation:
        case Select(condition, a, b):
            for kept, fill, seen_if in ((a, b, "true"), (b, a, "false")):
                number = builder.number(fill)
                on_condition = clue._replace(value=condition, seen_if=seen_if)  # type: ignore[arg-type]
                if number == -math.inf:
                    yield on_condition._replace(undo=clue.undo if builder.number(kept) == 0 else (value, kept))
                    yield clue._replace(value=kept, undo=None)
                elif number is None and builder.is_fixed_scalar(fill) and fill.dtype.is_float:
                    yield on_condition._replace(undo=None, fill=fill)
        case Binary(a, b, "add"):
            yield clue._replace(value=b, undo=(value, a))
            yield clue._replace(value=a, undo=(value, b))
        case Binary(a, _, "sub"):
            yield clue._replace(value=a, undo=None)
        case Binary(a, b, "mul"):
            yield from (clue._replace(value=x) for x, y in ((a, b), (b, a)) if _is_positive(builder.number(y)))
        case Eltwise(src, "linear", alpha, beta) if _is_positive(alpha) and beta == 0:
            yield clue._replace(value=src)
        case Reorder(src):
            yield clue._replace(value=src)


def _is_positive(number: float | None) -> bool:
    return number is not None and 1e-37 < number < 1e37  # in f32 too


def _conditions(builder: Builder, operation: Operation | None, value: Value, clue: _Clue) -> Iterator[_Clue]:
    match operation:
        case Reorder(Value() as src) if src.dtype is BOOL or (value.dtype is BOOL and not src.dtype.is_float):
            yield clue._replace(value=src)
        case Binary(Value() as a, Value() as b, name) if a.dtype is b.dtype is BOOL and name in _BOTH[clue.seen_if]:
            yield from (clue._replace(value=x, undo=None) for x in (a, b))
        case Binary(a, b, "ne") if builder.number(b) == 0:
            yield clue._replace(value=a)
        case Binary(a, b, "eq") if builder.number(b) == 0:
            yield clue._replace(value=a, seen_if="false" if clue.seen_if == "true" else "true")


def _of_constant(data: Any, clue: _Clue) -> Diagonal | None:
    query, key = clue.places
    data = np.moveaxis(data, (query.axis, key.axis), (-2, -1))  # type: ignore[arg-type]
    queries, keys = data.shape[-2:]
    seen = data != -math.inf if clue.seen_if == "finite" else (data != 0) == (clue.seen_if == "true")
    rows, anywhere = np.arange(queries), seen.reshape(-1, queries, keys).any(0)
    last = np.where(anywhere.any(-1), keys - 1 - anywhere[:, ::-1].argmax(-1), -1)
    shift = int((last - rows)[last >= 0].max(initial=-queries))
    if shift >= keys - 1:
        return None
    is_exact = (seen.sum(-1) == (rows + shift + 1).clip(0, keys)).all()
    is_exact &= clue.seen_if != "finite" or ((data == 0) == seen).all()
    return Diagonal(shift + query.shift - key.shift, [], clue.undo if is_exact else None, clue.fill)


def _of_comparison(builder: Builder, operation: Binary, clue: _Clue) -> Diagonal | None:
    """Of sums of indices and scalars, where it comes to `query - key + the rest >= 0`."""
    sign, least = _ORDERS[operation.algorithm]
    if clue.seen_if == "false":
        sign, least = -sign, 1 - least
    shift: Dim = -least
    factors, scalars = [0, 0], []
    terms = [(sign, operation.a, clue.places), (-sign, operation.b, clue.places)]
    for sign, value, places in terms:
        if not isinstance(value, Value) or value.dtype not in (S32, S64) or len(terms) > MAX_TERMS:
            return None
        places, source = _within(value, places), _operation(builder, value)
        if (number := builder.number(value)) is not None:
            if abs(number) > S32.limits[1] // 2:  # a sum with it may wrap or saturate
                return None
            shift += sign * int(number)
        elif isinstance(source, Size):
            shift += sign * source.dim
        elif builder.is_fixed_scalar(value):
            scalars.append((sign, value))
        elif isinstance(source, Binary) and source.algorithm in ("add", "sub"):
            terms += [(sign, source.a, places), (sign if source.algorithm == "add" else -sign, source.b, places)]
        elif isinstance(source, Reorder):
            terms.append((sign, source.src, places))
        elif isinstance(source, ViewOperation) and (inner := _in_source(source, value, places)):
            terms.append((sign, source.src, inner))
        elif (count := _count(builder, value, source)) and count[0] in (axes := [place.axis for place in places]):
            factors[axes.index(count[0])] += sign
            shift += sign * (count[1] + places[axes.index(count[0])].shift)
        else:
            return None
    return Diagonal(shift, scalars, clue.undo, clue.fill) if factors == [1, -1] else None


def _count(builder: Builder, value: Value, operation: Operation | None) -> tuple[int, int] | None:
    """If it only counts along an axis: which, and from what number."""
    if isinstance(operation, Iota):
        return operation.axis - len(value.shape), 0
    axes = [axis for axis in range(-len(value.shape), 0) if value.shape[axis] != 1]
    if value not in builder.editor.graph.constants or len(axes) != 1:
        return None
    numbers = np.asarray(builder.editor.graph.constants[value]).ravel()
    return (axes[0], int(numbers[0])) if (np.diff(numbers) == 1).all() else None


def _within(value: Value, places: tuple[_Place, ...]) -> tuple[_Place, ...]:
    """Of an operand that is broadcast."""
    own = [axis for axis in range(-len(value.shape), 0) if value.shape[axis] != 1]
    return tuple(place if place.axis in own else _Place(None) for place in places)


def _in_source(view: ViewOperation, value: Value, places: tuple[_Place, ...]) -> tuple[_Place, ...] | None:
    shape = view.src.shape
    sources: dict[int | None, _Place] = {None: _Place(None)}
    if isinstance(view, Transpose):
        sources |= {axis - len(shape): _Place(source - len(shape)) for axis, source in enumerate(view.axes)}
    elif isinstance(view, Reshape):
        runs = {(shape[axis], product(shape[axis:])): _Place(axis) for axis in range(-len(shape), 0)}
        for axis in range(-len(value.shape), 0):
            if source := runs.get((value.shape[axis], product(value.shape[axis:]))):
                sources[axis] = source
    elif isinstance(view, Slice):
        axis = inner = 0
        for entry in reversed(view.index):
            axis, inner = axis - isinstance(entry, Span | None), inner - (entry is not None)
            if isinstance(entry, Span) and entry.step == 1:
                sources[axis] = _Place(inner, entry.start)
    if any(place.axis not in sources for place in places):
        return None
    return tuple(_Place(sources[axis].axis, sources[axis].shift + shift) for axis, shift in places)
