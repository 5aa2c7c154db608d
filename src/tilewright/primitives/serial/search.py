"""Binary search in a sorted table."""

from dataclasses import dataclass

from tilewright.core.dims import Shape, evaluate, minimum
from tilewright.core.dtypes import F64, S64, DType
from tilewright.kernels.formula import Expr
from tilewright.kernels.steps import Steps
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Operation
from tilewright.primitives.serial.strips import STRIP, Strips


@dataclass(eq=False)
class SearchSorted(Operation):
    """How many of the table's elements are less than each value, or with `right` not greater. Both have one axis."""

    name, operands = "searchsorted", ("table", "values")
    table: Value
    values: Value
    right: bool

    def check(self, ask: Checker) -> Shape:
        for name in self.operands:
            if len(shape := getattr(self, name).shape) != 1:
                raise ask.error(name, "one axis", shape)
        return self.values.shape

    def result_type(self) -> DType:
        return S64

    def lower(self, plan: Lowering) -> None:
        [extent], [count] = self.table.shape, self.values.shape
        a, b = plan.read(self.table), plan.read(self.values)
        common = a.dtype if a.dtype is b.dtype else F64 if a.dtype.is_float or b.dtype.is_float else S64
        strips = Strips.of(count, 0)
        s = Steps((strips.number,), minimum(count, STRIP))
        table, values, dst = (s.row(x, 0) for x in (a.to(common), b.to(common), plan.result().element()))

        # Each answer is among `span` positions from its `low`. All take as many steps, so they share vectors.
        low, span = s.array(S64, STRIP), s.variable(extent + 1)
        with s.parallel(strips.length) as i:
            low[i] = 0
        with s.while_(span > 1):
            half = s.variable(span >> 1)
            with s.parallel(strips.length) as i:
                element, value = s.variable(table[low[i] + (half - 1)]), values[strips.first + i]
                is_later = ~_precedes(value, element) if self.right else _precedes(element, value)
                low[i] = low[i] + is_later.select(half, 0)
            s.set(span, span - half)
        with s.parallel(strips.length) as i:
            dst[strips.first + i] = low[i]
        plan.add(s.kernel(cycles=2 + 2 * evaluate(extent).bit_length()))


def _precedes(a: Expr, b: Expr) -> Expr:
    """NaN comes after every number."""
    return ~(a >= b) & a.eq(a) if a.dtype.is_float else a < b
