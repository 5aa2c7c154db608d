"""Matrix products, by NumPy's rules, and the inner product."""

from dataclasses import dataclass

from tilewright.core.dims import Shape
from tilewright.kernels.formula import loop
from tilewright.primitives.checks import Checker
from tilewright.primitives.contraction import Contraction
from tilewright.primitives.factors import Loops
from tilewright.primitives.graph import stored
from tilewright.primitives.lowering import Lowering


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
        row, column, depth = loop(leading), loop(leading + 1), loop(leading + 2)
        rows, columns = [row] * (len(a) > 1), [column] * (len(b) > 1)
        loops = Loops(
            sizes=(*(dst.shape[axis] for axis in order), a[-2] if rows else 1, b[-1] if columns else 1, a[-1]),
            batches=len(own),
            reduced=1,
            src=[*batch[leading - len(a[:-2]) :], *rows, depth],
            weights=[*batch[leading - len(b[:-2]) :], depth, *columns],
            dst=[*batch, *rows, *columns],
        )
        self.contract(plan, dst, loops, self.bias and plan.broadcast(self.bias))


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
        self.contract(plan, dst, loops, self.bias and plan.broadcast(self.bias))
