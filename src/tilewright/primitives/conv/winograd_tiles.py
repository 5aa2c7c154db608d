"""How Winograd's method cuts an image into tiles, and those into blocks that stay in the cache."""

from typing import NamedTuple

from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, is_static, product
from tilewright.kernels.formula import ZERO, Expr, index, size
from tilewright.kernels.plan import Span
from tilewright.primitives.conv.winograd_error import PLANES

BLOCK_ELEMENTS = 1 << 20  # between the kernels of one block
LEAST_TILES = 64  # in a block, which reads all the weights

# Costs in multiply-adds: of transforming an element, of transforming a weight, and of reading a weight from memory.
_TRANSFORM, _WEIGHT_TRANSFORM, _STREAMING = 16, 32, 9


class Tiling(NamedTuple):
    """Tiles of `size` by `size` results. A block has `images` by `rows` by `columns` of them.

    Only a tile's last row of results reads its last row of points, and likewise for columns. Where the image ends
    before those results, the tile is a tail on that axis, and those points are not multiplied.
    """

    size: int
    images: Dim
    rows: Dim
    columns: Dim
    blocks: Dim
    per_image: Dim  # blocks
    has_tail: tuple[bool, bool]  # in a block's last row of tiles, and in its last column

    @staticmethod
    def of(size: int, shape: Shape, inputs: int) -> "Tiling":
        images, outputs, (rows, columns) = shape[0], evaluate(shape[1]), (ceil_div(n, size) for n in shape[2:])
        down, across = (isinstance(n, int) and n % size > 0 for n in shape[2:])
        most = max(BLOCK_ELEMENTS // ((size + 2) ** 2 * (inputs + outputs)), LEAST_TILES)
        if not is_static(rows, columns) or rows * columns > most:
            band = max(most // max(evaluate(columns), 1), 1)
            band = ceil_div(rows, ceil_div(rows, band)) if isinstance(rows, int) else min(band, 4)
            return Tiling(size, 1, band, columns, images * ceil_div(rows, band), ceil_div(rows, band), (False, False))
        group = ceil_div(images, ceil_div(images, most // (rows * columns))) if isinstance(images, int) else 1
        return Tiling(size, group, rows, columns, ceil_div(images, group), 1, (down, across))

    @property
    def tiles(self) -> Dim:
        return product([self.images, self.rows, self.columns])

    @property
    def planes(self) -> int:
        return (self.size + 2) ** 2 + PLANES

    def cost(self, inputs: int, outputs: int, has_constant_weights: bool) -> int:
        tiles, weights = evaluate(self.tiles), inputs * outputs
        block = max(tiles, _STREAMING) * weights + tiles * (inputs + outputs) * _TRANSFORM
        return self.planes * (evaluate(self.blocks) * block + weights * _WEIGHT_TRANSFORM * (not has_constant_weights))

    def is_tail(self, axis: int) -> Expr:
        """Of the loops over a block's images, rows and columns."""
        return index(1 + axis).eq(size((self.rows, self.columns)[axis] - 1))

    def number(self) -> Expr:
        """A tile's place in its block. They lie in runs: tails across, whole tiles, tails down, and tails both ways."""
        image, row, column = map(index, range(3))
        rows, columns = map(size, self._whole)
        whole, down, both = map(size, self._starts)
        found = whole + (image * rows + row) * columns + column
        if self.has_tail[1]:
            found = self.is_tail(1).select(image * rows + row, found)
        if self.has_tail[0]:
            last = down + image * columns + column
            last = self.is_tail(1).select(both + image, last) if self.has_tail[1] else last
            found = self.is_tail(0).select(last, found)
        return found

    def spans(self) -> tuple[Span, ...]:
        """For a Contract whose first loops are the plane and the tile."""
        if not any(self.has_tail):
            return ()
        side, plane, (whole, down, both) = self.size + 2, index(0), map(size, self._starts)
        is_last_row, is_last_column = (plane // side).eq(side - 1), (plane % side).eq(side - 1)
        stop = is_last_row.select(down, is_last_column.select(both, size(self.tiles)))
        return (Span(1, is_last_column.select(whole, ZERO), stop),)

    @property
    def _whole(self) -> tuple[Dim, Dim]:
        return self.rows - self.has_tail[0], self.columns - self.has_tail[1]

    @property
    def _starts(self) -> tuple[Dim, Dim, Dim]:
        """Of the runs after the first."""
        rows, columns = self._whole
        whole = self.images * rows * self.has_tail[1]
        down = whole + self.images * rows * columns
        return whole, down, down + self.images * columns * self.has_tail[0]
