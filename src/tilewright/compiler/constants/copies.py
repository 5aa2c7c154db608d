"""Where the elements of a packed constant have gone, so that its packed copy can stand in for it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.core.arrays import Array, aligned_bytes
from tilewright.core.dims import Dim, Shape, evaluate
from tilewright.kernels.formula import ZERO, Affine, Buffer, Expr, Load, Size, Term, load, loop, reindex, rewrite
from tilewright.kernels.plan import Kernel, Map, Reduce


class Copy(NamedTuple):
    """Every element of a buffer, bit for bit. It is seen as a row-major array, whose indices `terms` are of."""

    shape: tuple[int, ...]
    itemsize: int
    offset: int
    terms: tuple[Term, ...]

    def undone(self, packed: Array) -> Array:
        """The bytes that were copied."""
        along = [np.zeros(extent, np.int64) for extent in self.shape]
        for axis, divisor, stride in self.terms:
            along[axis] += np.arange(self.shape[axis]) // divisor * evaluate(stride)
        outer, inner = along[0] + self.offset, np.ravel(sum(np.ix_(*along[1:])))
        original, items = aligned_bytes(math.prod(self.shape) * self.itemsize), packed.view(f"u{self.itemsize}")
        rows, step = original.view(items.dtype).reshape(len(outer), -1), max((1 << 16) // len(inner), 1)
        for first in range(0, len(outer), step):  # the offsets of all would be larger than the data
            rows[first : first + step] = items[outer[first : first + step, None] + inner]
        return original

    def gather(self, place: Load, sizes: Shape, target: Buffer) -> Expr | None:
        """The same elements in the copy, if `place` gathers whole rows."""
        strides: list[Dim] = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        if place.offset != 0 or place.dtype.bits != 8 * self.itemsize or (row := _row(place, strides[0])) is None:
            return None
        at: list[Affine | Expr] = [row, *[Affine()] * (len(strides) - 1)]
        for axis, divisor, stride in place.terms:
            own = strides.index(stride) if stride in strides else 0
            if not own or divisor != 1 or at[own] != Affine() or sizes[axis] != self.shape[own]:
                return None
            at[own] = loop(axis)
        [moved] = reindex([load(place.dtype, target, self.offset, self.terms)], at)
        return moved.on(moved.operands[0], place.valid)


def as_copy(kernel: Kernel) -> Copy | None:
    """For a kernel whose sizes are known."""
    if type(kernel) is not Map or len(kernel.stores) != 1:
        return None
    [(place, source)] = kernel.stores
    if not (isinstance(source, Load) and source.is_regular and place.is_regular and source.dtype is place.dtype):
        return None
    axes = [axis for axis, extent in enumerate(kernel.sizes) if extent != 1]
    axes.sort(key=lambda axis: -evaluate(source.stride(axis)))
    shape, itemsize = tuple(evaluate(kernel.sizes[axis]) for axis in axes), source.dtype.bits // 8
    dense = {Term(axis, 1, math.prod(shape[n + 1 :])) for n, axis in enumerate(axes)}
    is_whole = source.offset == 0 and 0 < math.prod(shape) * itemsize == source.buffer.nbytes
    if not (axes and is_whole and dense == {term for term in source.terms if term.axis in axes}):
        return None
    terms = (term._replace(axis=axes.index(term.axis)) for term in place.terms if term.axis in axes)
    return Copy(shape, itemsize, evaluate(place.offset), tuple(sorted(terms)))


def gathering_from(copy: Copy, source: Buffer, target: Buffer, readers: Sequence[Kernel]) -> list[Kernel] | None:
    """The same kernels, reading the copy. Only gathers will do: they read too little to mind the layout."""
    found: list[Kernel] = []
    for kernel in readers:
        places = (place for place in kernel.loads() if place.buffer is source)
        given: dict[Expr, Any] = {place: copy.gather(place, kernel.sizes, target) for place in places}
        if None in given.values() or not isinstance(kernel, Map | Reduce):
            return None
        found.append(kernel.rewritten(functools.partial(rewrite, given=given)))
    return found


def _row(place: Load, stride: Dim) -> Expr | None:
    """The gather's index, if it counts in steps of `stride`."""
    match place.further:
        case Expr(op="add", operands=(first, Expr(op="mul", operands=(row, Size(dim=step))))):
            return row if first is ZERO and step == stride else None
    return None
