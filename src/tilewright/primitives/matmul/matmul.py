"""Matrix products, by NumPy's rules, and the inner product."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.core.dims import Shape, product
from tilewright.core.dtypes import BOOL, S64
from tilewright.core.quantized import Quantized
from tilewright.core.tree import map_leaves
from tilewright.kernels.formula import index, loop, reindex, size
from tilewright.kernels.plan import Span
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value, is_integral, stored
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Tape
from tilewright.primitives.elementwise.reorder import Reorder
from tilewright.primitives.matmul.contraction import Contraction
from tilewright.primitives.matmul.dot_operands import Loops
from tilewright.primitives.movement.views import Reshape, Transpose


@dataclass(eq=False, kw_only=True)
class Matmul(Contraction):
    name = "matmul"

    def check(self, ask: Checker) -> Shape:
        a, b = self.src.shape, self.weights.shape
        for argument, shape in (("src", a), ("weights", b)):
            if not shape:
                raise ask.error(argument, "at least one axis", shape)
        ask.equal(a[-1], b[-2:][0], "weights", f"{a[-1]} rows, as many as src {a} has columns", b)
        shape = (*ask.broadcast("weights", b[:-2], a[:-2]), *a[-2:-1], *b[1:][-1:])
        if self.bias is not None:
            ask.stretches("bias", self.bias.shape, shape)
        return shape

    def lower(self, plan: Lowering) -> None:
        a, b = self.src.shape, self.weights.shape
        dst = plan.result()
        leading = max(len(a), len(b), 2) - 2
        # Where the weights repeat, a batch axis is only more rows.
        own = [axis for axis, n in enumerate(b[:-2], leading - len(b[:-2])) if n != 1]
        order = sorted(range(leading), key=lambda axis: axis not in own)
        batch = [loop(order.index(axis)) for axis in range(leading)]
        row, column, k = loop(leading), loop(leading + 1), loop(leading + 2)
        rows, columns = [row] * (len(a) > 1), [column] * (len(b) > 1)
        loops = Loops(
            sizes=(*(dst.shape[axis] for axis in order), a[-2] if rows else 1, b[-1] if columns else 1, a[-1]),
            batches=len(own),
            reduced=1,
            src=[*batch[leading - len(a[:-2]) :], *rows, k],
            weights=[*batch[leading - len(b[:-2]) :], k, *columns],
            dst=[*batch, *rows, *columns],
        )
        self.contract(plan, dst, loops, loops.dst)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        a, b = self.src.shape, self.weights.shape
        rows, columns = a[-2:-1] or (1,), b[1:][-1:] or (1,)
        src = _shaped(tape, self.src, (*a[:-2], *rows, a[-1]))
        weights = _shaped(tape, self.weights, (*b[:-2], a[-1], *columns))
        matrices = _shaped(tape, diff, (*diff.shape[: max(len(a), len(b), 2) - 2], *rows, *columns))
        data = _product(self, matrices, _transposed(tape, weights))
        if len(b) <= 2 and isinstance(src, Value):  # every batch is only more rows to sum over
            count = product(src.shape[:-1])
            src, matrices = _shaped(tape, src, (count, a[-1])), _shaped(tape, matrices, (count, *columns))
        found = self.recorded(tape, src=data, weights=_product(self, _transposed(tape, src), matrices))
        if len(b) == 1 and "weights" in found:
            found["weights"] = _shaped(tape, found["weights"], found["weights"].shape[:-1])
        return found | {"bias": diff}


@dataclass(eq=False, kw_only=True)
class GroupedMatmul(Contraction):
    """Groups of src's rows, each with its own matrix of `weights`; or, with one matrix, groups of K."""

    name, tag, operands = "matmul", "grouped matmul", (*Contraction.operands, "group_ends")
    group_ends: Operand

    def check(self, ask: Checker) -> Shape:
        a, b, ends = self.src.shape, self.weights.shape, self.group_ends.shape
        if not is_integral(self.group_ends) or stored(self.group_ends).dtype is BOOL or len(ends) != 1 or ends == (0,):
            raise ask.error("group_ends", "integers, one for each group", (stored(self.group_ends).dtype, ends))
        if len(a) != 2:
            raise ask.error("src", "two axes", a)
        expected = f"a shape ({ends[0]} groups, {a[1]}, columns), or ({a[1]}, columns) for groups of K"
        ask.shape("weights", b, (*ends[: len(b) == 3], a[1], *b[-1:]), expected)
        if self.bias is not None:
            ask.stretches("bias", self.bias.shape, (*ends, b[-1]))
        return (*ends[: len(b) == 2], a[0], b[-1])

    def lower(self, plan: Lowering) -> None:
        group, row, column, k = map(loop, range(4))
        sizes = (*self.group_ends.shape, self.src.shape[0], self.weights.shape[-1], self.src.shape[1])
        of_rows = len(self.weights.shape) == 3
        axis = 1 if of_rows else 3
        stop = plan.read(self.group_ends).to(S64)
        start = (index(0) > 0).select(reindex([stop], [(index(0) - 1).maximum(0)])[0], 0)
        is_wrong = (stop < start) | (index(0).eq(size(sizes[0] - 1)) & stop.ne(size(sizes[axis])))
        expected = f"ends that never fall, from 0 up to the last, which is {sizes[axis]}"
        plan.refuse(is_wrong, sizes[:1], f"matmul: group_ends: expected {expected}, got others")

        weights, dst = ([group, k, column], [row, column]) if of_rows else ([k, column], [group, row, column])
        loops = Loops(sizes, 1, 1, [row, k], weights, dst, spans=(Span(axis, start, stop),))
        self.contract(plan, plan.result(), loops, [group, column])


