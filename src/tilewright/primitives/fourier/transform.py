"""The discrete Fourier transform of any length, as one Serial kernel whose code does not depend on that length."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, maximum, minimum
from tilewright.core.dtypes import F64
from tilewright.kernels import functions
from tilewright.kernels.formula import Expr, const, index, size
from tilewright.kernels.steps import Steps, at
from tilewright.primitives.base.checks import MAX_SETTING, Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.indices import identity, replaced
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape
from tilewright.primitives.fourier.butterflies import Pair
from tilewright.primitives.fourier.methods import method_for

LANES = 16  # of the widest vector, and so the most rows that are transformed together
CACHED = 33_000  # complex numbers, which with their second copy stay in a core's cache
STRIP = 128  # positions, whose part of the workspace stays in the first-level cache


@dataclass(eq=False)
class Fourier(Operation):
    """The first `count` terms of the transform of `real + i * imag`, padded with zeros to `length` along `axis`.

    They are divided by `length ** norm`. The result is their real part, and the further result their imaginary part.
    """

    name, operands = "fourier", ("real", "imag", "window")
    optional = (*Operation.optional, "imag", "window")
    has_float_result = True
    real: Value
    imag: Value | None
    axis: int
    length: Dim
    count: Dim
    is_inverse: bool
    norm: float  # 0, 1/2 or 1

    # Only a pass sets these.
    window: Value | None = field(default=None, init=False)  # it multiplies a real source
    is_magnitude: bool = field(default=False, init=False)  # whether the result is that, in place of the real part

    def check(self, ask: Checker) -> Shape:
        shape = self.real.shape
        self.axis = ask.axis(self.axis, len(shape))
        for low, high in ((1, self.length), (self.length, MAX_SETTING)):
            ask.at_most(low, high, "length", f"from 1 to {MAX_SETTING} points", self.length)
        return replaced(shape, self.axis, self.count)

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        return (Value(result.shape, result.dtype),)

    def lower(self, plan: Lowering) -> None:
        """Each point of the kernel copies a group of rows into its own memory, and transforms them there."""
        method, zero = method_for(plan, self.length, self._is_half_of_real), const(0, plan.real)
        source = Pair(*(zero if x is None else plan.read(x).to(plan.real) for x in (self.real, self.imag)))
        if self.window is not None:
            window = plan.read_at(self.window, identity(len(self.real.shape)))
            source = Pair(source.real * window.to(plan.real), zero)
        dst = plan.result(like=[self.real])
        targets = [(plan.node.result, dst), (plan.node.extras[0], plan.extra(0, dst.desc.order))]

        shape = (*replaced(self.real.shape, self.axis, 1), 1)
        across = max(reversed(range(len(shape))), key=lambda axis: evaluate(shape[axis]))
        room = minimum(CACHED // method.bound, LANES) - method.extra_rows
        group = maximum(minimum(room, shape[across]), 1)
        s = Steps(replaced(shape, across, ceil_div(shape[across], group)), group * method.bound)
        first = s.variable(index(across) * size(group))
        rows = s.variable((size(shape[across]) - first).minimum(size(group)))

        def element(formula: Expr, row: Expr, position: Expr) -> Expr:
            return at(at(formula, across, first + row), self.axis, position)

        def read(row: Expr, position: Expr) -> Pair:
            return self._oriented(source.map(lambda part: element(part, row, position)))

        work = method.workspace(s, plan.real, group)
        for row, j in _elements(s, rows, self.real.shape[self.axis] // method.packed):
            value = method.before(functools.partial(read, row), j)
            for place, part in zip(work[row, j], value):
                if part is not zero:  # which is there already
                    s.store(place, part)
        method.transform(work)
        for row, k in _elements(s, rows, self.count):
            value = self._finished(self._oriented(method.after(work.hold(work[row, k]), k)), k)
            for (result, view), part in zip(targets, value):
                if plan.wants(result):
                    s.store(element(view.element(), row, k), view.write(part).value)
        plan.add(s.kernel(cycles=6))

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        """The adjoint is the transform in the other direction."""
        count = self.real.shape[self.axis]
        adjoint = Fourier(diff, tape.extra_diffs[0], self.axis, self.length, count, not self.is_inverse, self.norm)
        return dict(zip(("real", "imag"), tape.all(adjoint, tape.result.dtype)))

    @property
    def _is_half_of_real(self) -> bool:
        """Whether it is the usual transform of an even number of reals."""
        is_even = self.length % 2 == 0 and self.real.shape[self.axis] % 2 == 0
        return is_even and self.imag is None and not self.is_inverse and self.count == self.length // 2 + 1

    def _oriented(self, value: Pair) -> Pair:
        return value.swapped() if self.is_inverse else value

    def _finished(self, value: Pair, position: Expr) -> Pair:
        n = size(self.length)
        if self.imag is None:  # these terms are real, and a rounding error could turn their angle from π to -π
            value = Pair(value.real, (position.eq(0) | (position * 2).eq(n)).select(0, value.imag))
        divisor = n.to(F64).sqrt() if self.norm < 1 else n.to(F64)
        value = value * (1 / divisor).to(value.real.dtype) if self.norm else value
        return Pair(functions.hypot(*value), value.imag) if self.is_magnitude else value


def _elements(s: Steps, rows: Expr, length: Dim) -> Iterator[tuple[Expr, Expr]]:
    """Emits loops over a group's rows and positions, and yields both in each loop's body.

    They take a strip at a time, since each row touches all of its cache lines in the workspace. What fills no vector
    goes one by one, which is quicker than a masked gather or scatter.
    """
    whole = length // LANES * LANES
    with (
        s.loop(whole, step=STRIP) as start,
        s.loop(rows) as row,
        s.parallel((size(whole) - start).minimum(STRIP)) as position,
    ):
        yield row, position + start
    with s.loop(rows) as row, s.loop(length, start=whole) as position:
        yield row, position
