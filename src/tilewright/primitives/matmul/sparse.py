"""The product of a sparse matrix and a dense array, in either order."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tilewright.core.arrays import CACHE_LINE
from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div, evaluate, maximum, product
from tilewright.core.dtypes import BOOL, S32, S64, DType
from tilewright.core.sparse import Sparse
from tilewright.kernels.formula import Affine, Expr, accumulator, const, index, load, loop, reindex, size
from tilewright.kernels.plan import Reduce, Reduction, Span, Store
from tilewright.kernels.view import View
from tilewright.primitives.base import pointwise
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Operand, Value, is_integral
from tilewright.primitives.base.indices import element_at
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.matmul.dot_operands import wide_sum
from tilewright.primitives.matmul.matmul import Matmul

GRAIN = CACHE_LINE // 4  # f32 elements, so that no vector straddles two cache lines


class Panels(NamedTuple):
    """How the dense operand and the sums lie, so that the lines which the entries pick at random stay in cache.

    `line` is the axis that the entries index. The others are free; the last of them is cut into panels of `width`.
    """

    shape: Shape  # the dense operand's
    line: int
    width: int

    @staticmethod
    def of(shape: Shape, line: int) -> "Panels":
        *_, last = 1, *shape[:line], *shape[line + 1 :]
        return Panels(shape, line, 1 if last == 1 else min(ceil_div(max(evaluate(last), 1), GRAIN) * GRAIN, 4 * GRAIN))

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis != self.line]

    @property
    def need_no_padding(self) -> bool:
        return bool(self.free) and self.shape[self.free[-1]] == product(self.sizes[-2:])

    @property
    def sizes(self) -> Shape:
        """Of the loops over the free axes, and then the one within a panel."""
        *outer, last = [self.shape[axis] for axis in self.free] or [1]
        return (*outer, ceil_div(last, self.width), self.width)

    def at(self, line: Affine | Expr) -> list[Affine | Expr]:
        """Where each axis stands in those loops."""
        last = len(self.sizes) - 2
        free = [*map(loop, range(last)), loop(last) * self.width + loop(last + 1)][: len(self.free)]
        return [*free[: self.line], line, *free[self.line :]]

    def desc(self, shape: Shape, dtype: DType) -> Desc:
        blocks = ((self.free[-1], self.width),) if self.width > 1 else ()
        return Desc.dense(shape, dtype, [*self.free, self.line], blocks)


@dataclass(eq=False, kw_only=True)
class SparseMatmul(Operation):
    """Each entry adds a multiple of one line of the dense operand to one line of the result."""

    name, tag, operands = "matmul", "sparse matmul", ("src", "weights", "bias")
    composites: ClassVar[dict[str, type]] = Operation.composites | {"src": Sparse, "weights": Sparse}
    divides_exactly = False
    src: Any
    weights: Any
    bias: Operand | None

    @property
    def side(self) -> str:
        return "src" if isinstance(self.src, Sparse) else "weights"

    @property
    def sparse(self) -> Sparse:
        sparse: Sparse = getattr(self, self.side)
        return sparse

    @property
    def dense(self) -> Operand:
        dense: Operand = self.weights if self.side == "src" else self.src
        return dense

    def check(self, ask: Checker) -> Shape:
        if isinstance(self.dense, Sparse):
            raise ask.error("weights", "a dense array, since src is sparse", self.weights.format)
        sparse, entries = self.sparse, self.sparse.values.shape[:1]
        pointers = (sparse.shape[0] + 1,) if sparse.format == "csr" else entries
        for part, shape in zip(sparse.parts, (entries or (1,), pointers, entries)):
            value = getattr(sparse, part)
            ask.shape(f"{self.side}.{part}", value.shape, shape, f"shape {shape}")
            if part != "values" and (not is_integral(value) or value.dtype is BOOL):
                raise ask.error(f"{self.side}.{part}", "integers", value.dtype)
        return self._as_dense().check(ask)

    def result_type(self) -> DType:
        return self._as_dense().result_type()

    def lower(self, plan: Lowering) -> None:
        self._refuse_malformed(plan)
        dst, rank = plan.result(), len(self.dense.shape)
        panels = Panels.of(self.dense.shape, rank - (2 if self.side == "src" and rank > 1 else 1))
        entries, dense = plan.read(self.sparse.values), self._in_panels(plan, panels)
        common = pointwise.common_type(entries, dense, plan.real)
        if common is S32 and not self._as_dense().wraps(dst.dtype):
            common = wide_sum(plan, self.sparse.values, self.dense)
        sums = View.new(panels.desc(dst.shape, common))
        add_up = self._reduce_rows if self.side == "src" and self.sparse.format == "csr" else self._scatter
        add_up(plan, panels, sums, entries.to(common), dense.to(common))
        value = sums.read()
        if self.bias is not None:
            value = pointwise.binary(value, plan.broadcast(self.bias), "add", plan.real)
        self.store_result(plan, dst, value)

    def _as_dense(self) -> Matmul:
        stand_in = Value(self.sparse.shape, self.sparse.values.dtype)
        dense = Matmul(src=self.src, weights=self.weights, bias=self.bias)
        vars(dense).update(vars(self), **{self.side: stand_in})
        return dense

    def _refuse_malformed(self, plan: Lowering) -> None:
        sparse, where = self.sparse, f"matmul: {self.side}"
        for part, extent in zip(("rows", "columns"), sparse.shape):
            indices = getattr(sparse, part)
            given = plan.read(indices).to(S64)
            if part == "rows" and sparse.format == "csr":
                [before] = reindex([given], [(index(0) - 1).maximum(0)])
                is_wrong = index(0).eq(0).select(given.ne(0), given < before) | (given > size(sparse.values.shape[0]))
                expected = "row pointers that never fall, from 0 up to at most the number of entries"
            else:
                is_wrong, expected = (given < 0) | (given >= size(extent)), f"{part} from 0 to {extent - 1}"
            plan.refuse(is_wrong, indices.shape, f"{where}: expected {expected}, got others")

    def _in_panels(self, plan: Lowering, panels: Panels) -> Expr:
        if isinstance(self.dense, Value) and self.dense.dtype.bits >= 8:
            desc = panels.desc(self.dense.shape, self.dense.dtype)
            plan.prefer(self.dense, desc.order, desc.blocks)
            view = plan.view(self.dense)
            # Rows are read where they lie if a panel is a whole row, or if most are read once at most.
            are_few = evaluate(self.sparse.values.shape[0]) <= evaluate(panels.shape[panels.line])
            has_rows = panels.line == 0 and panels.need_no_padding and view.desc.strides[-1] == 1
            stays = view.desc.same_layout(desc) or (
                has_rows and not view.desc.blocks and (are_few or panels.sizes[-2] == 1)
            )
            return (view if stays else plan.copy(view, desc)).read()
        formula = plan.read(self.dense)
        view = plan.scratch(panels.desc(self.dense.shape, formula.dtype))
        plan.add_map(view.shape, view.write(formula))
        return view.read()

    def _row_span(self, plan: Lowering, row: int, entry: int) -> Span:
        start, stop = (plan.read_at(self.sparse.rows, [loop(row) + step]).to(S64) for step in (0, 1))
        return Span(entry, start, stop)

    def _entries_per_row(self) -> Dim:
        """On average. The span bounds the loop, so this only tells the engine how much work there is."""
        return maximum(ceil_div(self.sparse.values.shape[0], maximum(self.sparse.shape[0], 1)), 1)

    def _reduce_rows(self, plan: Lowering, panels: Panels, sums: View, entries: Expr, dense: Expr) -> None:
        row = len(panels.sizes)
        column = plan.read_at(self.sparse.columns, [loop(row + 1)]).to(S64)
        sizes = (*panels.sizes, self.sparse.shape[0], self._entries_per_row())
        spans = (self._row_span(plan, row, row + 1),)
        term = reindex([entries], [loop(row + 1)])[0] * reindex([dense], panels.at(column))[0]
        stores = (Store(element_at(sums, panels.at(loop(row)), padding=True), accumulator(sums.dtype)),)
        plan.add(Reduce(sizes=sizes, reduced=1, spans=spans, reductions=(Reduction("sum", term),), stores=stores))

    def _scatter(self, plan: Lowering, panels: Panels, sums: View, entries: Expr, dense: Expr) -> None:
        """Adds the entries' products to the sums, in order."""
        sparse, flat = self.sparse, sums.restrided((product(sums.desc.padded_shape),), (1,))
        plan.add_map(flat.shape, flat.write(const(0, sums.dtype)))
        reduced = (sparse.shape[0], self._entries_per_row()) if sparse.format == "csr" else sparse.values.shape
        entry = len(panels.sizes) + len(reduced) - 1
        column = plan.read_at(sparse.columns, [loop(entry)]).to(S64)
        if sparse.format == "csr":
            row, spans = index(entry - 1), [self._row_span(plan, entry - 1, entry)]
        else:
            row, spans = plan.read_at(sparse.rows, [loop(entry)]).to(S64), []
        source, target = (column, row) if self.side == "src" else (row, column)

        start = element_at(sums, panels.at(Affine()), padding=True)
        # A store repeats only along the axes that its place names, and the load of a lone entry names none.
        further = target * size(sums.desc.strides[panels.line]) + index(entry) * 0
        place = load(sums.dtype, sums.buffer, 0, start.terms, further)
        store = Store(place, reindex([entries], [loop(entry)])[0].fma(reindex([dense], panels.at(source))[0], place))
        plan.add(Reduce(sizes=(*panels.sizes, *reduced), reduced=len(reduced), spans=tuple(spans), stores=(store,)))
