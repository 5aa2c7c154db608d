"""A growing set of boxes, which finds whether one of them overlaps a given box without looking at them all.

It is a hierarchical spatial hash. A box's level is the exponent of its longer side. Each level has square cells of its
own size, and a box is filed under the cell of its centre. Boxes whose intersection over union (IoU) exceeds a threshold
have like sizes and near centres, so a search visits a few cells on a few levels.
"""

import math
from typing import NamedTuple

from tilewright.core.dims import Dim
from tilewright.core.dtypes import S32, S64, U64
from tilewright.kernels.formula import Expr
from tilewright.kernels.functions import FORMATS
from tilewright.kernels.steps import Steps

MOST_BOXES = 1 << 30  # so that a node's number fits in s32
MARGIN = 2.0**-13  # by which a search is widened: far more than any rounding in an IoU
SLOTS = 2  # in the hash table, for each box
FARTHEST = 2.0**60  # cell from the origin
END = -1  # of a chain
_MULTIPLIERS = 0xD1B54A33, 0xABC98389, 0x8CB92BA7  # Fibonacci hashing in three dimensions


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
        """Of proper boxes."""
        shared = Box(*map(_greater, self[:2], other[:2]), *map(_lesser, self[2:], other[2:]))
        area = shared.width.maximum(0) * shared.height.maximum(0)
        return area / (self.area + other.area - area)


class BoxGrid:
    """For at most `most` proper boxes, which is no more than `room`.

    Box `n` is in two chains: its cell's as node `2 * n`, and its level's as node `2 * n + 1`.
    """

    def __init__(self, s: Steps, threshold: Expr, most: Expr, room: Dim) -> None:
        self._s, self._threshold, self._format = s, threshold, FORMATS[threshold.dtype]
        levels = 2 * self._format.bias + 1
        self._corners, self._links = s.array(threshold.dtype, 4 * room), s.array(S32, 2 * room)
        self._heads = s.array(S32, levels + SLOTS * room)  # of the levels' chains, then of the cells'
        self._counts = s.array(S32, levels)
        self._levels, self._slots, self._count = levels, s.variable(most * SLOTS), s.variable(0)
        self._lowest, self._highest = s.variable(levels), s.variable(0)
        # Overlapping boxes' sides differ by less than this ratio, and their centres by less than `_reach` sides.
        self._ratio = s.variable((threshold - MARGIN).clamp(0, 1 - MARGIN))
        self._reach = s.variable(0.5 / self._ratio - 0.5)
        with s.parallel(self._slots + levels) as i:
            self._heads[i] = END
        with s.parallel(levels) as i:
            self._counts[i] = 0

    def add(self, box: Box) -> None:
        s, level = self._s, self._s.variable(self._level(box.longer_side))
        slot = s.variable(self._slot(level, *(self._cell(level, x) for x in box.centre)))
        for number, corner in enumerate(box):
            self._corners[self._count * 4 + number] = corner
        for number, chain in enumerate((slot, level)):
            node = self._count * 2 + number
            self._links[node] = self._heads[chain]
            self._heads[chain] = node.to(S32)
        self._counts[level] += 1
        s.set(self._count, self._count + 1)
        s.set(self._lowest, self._lowest.minimum(level))
        s.set(self._highest, self._highest.maximum(level))

    def search(self, box: Box, is_clear: Expr) -> None:
        """Makes the variable `is_clear` false if some box's IoU with this one exceeds the threshold."""
        s, side = self._s, box.longer_side
        low = s.variable(self._level(side * self._ratio).maximum(self._lowest))
        high = s.variable(self._level(side / self._ratio).minimum(self._highest))
        level, remaining = s.variable(self._level(side).clamp(low, high)), s.variable(high - low + 1)
        with s.while_(is_clear & (remaining > 0)):  # its own level is the likeliest, and so comes first
            self._search_level(box, level, is_clear)
            s.set(level, (level < high).select(level + 1, low))
            s.set(remaining, remaining - 1)

    def _search_level(self, box: Box, level: Expr, is_clear: Expr) -> None:
        s, real = self._s, self._threshold.dtype
        left, right = self._cells_near(level, box.centre[0], box.width)
        top, bottom = self._cells_near(level, box.centre[1], box.height)
        cells = (right - left + 1).to(real) * (bottom - top + 1).to(real)
        has_few = s.variable(self._counts[level].to(real) <= cells)  # then the level's own chain is the shorter way
        column, row = s.variable(has_few.select(right, left)), s.variable(has_few.select(bottom, top))
        with s.while_(is_clear & (row <= bottom)):
            node = s.variable(self._heads[has_few.select(level, self._slot(level, column, row))].to(S64))
            with s.while_(is_clear & node.ne(END)):
                other = Box(*(self._corners[(node >> 1) * 4 + number] for number in range(4)))
                s.set(is_clear, ~(box.iou(other) > self._threshold))
                s.set(node, self._links[node].to(S64))
            s.set(row, row + column.eq(right).to(S64))
            s.set(column, column.eq(right).select(left, column + 1))

    def _cells_near(self, level: Expr, centre: Expr, side: Expr) -> tuple[Expr, Expr]:
        """Along one axis: the first and the last that may hold a box of that level which overlaps."""
        reach = _lesser(side * self._reach, side * 0.5 + self._half_cell(level))
        reach = reach * (1 + MARGIN) + abs(centre) * 2.0 ** (1 - self._format.mantissa)  # centres are rounded
        return self._s.variable(self._cell(level, centre - reach)), self._s.variable(self._cell(level, centre + reach))

    def _level(self, side: Expr) -> Expr:
        return (side.bitcast(self._format.integer) >> self._format.mantissa).to(S64)

    def _half_cell(self, level: Expr) -> Expr:
        return (level.to(self._format.integer) << self._format.mantissa).bitcast(self._threshold.dtype)

    def _cell(self, level: Expr, x: Expr) -> Expr:
        return (x * (0.5 / self._half_cell(level))).clamp(-FARTHEST, FARTHEST).to(S64)

    def _slot(self, level: Expr, column: Expr, row: Expr) -> Expr:
        a, b, c = (x.to(U64) * multiplier for x, multiplier in zip((column, row, level), _MULTIPLIERS))
        return (((a + b + c) & 0xFFFFFFFF) * self._slots.to(U64) >> 32).to(S64) + self._levels


def _greater(a: Expr, b: Expr) -> Expr:
    """One instruction, since neither is NaN."""
    return (a > b).select(a, b)


def _lesser(a: Expr, b: Expr) -> Expr:
    return (a < b).select(a, b)
