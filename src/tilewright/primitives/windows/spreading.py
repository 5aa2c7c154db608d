"""Windows with channels last, and their gradients, where each pixel gathers from the results that read it."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, evaluate, product
from tilewright.core.dtypes import F64, S64
from tilewright.kernels.formula import Expr, accumulator, const, rewrite, size
from tilewright.kernels.plan import Map, Reduction, Span, Store, Window
from tilewright.kernels.view import View
from tilewright.primitives.base.graph import Operand, stored
from tilewright.primitives.base.lowering import Lowering

LONG_SUM = 256  # terms, beyond which adding them one by one in f32 would lose digits


def known(dim: Dim) -> Expr:
    """A size that is part of the code where it can be, which turns a division by it into a multiplication."""
    return const(dim, S64) if isinstance(dim, int) else size(dim)


def channels_last(rank: int, channels: int = 1) -> tuple[int, ...]:
    return (*range(channels), *range(channels + 1, rank), channels)


def has_channels_last(view: View) -> bool:
    return view.shape[1] == 1 or (view.desc.strides[1] == 1 and not view.desc.blocks)


def read_channels_last(plan: Lowering, operand: Operand) -> Expr:
    """From a copy, if the channels do not lie side by side."""
    formula = plan.read(operand)
    if has_channels_last(plan.view(stored(operand))):
        return formula
    return plan.stash(formula, operand.shape, formula.dtype, channels_last(len(operand.shape))).read()


def add_window(plan: Lowering, kernel: Window, dst: View, channels: int) -> None:
    """Its vectors run across the loop `channels`. If `dst`'s lie apart, a Map transposes the totals and stores."""
    if has_channels_last(dst) or dst.desc.blocks or plan.target_info.reads_any_stride:
        plan.add(kernel)
        return
    sizes, order = kernel.sizes[: kernel.kept], channels_last(kernel.kept, channels)
    totals = (accumulator(reduction.term.dtype, number) for number, reduction in enumerate(kernel.reductions))
    held = {value: View.new(Desc.dense(sizes, value.dtype, order)) for value in totals}
    plan.add(replace(kernel, stores=tuple(view.write(value) for value, view in held.items())))
    given = {value: view.read() for value, view in held.items()}
    plan.add(Map(sizes=sizes, stores=tuple(Store.of(*rewrite(store, given=given)) for store in kernel.stores)))


def gather(plan: Lowering, dst: View, term: Expr, readers: Sequence[tuple[Expr, Expr]], counts: Shape) -> None:
    """Sums `term`, a formula of `dst`'s axes and then the forward result's spatial ones, into `dst`.

    `readers` has the range on each of those axes, and `counts` roughly how long each is.
    """
    rank = dst.desc.ndim
    spans = tuple(Span(rank + axis, *bounds) for axis, bounds in enumerate(readers))
    if evaluate(product(counts)) > LONG_SUM:
        term = term.to(F64)
    reductions, stores = (Reduction("sum", term),), (dst.write(accumulator(term.dtype)),)
    kernel = Window(sizes=dst.shape + counts, reduced=len(spans), spans=spans, reductions=reductions, stores=stores)
    add_window(plan, kernel, dst, 1)
