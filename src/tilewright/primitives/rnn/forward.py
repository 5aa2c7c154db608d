"""The forward pass of a recurrent network, layer by layer. It leaves behind all that the backward pass reads."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tilewright.core.dims import Dim, variable
from tilewright.core.quantized import Quantized
from tilewright.kernels.formula import Expr, loop
from tilewright.kernels.repeat import STEP, repeated
from tilewright.primitives.base.graph import Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.rnn import cells
from tilewright.primitives.rnn.refs import Position, Ref, at, copy, multiply, packable, scratch, store

if TYPE_CHECKING:
    from tilewright.primitives.rnn.rnn import Rnn


def layers(plan: Lowering, op: "Rnn", workspace: Sequence[Value]) -> list[list["Layer"]]:
    """A stack for each direction. Their tensors are those of `workspace`, or else scratch memory."""
    stacks: list[list[Layer]] = [[] for _ in range(op.sizes.directions)]
    given = iter(workspace)
    for direction, stack in enumerate(stacks):
        for level in range(op.sizes.layers):
            wanted = op.tensors(plan.real).items()
            tensors = {name: next(given, None) or scratch(plan, like.shape, like.dtype) for name, like in wanted}
            stack.append(Layer(plan, op, level, direction, stack[-1] if stack else None, tensors))
    return stacks


def forward(plan: Lowering, op: "Rnn", workspace: Sequence[Value]) -> list[list["Layer"]]:
    weights, stacks = recurrent_weights(plan, op), layers(plan, op, workspace)
    for layer in itertools.chain(*stacks):
        layer.run(*weights)
    return stacks


def recurrent_weights(plan: Lowering, op: "Rnn") -> tuple[Operand, Operand | None]:
    """Those that each step multiplies by."""
    if op.sizes.steps == 1:
        return op.weights_iter, op.projection
    return packable(plan, op.weights_iter), op.projection and packable(plan, op.projection)


class Layer:
    """One layer in one direction. Its tensors are in the order of time, and each state has a further row for its start:
    the step at `time` reads it at `time + before`, and writes it at `time + after`."""

    def __init__(
        self, plan: Lowering, op: "Rnn", level: int, direction: int, below: "Layer | None", tensors: Mapping[str, Value]
    ) -> None:
        self.plan, self.op, self.below, self.index = plan, op, below, (level, direction)
        self.sizes = sizes = op.sizes
        self.kind = cells.KINDS[op.cell]
        self.cell = cells.describe(op.cell, plan.real, op.activation, op.alpha, op.peephole is not None)
        self.before = int(direction == 1 or op.direction == "right2left")
        self.after = 1 - self.before
        self.first, self.last = sizes.steps * self.before, sizes.steps * self.after
        self.widths = (sizes.recurrent, sizes.hidden), (sizes.outputs, sizes.hidden)  # of the first and last states

        self.sums, self.hidden = tensors["sums"], self._carried(tensors["hidden"])
        unused = functools.partial(scratch, plan, (sizes.steps + 1, sizes.batch, sizes.hidden), plan.real)
        self.cells = tensors.get("cells") or unused()
        self.inner = self._carried(tensors.get("inner") or unused())  # reset, or not yet projected
        self.states = (self.hidden, self.cells)[: op.states]

    def input(self, time: Position, row: Position, channel: Position) -> Ref:
        return self.below.output(time, row, channel) if self.below else at(self.op.src, time, row, channel)

    def output(self, time: Position, row: Position, channel: Position) -> Ref:
        return at(self.hidden, time + self.after, row, channel)

    def value(self, formula: Expr, time: Position, row: Position, channel: Position) -> Expr:
        """One of the cell's formulas, at a point of the loops."""
        op = self.op
        terms = {f"sum{n}": at(self.sums, time, row, n, channel) for n in range(self.kind.sums)}
        terms["hidden"], terms["cell"] = (at(x, time + self.before, row, channel) for x in (self.hidden, self.cells))
        if op.attention:
            terms["attention"] = at(op.attention, time, row, 0)
        if op.peephole:
            terms |= {f"peephole{n}": at(op.peephole, *self.index, n, channel) for n in range(3)}
        return cells.filled(formula, lambda name: terms[name].read(self.plan))

    @contextlib.contextmanager
    def each_step(self, backwards: bool = False) -> Iterator[Dim]:
        """Gives the time, and repeats the kernels that are added meanwhile."""
        kernels, steps = self.plan.kernels, self.sizes.steps
        start = len(kernels)
        if steps == 1:
            yield 0
        else:
            yield variable(STEP) if self.before == backwards else steps - 1 - variable(STEP)
            kernels[start:] = repeated(kernels[start:], steps)

    def run(self, weights_iter: Operand, projection: Operand | None) -> None:
        plan, op, sizes = self.plan, self.op, self.sizes
        gate, time, row, column, k = map(loop, range(5))
        loops = (self.kind.gates, sizes.steps, sizes.batch, sizes.hidden, sizes.channels)
        weights, sums = at(op.weights_layer, *self.index, k, gate, column), at(self.sums, time, row, gate, column)
        multiply(plan, loops, self.input(time, row, k), weights, sums, self._bias(gate, column))
        row, channel = loop(0), loop(1)
        for number, (state, width) in enumerate(zip(self.states, self.widths[0])):
            given = at(op.state[number], *self.index, row, channel) if op.state else None
            copy(plan, (sizes.batch, width), at(state, self.first, row, channel), given)
        with self.each_step() as now:
            self._step(now, weights_iter, projection)

    def _step(self, time: Dim, weights_iter: Operand, projection: Operand | None) -> None:
        plan, sizes, cell = self.plan, self.sizes, self.cell
        gate, row, column, k = map(loop, range(4))

        def recur(src: Ref, gates: range, apart: bool = False) -> None:
            sums = at(self.sums, time, row, gate + gates.start + apart, column)
            addend = self._bias(gates.start + 1, column) if apart else sums
            weights = at(weights_iter, *self.index, k, gate + gates.start, column)
            multiply(plan, (len(gates), sizes.batch, sizes.hidden, sizes.recurrent), src, weights, sums, addend)

        def compute(*targets: tuple[Operand, Dim, Expr | None]) -> None:
            point = loop(0), loop(1)
            stores = [(at(x, t, *point), self.value(f, time, *point)) for x, t, f in targets if f is not None]
            store(plan, (sizes.batch, sizes.hidden), *stores)

        hidden, inner = at(self.hidden, time + self.before, row, k), at(self.inner, time, row, k)
        recur(hidden, self.early_gates)
        if cell.reset is not None:
            compute((self.inner, time, cell.reset))
            recur(inner, self.late_gates)
        elif self.late_gates:
            recur(hidden, self.late_gates, apart=True)
        target = (self.inner, time) if projection else (self.hidden, time + self.after)
        compute((*target, cell.hidden), (self.cells, time + self.after, cell.cell))
        if projection:
            weights, dst = at(projection, *self.index, k, column), self.output(time, row, column)
            multiply(plan, (1, sizes.batch, sizes.outputs, sizes.hidden), inner, weights, dst, None)

    @property
    def early_gates(self) -> range:
        """Those whose recurrent product is of the hidden state as it is, and is simply added."""
        return range(self.kind.gates - self.op.cell.endswith("gru"))

    @property
    def late_gates(self) -> range:
        return range(self.early_gates.stop, self.kind.gates)

    def _bias(self, number: Position, channel: Position) -> Ref | None:
        return at(self.op.bias, *self.index, number, channel) if self.op.bias else None

    def _carried(self, values: Value) -> Operand:
        """What goes into products has the type of `src`, and any one scale that it has."""
        src = self.op.src
        if isinstance(src, Quantized) and not values.dtype.is_float:
            return Quantized(values, src.scale, src.zero_point)
        return values
