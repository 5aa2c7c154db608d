"""Stockham's FFT of a few rows at once, as steps of a Serial kernel. The kernel factors the length as it runs.

The rows are interleaved, so a vector holds the same position of several, and all its lanes share a twiddle factor. Each
pass splits every sequence into `radix` shorter ones and interleaves those too, so even one row soon fills the vectors.
"""

from collections.abc import Callable

from tilewright.core.dims import Dim, ceil_div
from tilewright.core.dtypes import DType
from tilewright.kernels.formula import Expr, size
from tilewright.kernels.steps import Steps
from tilewright.primitives.fourier.butterflies import Pair, Series, butterfly

RADICES = (4, 2, 3, 5, 7)
_GAP = 80  # elements between the arrays, which would otherwise share the cache's sets at lengths of 2^k


class Workspace:
    """`rows` sequences of `length` complex numbers, which start as zeros. There are at most `capacity` in all."""

    def __init__(self, s: Steps, dtype: DType, rows: Expr, length: Expr, capacity: Dim) -> None:
        plane = ceil_div(capacity, _GAP) * _GAP + _GAP
        self.s, self.rows, self.length, self._plane = s, s.variable(rows), s.variable(length), size(plane)
        self._memory, self._start = s.array(dtype, 4 * plane), s.variable(0)  # a pass goes from one half to the other
        with s.parallel(self.rows * self.length) as position:
            self._memory[position] = self._memory[position + self._plane] = 0

    def __getitem__(self, place: tuple[Expr, Expr]) -> Pair:
        row, position = place
        return self._pair(position * self.rows + (row + self._start))

    def __setitem__(self, place: tuple[Expr, Expr], value: Pair) -> None:
        self._store(self[place], value)

    def hold(self, value: Pair) -> Pair:
        return value.map(self.s.variable)

    def transform(self, roots: Series) -> None:
        """`roots(j)` is `exp(-2πi j / length)`."""
        s = self.s
        left, done = s.variable(self.length), s.variable(1)  # the sequences' length, and their number for each row
        for radix in RADICES:
            with s.while_((left % radix).eq(0)):
                s.set(left, left // radix)
                self._pass(radix, left, done, roots)
                s.set(done, done * radix)

    def multiply_by_last_row(self, then: Callable[[Pair], Pair]) -> None:
        """That row goes, so that later passes need not carry it."""
        s = self.s
        others, target = s.variable(self.rows - 1), self._other_half()
        with s.loop(self.length) as k:
            factor = self.hold(self[others, k])
            with s.parallel(others) as row:
                self._store(self._pair(row + (k * others + target)), then(self.hold(self[row, k] * factor)))
        s.set(self.rows, others)
        s.set(self._start, target)

    def _other_half(self) -> Expr:
        return self.s.variable(self._plane * 2 - self._start)

    def _pass(self, radix: int, left: Expr, done: Expr, roots: Series) -> None:
        s = self.s
        width, target = s.variable(done * self.rows), self._other_half()
        with s.loop(left) as p:
            twiddles = [self.hold(roots(p * done * k)) for k in range(1, radix)]
            with s.parallel(width) as q:
                points = [self._pair(q + ((p + left * j) * width + self._start)) for j in range(radix)]
                first, *others = butterfly(points, self.hold)
                for k, value in enumerate([first, *map(Pair.__mul__, map(self.hold, others), twiddles)]):
                    self._store(self._pair(q + ((p * radix + k) * width + target)), value)
        s.set(self._start, target)

    def _pair(self, position: Expr) -> Pair:
        return Pair(self._memory[position], self._memory[position + self._plane])

    def _store(self, place: Pair, value: Pair) -> None:
        for target, part in zip(place, value):
            self.s.store(target, part)
