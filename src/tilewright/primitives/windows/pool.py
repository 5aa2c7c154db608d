"""Max and average pooling."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.dims import Shape, ceil_div, evaluate, is_static, product
from tilewright.core.dtypes import F64, S32, S64, U8, DType
from tilewright.core.quantized import Quantized
from tilewright.kernels.conversion import LARGEST
from tilewright.kernels.formula import Expr, accumulator, index, loop, reindex, size
from tilewright.kernels.plan import Reduction, Window, WindowAxis
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value, stored
from tilewright.primitives.base.indices import element_at
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, first_type
from tilewright.primitives.windows.window import Sliding, add_gradient, add_window, inlined, read_channels_last

ALGORITHMS = ("max", "avg_include_padding", "avg_exclude_padding")
LONG_WINDOW = 1 << 12  # taps, beyond which adding them one by one in f32 would lose digits


def winners_type(kernel: Shape) -> DType:
    taps = product(kernel)
    return U8 if isinstance(taps, int) and taps <= 256 else S32


@dataclass(eq=False, kw_only=True)
class Pool(Sliding):
    """A window that holds only padding gives the lowest finite value of `src`'s type for max, and 0 for averages."""

    name = "pool"
    operands: ClassVar[tuple[str, ...]] = ("src",)
    algorithm: str
    kernel: Any
    ceil_mode: bool
    has_winners: bool = True  # for max, a further result, argmax: the number of the first tap that holds each maximum
    keeps_values: bool = False  # max of a Quantized gives the stored values that stand for the maxima
    last_nan_wins: bool = False  # as in torch

    def check(self, ask: Checker) -> Shape:
        self.check_source(ask)
        ask.choice("algorithm", self.algorithm, ALGORITHMS)
        self.ceil_mode = ask.flag("ceil_mode", self.ceil_mode)
        self.kernel = ask.sizes("kernel", ask.per_axis("kernel", self.kernel, len(self.spatial)), 1)
        if self.stride is None:  # a window over a whole run-time axis takes no second step
            self.stride = tuple(1 if not is_static(k) and k == n else k for k, n in zip(self.kernel, self.spatial))
        return (*self.src.shape[:2], *self.check_window(ask, "kernel", self.kernel, self.ceil_mode))

    def result_type(self) -> DType:
        return stored(self.src).dtype if self.keeps_values else super().result_type()

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        if self.algorithm != "max" or not self.has_winners:
            return ()
        return (Value(result.shape, winners_type(self.kernel)),)

    def lower(self, plan: Lowering) -> None:
        plan.prefer(self.src, self.channels_last)
        dst = plan.result(like=[self.src])
        window_axes = self.window_axes(2, dst.desc.ndim)
        src = stored(self.src) if self.keeps_values else self.src
        source = read_channels_last(plan, src)
        [x] = reindex([source], [loop(0), loop(1), *(along.position for along in window_axes)])
        if self.algorithm == "max":
            dtype = src.dtype.logical if isinstance(src, Value) else plan.real
            low, high = (-LARGEST[dtype], LARGEST[dtype]) if dtype.is_float else dtype.limits
            value, lowest = accumulator(x.dtype), x.lift(low)
            if self.keeps_values and isinstance(self.src, Quantized):
                is_reversed = plan.parameter(self.src, self.src.scale) < 0
                x, value = _reversed(x, is_reversed), _reversed(value, is_reversed)
                lowest = is_reversed.select(high, lowest)
            reductions, value = [Reduction("max", x)], self._unless_empty(window_axes, value, lowest)
        else:
            reductions = [Reduction("sum", x.to(dtype := self._sum_type(x)))]
            real = F64 if dtype.bits == 64 else plan.real
            value = accumulator(dtype).to(real) / self.divisor(window_axes).to(real)
            value = value.to(plan.real) if x.dtype.is_float else value
        stores = self.finish(plan, dst, value)
        if plan.node.extras and plan.wants(plan.node.extras[0]):
            last, number = size(product(self.kernel) - 1), self.tap_number([index(along.tap) for along in window_axes])
            priority = (last - number).to(S32)  # the greatest wins, and its distance from `last` is its tap's number
            of_nan = (last + number).to(S32) if self.last_nan_wins else priority
            reductions.append(Reduction("max", x.ne(x).select(of_nan, x.eq(accumulator(x.dtype)).select(priority, 0))))
            winner = self._unless_empty(window_axes, abs(last.to(S32) - accumulator(S32, 1)), 0)
            stores += (plan.extra(0, self.channels_last).write(winner),)
        sizes, count = dst.shape + self.kernel, len(self.kernel)
        kernel = Window(sizes=sizes, reduced=count, window_axes=window_axes, reductions=(*reductions,), stores=stores)
        add_window(plan, kernel, dst, 1)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        settings = {name: getattr(self, name) for name in ("algorithm", "kernel", "stride", "padding", "dilation")}
        winners = tape.extras[0] if self.algorithm == "max" else None
        op = PoolBackward(src=self.src, diff_dst=diff, winners=winners, ceil_mode=self.ceil_mode, **settings)
        return {"src": tape(op, first_type(self.src))}

    def divisor(self, window_axes: Sequence[WindowAxis]) -> Expr:
        """Of an average."""
        if self.algorithm == "avg_include_padding" and not self.ceil_mode:
            return size(product(self.kernel))
        if self.algorithm == "avg_include_padding":  # the overhang of ceil_mode is not padding, and does not count
            window_axes = [w._replace(padding=0, extent=w.extent + sum(p)) for w, p in zip(window_axes, self.padding)]
        return self._count(window_axes).maximum(1)

    def tap_number(self, taps: Sequence[Expr]) -> Expr:
        """In row-major order."""
        number = taps[0]
        for tap, count in zip(taps[1:], self.kernel[1:]):
            number = number * size(count) + tap
        return number

    def _sum_type(self, x: Expr) -> DType:
        """One in which an average's sum neither wraps nor stalls."""
        taps, own = product(self.kernel), stored(self.src).dtype
        if x.dtype.is_float:
            return F64 if evaluate(taps) > LONG_WINDOW else x.dtype
        fits = own.bits <= 8 and isinstance(taps, int) and taps << own.bits <= S32.limits[1]
        return S32 if fits else F64 if own is S64 else S64

    def _unless_empty(self, window_axes: Sequence[WindowAxis], value: Expr, otherwise: Expr | int) -> Expr:
        """`otherwise` for a window that holds only padding, if there can be one."""
        axes = zip(self.spatial, self.kernel, self.dilation, self.padding)
        if all(is_static(n, k, *pair) and n and step == 1 and max(pair) < k for n, k, step, pair in axes):
            return value
        return self._count(window_axes).eq(0).select(otherwise, value)

    def _count(self, window_axes: Sequence[WindowAxis]) -> Expr:
        """How many taps of this window lie inside."""
        ranges = (along.taps(taps) for along, taps in zip(window_axes, self.kernel))
        return functools.reduce(Expr.__mul__, (last - first for first, last in ranges))


