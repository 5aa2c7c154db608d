"""Gradients of operations that read windows. Each pixel gathers from the results that read it, so none is shared."""

from collections.abc import Sequence

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, evaluate, product
from tilewright.core.dtypes import F64, S64
from tilewright.kernels.formula import Expr, const, size, total
from tilewright.kernels.plan import Fold, Map, Span, Window
from tilewright.kernels.view import View
from tilewright.primitives.graph import Operand, stored
from tilewright.primitives.lowering import Lowering

LONG_SUM = 256  # terms, beyond which adding them one by one in f32 would lose digits


def known(dim: Dim) -> Expr:
    """A size that is part of the code where it can be, which turns a division by it into a multiplication."""
    return const(dim, S64) if isinstance(dim, int) else size(dim)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def has_channels_last(view: View) -> bool:
    return view.shape[1] == 1 or (view.desc.strides[1] == 1 and not view.desc.blocks)


def read_channels_last(plan: Lowering, operand: Operand) -> Expr:
    """From a copy, if the channels do not lie side by side."""
    formula = plan.read(operand)
    if has_channels_last(plan.view(stored(operand))):
        return formula
    return plan.stash(formula, operand.shape, formula.dtype, channels_last(len(operand.shape))).read()


def gather(plan: Lowering, dst: View, term: Expr, readers: Sequence[tuple[Expr, Expr]], counts: Shape) -> None:
    """Sums `term`, a formula of `dst`'s axes and then the forward result's spatial ones, into `dst`.

    `readers` has the range on each of those axes, and `counts` roughly how long each is.
    """
    rank = dst.desc.ndim
    sums = dst if has_channels_last(dst) else View.new(Desc.dense(dst.shape, term.dtype, channels_last(rank)))
    spans = tuple(Span(rank + axis, *bounds) for axis, bounds in enumerate(readers))
    if evaluate(product(counts)) > LONG_SUM:
        term = term.to(F64)
    folds, stores = (Fold("sum", term),), (sums.write(total(term.dtype)),)
    plan.add(Window(sizes=dst.shape + counts, reduced=len(spans), spans=spans, folds=folds, stores=stores))
    if sums is not dst:
        plan.add(Map(sizes=dst.shape, stores=(dst.write(sums.read()),)))
