"""The product of a sparse matrix and a dense array, in either order."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.desc import Desc
from tilewright.core.dims import Dim, Shape, ceil_div, maximum
from tilewright.core.dtypes import BOOL, S64, DType
from tilewright.core.quantized import Quantized
from tilewright.core.sparse import Sparse
from tilewright.kernels.formula import Affine, Expr, Term, const, index, load, loop, reindex, size, total
from tilewright.kernels.plan import Fold, Map, Reduce, Span, Store
from tilewright.kernels.view import View
from tilewright.primitives import pointwise
from tilewright.primitives.checks import Checker
from tilewright.primitives.graph import Operand, Value, is_integral, stored
from tilewright.primitives.lowering import Lowering
from tilewright.primitives.matmul import Matmul
from tilewright.primitives.operation import Operation


@dataclass(eq=False, kw_only=True)
class SparseMatmul(Operation):
    """Each entry adds a multiple of one line of the dense operand to one line of the result.

    The result's other axes are the dense operand's, and are called free. Vectors run along them.
    """

    name, tag, operands = "matmul", "sparse matmul", ("src", "weights", "bias")
    records: ClassVar[dict[str, type]] = Operation.records | {"src": Sparse, "weights": Sparse}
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
        line = rank - (2 if self.side == "src" and rank > 1 else 1)  # the axis that is not free, in both
        factor, dense = plan.read(self.sparse.values), self._along_free_axis(plan, line)
        common = pointwise.common_type(factor, dense, plan.real)
        factor, dense = factor.to(common), dense.to(common)
        if self.side == "src" and self.sparse.format == "csr":
            self._fold_rows(plan, dst, line, factor, dense)
        else:
            sums = self._scatter(plan, dst.shape, line, factor, dense)
            plan.add(Map(sizes=dst.shape, stores=self._stores(plan, dst, sums)))

    def _as_dense(self) -> Matmul:
        stand_in = Value(self.sparse.shape, self.sparse.values.dtype)
        return Matmul(**{"src": self.src, "weights": self.weights, self.side: stand_in}, bias=self.bias)

    def _stores(self, plan: Lowering, dst: View, sums: Expr) -> tuple[Store, ...]:
        if self.bias is not None:
            sums = pointwise.binary(sums, plan.broadcast(self.bias), "add", plan.real)
        return self.finish(plan, dst, sums)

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
                is_wrong, expected = (given < 0) | (given >= extent), f"{part} from 0 to {extent - 1}"
            plan.refuse(is_wrong, indices.shape, f"{where}: expected {expected}, got others")

    def _along_free_axis(self, plan: Lowering, line: int) -> Expr:
        """The dense operand, from a copy unless each of its lines is ready to load."""
        shape = self.dense.shape
        order = _lines_outside(len(shape), line)
        plan.prefer(self.dense, order)
        desc, formula = plan.view(stored(self.dense)).desc, plan.read(self.dense)
        is_in_line = order[-1] == line or 1 in (shape[order[-1]], desc.strides[order[-1]])
        if is_in_line and desc.is_array and not isinstance(self.dense, Quantized):
            return formula
        return plan.stash(formula, shape, formula.dtype, order).read()

    def _row_span(self, plan: Lowering, row: int, entry: int) -> Span:
        start, stop = (plan.read_at(self.sparse.rows, [loop(row) + step]).to(S64) for step in (0, 1))
        return Span(entry, start, stop)

    def _entries_per_row(self) -> Dim:
        """On average. The span bounds the loop, so this only tells the engine how much work there is."""
        count: Dim = ceil_div(self.sparse.values.shape[0], max(self.sparse.shape[0], 1))
        return maximum(count, 1)

    def _fold_rows(self, plan: Lowering, dst: View, line: int, factor: Expr, dense: Expr) -> None:
        entry = dst.desc.ndim
        at: list[Affine | Expr] = [*map(loop, range(entry))]
        at[line] = plan.read_at(self.sparse.columns, [loop(entry)]).to(S64)
        kernel = Reduce(
            sizes=(*dst.shape, self._entries_per_row()),
            reduced=1,
            spans=(self._row_span(plan, line, entry),),
            folds=(Fold("sum", reindex([factor], [loop(entry)])[0] * reindex([dense], at)[0]),),
            stores=self._stores(plan, dst, total(factor.dtype)),
        )
        plan.add(kernel)

    def _scatter(self, plan: Lowering, shape: Shape, line: int, factor: Expr, dense: Expr) -> Expr:
        """Adds the entries' products up in order, and returns the sums as a formula of the result's axes."""
        sparse, sums = self.sparse, View.new(Desc.dense(shape, factor.dtype, _lines_outside(len(shape), line)))
        plan.add(Map(sizes=shape, stores=(sums.write(const(0, factor.dtype)),)))
        free = [axis for axis in range(len(shape)) if axis != line]
        reduced = (sparse.shape[0], self._entries_per_row()) if sparse.format == "csr" else sparse.values.shape
        entry = len(free) + len(reduced) - 1
        column = plan.read_at(sparse.columns, [loop(entry)]).to(S64)
        if sparse.format == "csr":
            row, spans = index(entry - 1), [self._row_span(plan, entry - 1, entry)]
        else:
            row, spans = plan.read_at(sparse.rows, [loop(entry)]).to(S64), []
        source, target = (column, row) if self.side == "src" else (row, column)

        at = [source if axis == line else loop(free.index(axis)) for axis in range(len(shape))]
        terms = [Term(number, 1, sums.desc.strides[axis]) for number, axis in enumerate(free)]
        # The store is repeated along an axis only if its place names it, which the load of a lone entry does not.
        place = load(sums.dtype, sums.buffer, 0, terms, target * size(sums.desc.strides[line]) + index(entry) * 0)
        store = Store(place, reindex([factor], [loop(entry)])[0].fma(reindex([dense], at)[0], place))
        sizes = (*(shape[axis] for axis in free), *reduced)
        plan.add(Reduce(sizes=sizes, reduced=len(reduced), spans=tuple(spans), stores=(store,)))
        return sums.read()


def _lines_outside(rank: int, line: int) -> list[int]:
    """An order of the axes in which the last free one is innermost."""
    free = [axis for axis in range(rank) if axis != line]
    return [*free[:-1], line, *free[-1:]]
