"""The ways to a transform: directly, if its length is a product of the radices, and otherwise as a convolution."""

import math
from typing import TypeVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, ceil_div
from tilewright.core.dtypes import S64, DType
from tilewright.kernels.formula import Expr, index, size
from tilewright.kernels.steps import Steps, at
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.fourier.butterflies import Pair, Series, root_of_unity
from tilewright.primitives.fourier.stockham import RADICES, Workspace

Integer = TypeVar("Integer", int, Expr)


def working_length(length: Integer) -> Integer:
    """`length`, if it is a product of the radices. Otherwise such a product from `2 * length - 1` to `2.5 * length`.

    It has no branch, so that it serves numbers and formulas alike.
    """
    rest, ones = length * 0 + math.prod(RADICES), 2 * length - 2
    for step in range(5):
        rest = rest * rest % length  # in the end of a 32nd power, which only those products divide
        ones |= ones >> (1 << step)
    unit = (ones >> 3) + 1  # a power of two, of which the result has 5, 6, 7 or 8
    chosen: Integer = length + ceil_div(rest, length) * (ceil_div(2 * length - 1, unit) * unit - length)
    return chosen


def method_for(plan: Lowering, length: Dim, is_half_of_real: bool) -> "Direct":
    if not isinstance(length, int):
        return Bluestein(plan, length, plan.stash(working_length(size(length)), (), S64).read(), length * 5 // 2)
    bound = working_length(length)
    if bound != length:
        return Bluestein(plan, length, size(bound), bound)
    return Halved(plan, length // 2) if is_half_of_real else Direct(plan, size(bound), bound)


class Direct:
    """`length` is that of the workspace's rows. Only `bound`, which it does not exceed, is known before kernels run."""

    extra_rows = 0
    packed = 1  # elements of the source in each of the workspace's

    def __init__(self, plan: Lowering, length: Expr, bound: Dim) -> None:
        self.length, self.bound = length, bound
        self._roots = _table(plan, root_of_unity(index(0), length), bound)

    def workspace(self, s: Steps, dtype: DType, rows: Dim) -> Workspace:
        return Workspace(s, dtype, size(rows), self.length, rows * self.bound)

    def before(self, source: Series, position: Expr) -> Pair:
        """What the workspace starts with."""
        return source(position)

    def transform(self, work: Workspace) -> None:
        work.transform(self._roots)

    def after(self, value: Pair, position: Expr) -> Pair:
        """The result, from what the workspace is left with."""
        return value


class Halved(Direct):
    """Transforms `2 * half` reals as `half` complex numbers, then separates the spectra of the even and odd ones."""

    packed = 2

    def __init__(self, plan: Lowering, half: int) -> None:
        super().__init__(plan, size(half), half + 1)  # the result has one term more
        self._twiddles = _table(plan, root_of_unity(index(0), size(2 * half)), half // 2 + 1)

    def before(self, source: Series, position: Expr) -> Pair:
        return Pair(source(position * 2).real, source(position * 2 + 1).real)

    def transform(self, work: Workspace) -> None:
        super().transform(work)
        s = work.s
        with s.loop(work.length // 2 + 1) as k, s.parallel(work.rows) as row:
            mirror = work.length - k
            own, other = work[row, k] * 0.5, work[row, k.eq(0).select(0, mirror)].conjugate() * 0.5
            even, odd = work.hold(own + other), work.hold((own - other).times_minus_i() * self._twiddles(k))
            work[row, k], work[row, mirror] = even + odd, (even - odd).conjugate()


class Bluestein(Direct):
    """Between two products with the chirp `exp(-πi j² / points)`, a transform is a convolution with its conjugate.

    That filter is one more row of the workspace, so it needs no kernel of its own. A run-time number of points may
    turn out to need no convolution, and the chirp is then all ones.
    """

    extra_rows = 1

    def __init__(self, plan: Lowering, points: Dim, length: Expr, bound: Dim) -> None:
        super().__init__(plan, length, bound)
        self._points, self._convolves, period = points, length.ne(size(points)), size(2 * points)
        squares = self._convolves.select(index(0) * index(0) % period, 0)
        self._chirp = _table(plan, root_of_unity(squares, period), points)

    def workspace(self, s: Steps, dtype: DType, rows: Dim) -> Workspace:
        return Workspace(s, dtype, size(rows) + self._convolves.to(S64), self.length, (rows + 1) * self.bound)

    def before(self, source: Series, position: Expr) -> Pair:
        return source(position) * self._chirp(position)

    def transform(self, work: Workspace) -> None:
        s, last = work.s, work.rows - 1
        with s.when(self._convolves), s.parallel(self._points) as j:
            tap = work.hold(self._chirp(j).conjugate().map(lambda part: part / work.length.to(part.dtype)))
            work[last, j] = work[last, j.eq(0).select(0, work.length - j)] = tap
        with s.loop(self._convolves.to(S64) + 1) as turn:  # a loop, so that the passes are in the code only once
            with s.when(turn > 0):
                work.multiply_by_last_row(then=Pair.swapped)
            super().transform(work)

    def after(self, value: Pair, position: Expr) -> Pair:
        return value.swapped().where(self._convolves, value) * self._chirp(position)


def _table(plan: Lowering, entry: Pair, count: Dim) -> Series:
    """It is worked out when compiling, unless the length is a run-time size."""
    views = [plan.scratch(Desc.dense((count,), plan.real)) for _ in entry]
    plan.add_map((count,), *(view.write(part) for view, part in zip(views, entry)))
    return lambda position: Pair(*(at(view.read(), 0, position) for view in views))