def _reversed(x: Expr, condition: Expr) -> Expr:
    """In the opposite order where `condition` holds. Doing it twice gives `x` back."""
    return x * condition.select(x.lift(-1), 1) if x.dtype.is_float else x ^ condition.select(x.lift(-1), 0)


@dataclass(eq=False, kw_only=True)
class PoolBackward(Pool):
    """`src` is no operand here: it gives only a shape."""

    name, operands, optional = "pool_backward", ("diff_dst", "winners"), (*Pool.optional, "winners")
    diff_dst: Value
    winners: Value | None
    has_winners: bool = False
    gradient = Operation.gradient  # it has none

    def check(self, ask: Checker) -> Shape:
        if self.winners is not None and self.winners.dtype.is_float:
            raise ask.error("stats", "the integers that max pooling returned", self.winners.dtype)
        return self.src.shape

    def lower(self, plan: Lowering) -> None:
        dst = plan.result(like=[self.diff_dst])
        rank, results = dst.desc.ndim, self.diff_dst.shape[2:]
        window_axes = self.window_axes(2, rank)  # here the loops of the taps run over the results that read a pixel
        at = [loop(0), loop(1), *(loop(along.tap) for along in window_axes)]
        term = reindex([read_channels_last(plan, self.diff_dst)], at)[0].to(plan.real)
        readers, counts, taps, conditions = [], [], [], []
        for along, count, extent in zip(window_axes, self.kernel, results):
            stride, dilation = inlined(along.stride), inlined(along.dilation)
            position, reach = index(along.axis) + size(along.padding), (count - 1) * along.dilation + 1
            start, stop = ((position + stride - size(n)).maximum(0) // stride for n in (reach, 0))
            readers.append((start, stop.minimum(size(extent))))
            counts.append(ceil_div(reach, along.stride))
            offset = position - index(along.tap) * stride
            taps.append(offset // dilation)
            conditions += [(offset % dilation).eq(0)] * (along.dilation != 1)
        if self.winners is not None:
            [winner] = reindex([read_channels_last(plan, self.winners)], at)
            conditions.append(winner.eq(self.tap_number(taps).to(winner.dtype)))
        else:
            shares = plan.stash(1 / self.divisor(window_axes).to(plan.real), self.diff_dst.shape, plan.real)
            term = term * element_at(shares, at)
        if conditions:
            term = functools.reduce(Expr.__and__, conditions).select(term, 0)
        add_gradient(plan, dst, term, readers, tuple(counts))
