"""Exact products of bytes at the speed of the instruction that saturates.

It adds two neighbouring products in 16 bits, which overflows only if their weights have one sign and sum past 128.
Such a pair is *flipped*: `a * w` becomes `(255 - a) * -w + 255 * w`, and the signs then differ. So the micro-kernel
takes one exclusive or of A with a mask, and starts its sums from the constants.

Two vectors of a panel share a mask, which halves that work. Now and then one needs a flip that the other cannot bear.
That step of K is *split*: it takes the two products of each pair apart.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.core.arrays import Array, aligned_bytes
from tilewright.core.dims import ceil_div, evaluate, is_static, product
from tilewright.core.dtypes import S32, U8, U16, U32, DType
from tilewright.cpu.codegen.args import ArgLoad
from tilewright.cpu.codegen.point import Point
from tilewright.cpu.codegen.value import Value
from tilewright.cpu.gemm.schedule import RegisterTile
from tilewright.kernels.formula import Buffer, Expr, Load, Term, accumulator, const, index, load, size
from tilewright.kernels.plan import Contract, Kernel, Map, Product, Reduce, Reduction, Store, Undo

EVEN_BYTES = 0x00FF00FF  # of a word. They are the ones that are flipped.
_PAIRS = 0, 16  # where each starts in a word
_GROUP = 64  # the most steps of K whose constants are added up beforehand


class FlippedProduct(Product):
    """After A and B, its operands are where a panel's masks, splits and constants start."""

    group: int  # steps of K for each row of constants. Padding never cuts one.

    @property
    def scales(self) -> tuple[Expr, ...]:
        return ()


class Flips(NamedTuple):
    """A FlippedProduct's tables, as a micro-kernel reads them. Each method takes a point in a panel's first column."""

    masks: ArgLoad
    splits: ArgLoad
    constants: ArgLoad
    group: int
    tile: RegisterTile

    def mask(self, panel: Point, vector: int) -> Value:
        lanes, row = self.tile.lanes, panel.indices[-1] * ceil_div(self.tile.vectors, 2) + vector // 2
        pairs = panel.frame.e.read(panel.address(self.masks).at(row * (2 * lanes)), U8, 2 * lanes)
        return pairs.to(U16).reinterpret(U32, lanes)

    def is_split(self, panel: Point) -> Value:
        return panel.frame.e.read(panel.address(self.splits).at(panel.indices[-1]), U8).ne(0)

    def add_constants(self, panels: Sequence[Point], start: Value, stop: Value, sums: list[Value]) -> None:
        """Those of the groups that begin in [start, stop). `sums` has as many vectors for each panel."""
        e, (_, _, lanes), count = start.emitter, self.tile, len(sums) // len(panels)
        with e.loop(ceil_div(start, self.group), ceil_div(stop, self.group), 1, sums) as group:
            rows = [panel.address(self.constants).at(group * (4 * self.tile.nr)) for panel in panels]
            places = (row.at(4 * lanes * vector) for row in rows for vector in range(count))
            sums[:] = [held + e.load(place, S32, lanes) for held, place in zip(sums, places)]


