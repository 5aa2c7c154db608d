"""`x[index]` and `x[index] = values`, where the index has arrays, masks or traced integers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.tracing import arithmetic
from tilewright.compiler.tracing.traced import Traced
from tilewright.core.clamps import unclamped
from tilewright.core.devices import HOST
from tilewright.core.dims import Symbolic, is_integer
from tilewright.core.dtypes import BOOL
from tilewright.core.errors import invalid
from tilewright.core.tree import leaves
from tilewright.ops.numpy.operands import array, cast, recorded, traced, type_of
from tilewright.ops.tracing import current_trace
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.movement.advanced import Index, IndexPut, PutMask, ViewAt
from tilewright.primitives.movement.indexing import Inside

_ALL = slice(None)


class Picked(NamedTuple):
    """The operands of an `Index`."""

    src: Any
    indices: tuple[Any, ...]
    axes: tuple[int | None, ...]

    def read(self) -> Any:
        return recorded(Index(*self), type_of(self.src))

    def write(self, updates: Any, algorithm: str = "set") -> None:
        if algorithm == "set":
            updates = _assigned(updates, self.src, self.indices[0].ndim)
        _in_place(IndexPut(*self, updates, algorithm), self.src)

    def updated(self, updates: Any, algorithm: str = "set") -> Any:
        """A copy of `src` that has been written to."""
        return recorded(IndexPut(*self, updates, algorithm), type_of(self.src))


class Parsed(NamedTuple):
    """An index, once its slices, integers and Nones have been applied."""

    view: Any
    arrays: dict[int, Any]  # indices and traced masks, by the first axis of `view` that each is for
    place: int  # how many of the other axes come before theirs in the result

    def picked(self) -> Picked:
        given: dict[int, Any] = {}
        for axis, entry in self.arrays.items():
            given |= enumerate(_nonzero(entry) if type_of(entry) is BOOL else [entry], axis)
        others, depth = self.view.ndim - len(given), max(each.ndim for each in given.values())
        kept = iter([*range(self.place), *range(self.place + depth, others + depth)])
        indices = (_padded(each, self.place + depth - each.ndim, others - self.place) for each in given.values())
        return Picked(
            self.view, tuple(indices), tuple(None if n in given else next(kept) for n in range(self.view.ndim))
        )


def read(x: Any, index: tuple[Any, ...]) -> Any:
    parsed = parse(x, index)
    are_integers = all(not each.ndim for each in parsed.arrays.values())
    if not are_integers or (parsed.view.ndim == len(parsed.arrays) and not any(entry is ... for entry in index)):
        return parsed.picked().read()
    held = {axis: each.copy() for axis, each in parsed.arrays.items()}  # a later `i += 1` does not move the view
    return recorded(ViewAt(*parsed._replace(arrays=held).picked()), type_of(x))


def write(x: Any, index: tuple[Any, ...], values: Any) -> None:
    view, arrays, place = parsed = parse(x, index)
    (first, mask), *others = arrays.items()
    if not others and type_of(mask) is BOOL:
        rank = view.ndim - mask.ndim + 1
        values = _assigned(values, view, rank)
        values = _padded(values, rank - values.ndim, 0)
        if values.shape[place] == 1:  # then it does not matter how many the mask picks
            values = values[(*[_ALL] * place, 0, ...)][(*[_ALL] * first, *[None] * mask.ndim, ...)]
            write_where(view, _padded(mask, 0, view.ndim - first - mask.ndim), values)
            return
    parsed.picked().write(values)


def write_where(x: Any, mask: Any, values: Any) -> None:
    """`mask` and `values` broadcast to `x`."""
    _in_place(PutMask(x, mask, _assigned(values, x, x.ndim)), x)


def parse(x: Any, index: Sequence[Any]) -> Parsed:
    entries, ask = [*map(_entry, index)], Checker("index", x._tracing("index").graph.requirements)
    spare = x.ndim - sum(map(_width, entries))
    if spare < 0 or (has_dots := sum(entry is ... for entry in entries)) > 1:
        raise ask.error("index", f"at most {x.ndim} indices and one ellipsis", index)
    basic: list[Any] = []
    arrays: dict[int, Any] = {}
    places: dict[int, int] = {}  # of each advanced entry: the axes before it that remain. An integer counts as one.
    axis = kept = 0
    for number, entry in enumerate(entries):
        if _is_array(entry):
            width = max(_width(entry), 1)
            basic += [_ALL] * width if _width(entry) else [None]  # True and False are masks of a new axis
            arrays[axis], axis = entry if _width(entry) else entry[None], axis + width
        else:
            basic.append(entry)
        if _is_array(entry) or isinstance(entry, int | Symbolic):
            places[number] = kept
        else:
            axis, kept = (count + (spare if entry is ... else 1) for count in (axis, kept))
    view = x if all(entry is ... or entry is _ALL for entry in basic) else x[(*basic, *[...] * (not has_dots))]

    found: dict[int, Any] = {}
    for axis, entry in arrays.items():
        if entry.dtype == bool:
            covered = view.shape[axis : axis + entry.ndim]
            ask.shape("mask", entry.shape, covered, f"the shape of the axes that it indexes, {covered}")
        is_constant_mask = entry.dtype == bool and isinstance(entry, np.ndarray)  # so the result has a fixed size
        found |= enumerate(map(array, entry.nonzero() if is_constant_mask else [entry]), axis)
    are_neighbours = bool(places) and max(places) - min(places) == len(places) - 1
    return Parsed(view, found, places[min(places)] if are_neighbours else 0)


def integers(indices: Any, where: str) -> Any:
    """Indices of any integer type, or a mask: traced, or else a NumPy array."""
    is_traced = any(isinstance(leaf, Traced | Symbolic) for leaf in leaves(indices).values())
    if is_traced or str(getattr(indices, "device", HOST)) != HOST:
        given = traced(indices, where)
        is_whole = not type_of(given).is_float
    else:
        try:
            given = np.asarray(indices)
        except ValueError:  # ragged
            raise invalid(f"{where}: indices", "an array", indices) from None
        is_whole = np.can_cast(given.dtype, np.int64, "same_kind") or (isinstance(indices, Sequence) and not given.size)
        given = given.astype(np.int64) if is_whole and given.dtype != bool else given
    if not is_whole:
        raise invalid(f"{where}: indices", "integers or booleans", given.dtype)
    return given


def _entry(given: Any) -> Any:
    if isinstance(given, slice):
        return _ALL if given.start is given.stop is given.step is None else given
    if given is None or given is ... or isinstance(given, Inside | Symbolic):
        return given
    entry = integers(given, "index")
    return int(entry) if isinstance(entry, np.ndarray) and is_integer(entry) else entry


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Traced | np.ndarray)


def _width(entry: Any) -> int:
    """How many axes it indexes."""
    if entry is None or entry is ...:
        return 0
    return entry.ndim if _is_array(entry) and entry.dtype == bool else 1


def _nonzero(mask: Any) -> Any:
    """All that one mask indexes shares one compaction, and so one size."""
    return current_trace().remembered("nonzero", [mask._value], lambda: np.nonzero(mask))


def _padded(x: Any, before: int, after: int) -> Any:
    """With new axes at both ends."""
    return x[(*[None] * before, ..., *[None] * after)] if before or after else x


def _assigned(values: Any, target: Any, rank: int) -> Any:
    return fitting(cast(values, type_of(target)), rank)


def fitting(values: Any, rank: int) -> Any:
    """Without any leading axes of size 1 beyond `rank`."""
    extra = values.ndim - rank
    return values[(*[0] * extra, ...)] if extra > 0 and {*map(unclamped, values.shape[:extra])} == {1} else values


def _in_place(operation: Operation, x: Any) -> None:
    arithmetic.record(current_trace(), operation, type_of(x), x._value)
