"""Boxes in an order that lets one find those which overlap a given box without looking at them all.

It is a hierarchical spatial hash. A box's level is the exponent of its longer side. Each level has cells of its own
size, and a box is filed under the cell of its centre. Boxes whose intersection over union (IoU) exceeds a threshold
have like sizes and near centres, so a search visits a few rows of cells on a few levels. The cells of a row hash to
neighbouring slots, so its boxes lie together and are compared a vector at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright.core.dims import Dim
from tilewright.core.dtypes import S32, S64, U64
from tilewright.kernels.formula import Expr, const
from tilewright.kernels.functions import FORMATS
from tilewright.kernels.steps import Steps

MOST_BOXES = 1 << 30  # so that places and slots fit in s32
_MARGIN = 2.0**-13  # by which a search is widened: far more than any rounding in an IoU
_WIDTH, _HEIGHT = 0.5, 2.0  # of a cell, in its level's least side. A further row costs more than a further column
_FARTHEST = 2.0**60  # cell from the origin
_RUN = 16  # boxes that are compared at once
_ROW_COST = 32  # of visiting a row, in boxes compared
_MULTIPLIERS = 0x9E3779B9, 0x6A09E667  # of the row and the level, for Fibonacci hashing


class Box(NamedTuple):
    left: Expr
    top: Expr
    right: Expr
    bottom: Expr

    @property
    def width(self) -> Expr:
        return self.right - self.left

    @property
    def height(self) -> Expr:
        return self.bottom - self.top

    @property
    def area(self) -> Expr:
        return self.width * self.height

    @property
    def longer_side(self) -> Expr:
        return _greater(self.width, self.height)

    @property
    def centre(self) -> tuple[Expr, Expr]:
        return self.left * 0.5 + self.right * 0.5, self.top * 0.5 + self.bottom * 0.5

    @property
    def is_proper(self) -> Expr:
        """Whether its sides and area are positive, normal numbers."""
        least = 2.0 ** (1 - FORMATS[self.left.dtype].bias)
        return (self.width >= least) & (self.height >= least) & (self.area >= least) & (self.area < math.inf)

    def iou(self, other: "Box") -> Expr:
        """Of proper boxes. It is NaN if a corner is."""
        shared = Box(*map(_greater, self[:2], other[:2]), *map(_lesser, self[2:], other[2:]))
        area = shared.width.maximum(0) * shared.height.maximum(0)
        return area / (self.area + other.area - area)


class BoxGrid:
    """Of `count` boxes, at most `room`, where `numbered(i)` is the formula of each.

    A box is marked by a NaN for its left edge. Those that are not proper lie after the others, and are never marked.
    """

    def __init__(self, s: Steps, numbered: Callable[[Expr], Box], count: Expr, room: Dim, threshold: Expr) -> None:
        self._s, self._threshold, self._format = s, threshold, FORMATS[threshold.dtype]
        # Overlapping boxes' sides differ by less than this ratio, and their centres by less than `_reach` sides.
        self._ratio = s.variable((threshold - _MARGIN).clamp(0, 1 - _MARGIN))
        self._reach = s.variable(0.5 / self._ratio - 0.5)
        self._lowest, self._highest, self._slots = s.variable(2 * self._format.bias), s.variable(0), s.variable(1)
        with s.while_(self._slots * 2 < count):
            s.set(self._slots, self._slots * 2)
        self._corners = [s.array(threshold.dtype, room + _RUN) for _ in Box._fields]
        self._places = s.array(S32, room)  # of each box, in those arrays
        self._starts = s.array(S32, room + 2)  # of each slot's places, and last of the improper boxes'
        self._file(numbered, count)
        self._proper = s.variable(self._starts[self._slots].to(S64))  # how many are
        with s.parallel(_RUN) as i:  # what the last run reads beyond them
            for corners in self._corners:
                corners[self._proper + i] = math.nan

    def is_marked(self, number: Expr) -> Expr:
        place = self._places[number].to(S64)
        left = self._at(place).left
        return left.ne(left) & (place < self._proper)

    def prefetch(self, number: Expr) -> None:
        """Its nearest neighbours come with it."""
        for corner in self._at(self._s.variable(self._places[number].to(S64))):
            self._s.prefetch(corner)

    def mark_overlapping(self, number: Expr) -> None:
        """For a box that is not marked: marks those whose IoU with it exceeds the threshold."""
        s = self._s
        box = Box(*map(s.variable, self._at(self._places[number].to(S64))))
        with s.when(box.is_proper):
            level = s.variable(self._level(box.longer_side * self._ratio).maximum(self._lowest))
            last = s.variable(self._level(box.longer_side / self._ratio).minimum(self._highest))
            with s.while_(level <= last):
                has_seen_all = self._mark_level(box, level)
                s.set(level, has_seen_all.select(last, level) + 1)

    def _file(self, numbered: Callable[[Expr], Box], count: Expr) -> None:
        """A counting sort by slot."""
        s, starts, places = self._s, self._starts, self._places
        with s.parallel(self._slots + 1) as slot:
            starts[slot] = 0
        with s.parallel(count) as i:
            box = Box(*map(s.variable, numbered(i)))
            level, (x, y) = s.variable(self._level(box.longer_side)), box.centre
            slot = self._slot(level, self._cell(level, x, _WIDTH), self._cell(level, y, _HEIGHT))
            places[i] = box.is_proper.select(slot, self._slots).to(S32)
            with s.when(box.is_proper):
                s.accumulate(self._lowest, "min", level)
                s.accumulate(self._highest, "max", level)
        with s.loop(count) as i:
            starts[places[i].to(S64)] += 1
        total = s.variable(0, S32)
        with s.loop(self._slots + 1) as slot:
            s.set(total, total + starts[slot])
            starts[slot] = total
        with s.loop(count) as i:
            slot = s.variable(places[i].to(S64))
            starts[slot] = places[i] = place = s.variable(starts[slot] - 1)
            for corners, corner in zip(self._corners, numbered(i)):
                corners[place.to(S64)] = corner

    def _mark_level(self, box: Box, level: Expr) -> Expr:
        """Goes through the near cells, or through every slot if that is quicker. Returns whether it did the latter."""
        s, real, slots = self._s, self._threshold.dtype, self._slots
        left, right = self._cells_near(level, box.centre[0], box.width, _WIDTH)
        top, bottom = self._cells_near(level, box.centre[1], box.height, _HEIGHT)
        is_wide = s.variable((right - left + _ROW_COST).to(real) * (bottom - top + 1).to(real) > slots.to(real))
        columns, row = s.variable(is_wide.select(slots, right - left + 1)), s.variable(is_wide.select(bottom, top))
        done = s.variable(0)  # columns of this row, which goes on from the first slot if it passes the last
        with s.while_(row <= bottom):
            first = s.variable(is_wide.select(0, self._slot(level, left + done, row)))
            stop = s.variable((first + columns - done).minimum(slots))
            self._mark_places(box, *(s.variable(self._starts[slot].to(S64)) for slot in (first, stop)))
            s.set(done, done + stop - first)
            s.set(row, row + done.eq(columns).to(S64))
            s.set(done, done.eq(columns).select(0, done))
        return is_wide

    def _mark_places(self, box: Box, start: Expr, stop: Expr) -> None:
        """In whole runs, and at least one, which spares masks and unforeseen branches. More boxes do no harm."""
        s, width = self._s, const(_RUN, S64)
        with s.loop(stop.maximum(start + 1), start, width) as run, s.parallel(width) as i:
            overlaps = box.iou(self._at(run + i)) > self._threshold
            with s.when(overlaps):
                self._corners[0][run + i] = math.nan

    def _cells_near(self, level: Expr, centre: Expr, side: Expr, cell_size: float) -> list[Expr]:
        """Along one axis: the first and the last in which an overlapping box of that level may be."""
        reach = _lesser(side * self._reach, side * 0.5 + self._least_side(level))
        reach = reach * (1 + _MARGIN) + abs(centre) * 2.0 ** (1 - self._format.mantissa)  # centres are rounded
        return [self._s.variable(self._cell(level, x, cell_size)) for x in (centre - reach, centre + reach)]

    def _at(self, place: Expr) -> Box:
        return Box(*(corners[place] for corners in self._corners))

    def _level(self, side: Expr) -> Expr:
        return (side.bitcast(self._format.integer) >> self._format.mantissa).to(S64)

    def _least_side(self, level: Expr) -> Expr:
        return (level.to(self._format.integer) << self._format.mantissa).bitcast(self._threshold.dtype)

    def _cell(self, level: Expr, x: Expr, cell_size: float) -> Expr:
        return (x * (1 / self._least_side(level)) / cell_size).clamp(-_FARTHEST, _FARTHEST).to(S64)

    def _slot(self, level: Expr, column: Expr, row: Expr) -> Expr:
        fraction = row.to(U64) * _MULTIPLIERS[0] + level.to(U64) * _MULTIPLIERS[1] & 0xFFFFFFFF
        return (fraction.to(S64) * self._slots >> 32) + column & self._slots - 1


def _greater(a: Expr, b: Expr) -> Expr:
    """One instruction, where `maximum` takes three to pass on a NaN."""
    return (a > b).select(a, b)


def _lesser(a: Expr, b: Expr) -> Expr:
    return (a < b).select(a, b)