@dataclass(eq=False, kw_only=True)
class InnerProduct(Contraction):
    name = "inner_product"

    def check(self, ask: Checker) -> Shape:
        a, b = self.src.shape, self.weights.shape
        if not 2 <= len(a) <= 5:
            raise ask.error("src", "a shape (batch, channels, then up to 3 spatial axes)", a)
        ask.shape("weights", b, (*b[:1], *a[1:]), f"a shape (outputs, {', '.join(map(str, a[1:]))}), to match src {a}")
        if self.bias is not None:
            ask.shape("bias", self.bias.shape, b[:1], f"shape {b[:1]}, one value per output")
        return a[0], b[0]

    def lower(self, plan: Lowering) -> None:
        dst = plan.result()
        summed = [axis for axis in plan.view(stored(self.src)).desc.order if axis]
        summed.sort(key=lambda axis: self.src.shape[axis] != 1)
        inner = [loop(2 + summed.index(axis)) for axis in range(1, len(self.src.shape))]
        sizes = (*dst.shape, *(self.src.shape[axis] for axis in summed))
        loops = Loops(sizes, 0, len(summed), [loop(0), *inner], [loop(1), *inner], [loop(0), loop(1)])
        self.contract(plan, dst, loops, loops.dst)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        # In the order of channels-last data, which then needs no copy.
        last = (0, *range(2, len(self.src.shape)), 1)
        src, weights = (_transposed(tape, x, last) for x in (self.src, self.weights))
        rows, matrix = (_shaped(tape, x, (x.shape[0], product(x.shape[1:]))) for x in (src, weights))
        data, parameters = _product(self, diff, matrix), _product(self, _transposed(tape, diff), rows)
        found = self.recorded(tape, src=data, weights=parameters)
        back, shapes = [*map(last.index, range(len(last)))], {"src": src.shape, "weights": weights.shape}
        found = {name: _transposed(tape, _shaped(tape, x, shapes[name]), back) for name, x in found.items()}
        return found | {"bias": diff}


def _product(forward: Contraction, a: Operand, b: Operand) -> Matmul:
    op = Matmul(src=a, weights=b, bias=None)
    op.fpmath = forward.fpmath
    return op


def _shaped(tape: Tape, operand: Operand, shape: Shape) -> Operand:
    if operand.shape == shape:
        return operand
    return tape(Reshape(operand if isinstance(operand, Value) else tape(Reorder(operand)), shape))


def _transposed(tape: Tape, operand: Operand, axes: Sequence[int] = ()) -> Operand:
    """By default, the last two axes."""
    rank = len(operand.shape)
    order = tuple(axes or (*range(rank - 2), rank - 1, rank - 2))
    if order == tuple(range(rank)):
        return operand
    result: Operand = map_leaves(lambda part, _: tape(Transpose(part, order)) if part.shape else part, operand)
    if isinstance(result, Quantized) and result.group:
        return replace(result, group=tuple(result.group[axis] for axis in order))
    return result