def with_flips(kernel: Contract, tile: RegisterTile) -> list[Kernel]:
    """For a K-packed kernel whose B lies in panels. The kernels that make the tables come before it."""
    b, (_, vectors, lanes), nr = kernel.b, tile, tile.nr
    assert isinstance(b, Load) and is_static(b.buffer.nbytes)
    n, k = evaluate(kernel.sizes[kernel.column]), evaluate(product(kernel.sizes[kernel.kept :]))
    steps, panels = evaluate(kernel.sizes[-1]), ceil_div(n, nr)
    group = max(size for size in range(1, _GROUP + 1) if steps % size == 0 or not kernel.window_axes)
    groups, batches = ceil_div(k, group), evaluate(b.buffer.nbytes) // (4 * panels * k * nr)

    def table(dtype: DType, rows: int, width: int, buffer: Buffer | None = None) -> Load:
        """A formula of the batch, the panel, the row and the column."""
        strides = panels * rows * width, rows * width, width, int(width > 1)
        buffer = buffer or Buffer(batches * strides[0] * dtype.bits // 8)
        return load(dtype, buffer, 0, (Term(axis, 1, stride) for axis, stride in enumerate(strides)))

    def at(place: Load, column: int) -> Load:
        return load(place.dtype, place.buffer, column, place.terms)

    def in_kernel(place: Load) -> Load:
        """Its start, for the kernel's batch and panel."""
        outer = (t._replace(stride=t.stride // (k * nr) * place.stride(1)) for t in b.terms if t.axis < kernel.batches)
        return load(place.dtype, place.buffer, 0, [*outer, Term(kernel.column, nr, place.stride(1))])

    given, flipped, addends = table(U32, k, nr, b.buffer), table(U32, k, nr), table(S32, k, nr)
    masks, splits, constants = table(U16, k, ceil_div(vectors, 2) * lanes), table(U8, k, 1), table(S32, groups, nr)
    stores = []
    for first in range(0, nr, 2 * lanes):
        starts = range(first, min(first + 2 * lanes, nr), lanes)
        words = [at(given, start).only_where(index(1) * nr + index(3) + start < size(n)) for start in starts]
        flips = [_any(map(_overflows, pairs)) & ~_any(low.eq(-128) for low, _ in pairs) for pairs in _pairs(words)]
        mask = sum((flip.select(const(255 << shift // 2, S32), 0) for flip, shift in zip(flips, _PAIRS)), const(0, S32))
        stores.append(Store(at(masks, first // 2), mask.to(U16)))
        for start, word in zip(starts, words):
            addend, changed = const(0, S32), word
            for flip, shift, [(low, _)] in zip(flips, _PAIRS, _pairs([word])):
                addend += flip.select(low * 255, 0)
                changed ^= flip.select(((low ^ -low) & 255) << shift, 0).bitcast(U32)
            stores += Store(at(flipped, start), changed), Store(at(addends, start), addend)

    is_unsafe = Reduction("max", _any(_overflows(pair) for [pair] in _pairs([flipped])).to(S32))
    by_group = load(S32, addends.buffer, 0, [*addends.terms[:2], Term(2, 1, group * nr), Term(3, 1, 1), Term(4, 1, nr)])
    total = Reduction("sum", by_group.only_where(index(2) * group + index(4) < size(k)))

    def reduced(reduction: Reduction, place: Load, *sizes: int) -> Reduce:
        stores = (Store(place, accumulator(S32).to(place.dtype)),)
        return Reduce(
            sizes=(batches, panels, *sizes), reduced=1, reductions=(reduction,), stores=stores, ops=kernel.ops
        )

    operands = kernel.a, load(U32, flipped.buffer, b.offset, b.terms), *map(in_kernel, (masks, splits, constants))
    term = FlippedProduct.intern("product", S32, operands, dot=kernel.dot, group=group)
    undo = Undo(functools.partial(_unflipped, vectors, lanes), (flipped.buffer, masks.buffer))
    return [
        Map(sizes=(batches, panels, k, lanes), stores=tuple(stores), ops=kernel.ops, undo=undo),
        reduced(is_unsafe, splits, k, nr),
        reduced(total, constants, groups, nr, group),
        replace(kernel, reductions=(Reduction("sum", term),)),
    ]


def _unflipped(vectors: int, lanes: int, flipped: Array, masks: Array) -> Array:
    original = aligned_bytes(len(flipped))
    original[:] = flipped
    lows = original.reshape(-1, vectors, lanes, len(_PAIRS), 2)[..., 0]
    is_flipped = masks.reshape(len(lows), -1, lanes, len(_PAIRS)).repeat(2, axis=1)[:, :vectors] != 0
    np.negative(lows, out=lows, where=is_flipped)
    return original


def _pairs(words: Sequence[Expr]) -> list[list[tuple[Expr, Expr]]]:
    """Each word's first two weights, and then each word's last two."""

    def weight(word: Expr, shift: int) -> Expr:
        return word.bitcast(S32) << 24 - shift >> 24

    return [[(weight(word, shift), weight(word, shift + 8)) for word in words] for shift in _PAIRS]


def _overflows(pair: tuple[Expr, Expr]) -> Expr:
    return abs(pair[0] + pair[1]) > 128


def _any(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.or_, conditions)
