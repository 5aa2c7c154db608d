"""What ops over a sliding window share: its geometry, and Window kernels whose vectors run across the channels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, maximum, minimum, product
from tilewright.core.dtypes import F64, S64
from tilewright.kernels.formula import Expr, accumulator, const, size
from tilewright.kernels.plan import Reduction, Span, Window, WindowAxis
from tilewright.kernels.view import View
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, stored
from tilewright.primitives.base.indices import substituted
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation

LONG_SUM = 256  # terms, beyond which adding them one by one in f32 would lose digits


@dataclass(eq=False, kw_only=True)
class Sliding(Operation):
    """Once checked, each setting has one entry per spatial axis, and `padding` has (before, after) pairs."""

    src: Operand
    stride: Any
    padding: Any
    dilation: Any

    @property
    def spatial(self) -> Shape:
        return self.src.shape[2:]

    @property
    def channels_last(self) -> tuple[int, ...]:
        return channels_last(len(self.src.shape))

    def check_source(self, ask: Checker) -> None:
        if not 1 <= len(self.spatial) <= 3:
            raise ask.error("src", "a shape (batch, channels, then 1 to 3 spatial axes)", self.src.shape)

    def check_steps(self, ask: Checker) -> None:
        count = len(self.spatial)
        self.stride = tuple(ask.integer("stride", s, 1) for s in ask.per_axis("stride", self.stride, count))
        self.dilation = tuple(ask.integer("dilation", d, 1) for d in ask.per_axis("dilation", self.dilation, count))

    def check_window(self, ask: Checker, argument: str, kernel: Shape, ceil_mode: bool = False) -> Shape:
        """Returns the result's spatial sizes."""
        self.check_steps(ask)
        given, self.padding, sizes = ask.per_axis("padding", self.padding, len(self.spatial)), (), []
        for extent, taps, stride, dilation, padding in zip(self.spatial, kernel, self.stride, self.dilation, given):
            ask.at_most(1, taps, argument, "at least one tap on each axis", kernel)
            reach = (taps - 1) * dilation + 1
            needed = maximum((ceil_div(extent, stride) - 1) * stride + reach - extent, 0)
            before, after = read_pair(ask, padding, needed)
            room = extent + before + after - reach
            expected = f"a window that fits in src's padded size, from {self.spatial}"
            ask.at_most(1 - stride if ceil_mode else 0, room, argument, expected, kernel)
            size = room // stride + 1
            if ceil_mode:  # as in PyTorch, a last window must start before the trailing padding
                size = maximum(size, minimum(ceil_div(room, stride) + 1, ceil_div(extent + before, stride)))
            self.padding += ((before, after),)
            sizes.append(size)
        return tuple(sizes)

    def window_axes(self, first_axis: int, first_tap: int) -> tuple[WindowAxis, ...]:
        settings = zip(self.stride, self.dilation, (before for before, _ in self.padding), self.spatial)
        return tuple(WindowAxis(first_axis + n, first_tap + n, *setting) for n, setting in enumerate(settings))


def read_pair(ask: Checker, padding: Any, needed: Dim) -> tuple[Dim, Dim]:
    """`needed` is how much "same" asks for in all."""
    if isinstance(padding, str):
        ask.choice("padding", padding, ["same", "same_lower"])
        before = needed // 2 if padding == "same" else needed - needed // 2
        return before, needed - before
    pair = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(pair) != 2:
        raise ask.error("padding", "a number or a (before, after) pair for each axis", padding)
    return ask.integer("padding", pair[0]), ask.integer("padding", pair[1])


def inlined(dim: Dim) -> Expr:
    """A size that is part of the code where it can be, which turns a division by it into a multiplication."""
    return const(dim, S64) if isinstance(dim, int) else size(dim)


def channels_last(rank: int, channels: int = 1) -> tuple[int, ...]:
    return (*range(channels), *range(channels + 1, rank), channels)


def has_channels_last(view: View, channels: int = 1) -> bool:
    return view.shape[channels] == 1 or (view.desc.strides[channels] == 1 and not view.desc.blocks)


def read_channels_last(plan: Lowering, operand: Operand) -> Expr:
    """From a copy, if the channels do not lie side by side."""
    formula = plan.read(operand)
    if has_channels_last(plan.view(stored(operand))):
        return formula
    return plan.stash(formula, operand.shape, formula.dtype, channels_last(len(operand.shape))).read()


def add_window(plan: Lowering, kernel: Window, dst: View, channels: int) -> None:
    """Its vectors run across the loop `channels`. If `dst`'s lie apart, a Map transposes the results and stores."""
    if has_channels_last(dst) or dst.desc.blocks or plan.target_info.reads_any_stride:
        plan.add(kernel)
        return
    sizes, order = kernel.sizes[: kernel.kept], channels_last(kernel.kept, channels)
    results = (accumulator(reduction.term.dtype, number) for number, reduction in enumerate(kernel.reductions))
    held = {value: View.new(Desc.dense(sizes, value.dtype, order)) for value in results}
    plan.add(replace(kernel, stores=tuple(view.write(value) for value, view in held.items())))
    plan.add_map(sizes, *substituted(kernel.stores, {value: view.read() for value, view in held.items()}))


def add_gradient(plan: Lowering, dst: View, term: Expr, readers: Sequence[tuple[Expr, Expr]], counts: Shape) -> None:
    """Each pixel of `dst` sums `term` over the forward results that read it, so no two threads write to it.

    `term` is a formula of `dst`'s axes and then those results' spatial ones. `readers` has the range on each
    of these, and `counts` roughly how long each is.
    """
    rank = dst.desc.ndim
    spans = tuple(Span(rank + axis, *bounds) for axis, bounds in enumerate(readers))
    if evaluate(product(counts)) > LONG_SUM:
        term = term.to(F64)
    reductions, stores = (Reduction("sum", term),), (dst.write(accumulator(term.dtype)),)
    kernel = Window(sizes=dst.shape + counts, reduced=len(spans), spans=spans, reductions=reductions, stores=stores)
    add_window(plan, kernel, dst, 1)
