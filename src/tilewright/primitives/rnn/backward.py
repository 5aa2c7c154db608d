"""The backward pass of a recurrent network. Only the state's gradient goes step by step; the rest is for all steps."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tilewright.core.dims import Dim, Shape
from tilewright.core.dtypes import BF16
from tilewright.kernels.formula import Expr, accumulator, loop
from tilewright.kernels.plan import Reduce, Reduction
from tilewright.primitives.base.graph import Operand, Value, stored
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.rnn import cells
from tilewright.primitives.rnn.forward import Layer, recurrent_weights
from tilewright.primitives.rnn.refs import Position, Ref, at, copy, multiply, scratch, store

if TYPE_CHECKING:
    from tilewright.primitives.rnn.rnn import RnnBackward


def backward(plan: Lowering, op: "RnnBackward", stacks: Sequence[Sequence[Layer]], wanted: Mapping[str, Value]) -> None:
    """`wanted` has the gradients to write, by the names of `Rnn.inputs`."""
    weights_iter, projection = recurrent_weights(plan, op)
    sizes, attention = op.sizes, []
    for direction, stack in enumerate(stacks):
        diff, shift = op.diff, sizes.outputs * direction * (op.direction == "concat")
        for layer in reversed(stack):
            gradient = LayerGradient(plan, layer, diff, shift)
            gradient.run((op.diff_hidden, op.diff_cell), weights_iter, projection)
            gradient.of_states([wanted.get(f"state[{number}]") for number in range(op.states)])
            gradient.of_weights(wanted)
            gradient.of_vectors(wanted)
            if "attention" in wanted:
                attention.append(gradient.of_attention())
            if layer.below:
                diff, shift = scratch(plan, (sizes.steps, sizes.batch, sizes.channels), plan.real), 0
                gradient.of_input(diff, adds=False)
            elif "src" in wanted:
                gradient.of_input(wanted["src"], adds=direction > 0)
    if attention:
        ref = at(wanted["attention"], loop(0), loop(1), 0)
        store(plan, (sizes.steps, sizes.batch), (ref, functools.reduce(Expr.__add__, attention)))


class LayerGradient:
    """Its tensors are the gradients of the layer's. Those of the outputs are `diff`'s channels from `shift` on."""

    def __init__(self, plan: Lowering, layer: Layer, diff: Operand, shift: Dim) -> None:
        self.plan, self.layer, self.sizes, self.diff, self.shift = plan, layer, layer.sizes, diff, shift
        operand_type = BF16 if stored(layer.hidden).dtype is BF16 else plan.real
        self.sums = scratch(plan, layer.sums.shape, operand_type)
        self.outputs = scratch(plan, (self.sizes.steps, self.sizes.batch, self.sizes.outputs), operand_type)
        self.hidden, self.cells, self.inner = (
            scratch(plan, tensor.shape, plan.real) for tensor in (layer.hidden, layer.cells, layer.inner)
        )

    def run(self, last: Sequence[Operand | None], weights_iter: Operand, projection: Operand | None) -> None:
        layer, row, channel = self.layer, loop(0), loop(1)
        for state, given, width in zip((self.hidden, self.cells)[: layer.op.states], last, layer.widths[1]):
            source = at(given, *layer.index, row, channel) if given else None
            copy(self.plan, (self.sizes.batch, width), at(state, layer.last, row, channel), source)
        with layer.each_step(backwards=True) as time:
            self._step(time, weights_iter, projection)

    def of_states(self, targets: Sequence[Value | None]) -> None:
        layer, row, channel = self.layer, loop(0), loop(1)
        for target, state, width in zip(targets, (self.hidden, self.cells), layer.widths[0]):
            if target:
                source = at(state, layer.first, row, channel)
                copy(self.plan, (self.sizes.batch, width), at(target, *layer.index, row, channel), source)

    def of_input(self, target: Value, adds: bool) -> None:
        layer, sizes = self.layer, self.sizes
        _, time, row, column, gate, k = map(loop, range(6))
        loops = (1, sizes.steps, sizes.batch, sizes.channels, layer.kind.gates, sizes.hidden)
        weights, dst = at(layer.op.weights_layer, *layer.index, column, gate, k), at(target, time, row, column)
        multiply(self.plan, loops, at(self.sums, time, row, gate, k), weights, dst, dst if adds else None, 2)

    def of_weights(self, wanted: Mapping[str, Value]) -> None:
        plan, layer, sizes = self.plan, self.layer, self.sizes
        gate, channel, column, time, row = map(loop, range(5))

        def of_gates(name: str, src: Ref, channels: Dim, gates: range, apart: bool = False) -> None:
            if name in wanted and gates:
                loops = (len(gates), channels, sizes.hidden, sizes.steps, sizes.batch)
                sums = at(self.sums, time, row, gate + gates.start + apart, column)
                dst = at(wanted[name], *layer.index, channel, gate + gates.start, column)
                multiply(plan, loops, src, sums, dst, None, 2)

        hidden, inner = at(layer.hidden, time + layer.before, row, channel), at(layer.inner, time, row, channel)
        is_apart = layer.cell.reset is None
        of_gates("weights_layer", layer.input(time, row, channel), sizes.channels, range(layer.kind.gates))
        of_gates("weights_iter", hidden, sizes.recurrent, layer.early_gates)
        of_gates("weights_iter", hidden if is_apart else inner, sizes.recurrent, layer.late_gates, is_apart)
        if "projection" in wanted:
            loops = (1, sizes.hidden, sizes.outputs, sizes.steps, sizes.batch)
            dst = at(wanted["projection"], *layer.index, channel, column)
            multiply(plan, loops, inner, at(self.outputs, time, row, column), dst, None, 2)

    def of_vectors(self, wanted: Mapping[str, Value]) -> None:
        """The bias's and the peepholes'."""
        plan, layer, sizes = self.plan, self.layer, self.sizes
        number, channel, time, row = map(loop, range(4))

        def add_up(count: int, term: Expr, target: Ref) -> None:
            loops: Shape = (count, sizes.hidden, sizes.steps, sizes.batch)
            stores = (target.write(plan, accumulator(plan.real)),)
            plan.add(Reduce(sizes=loops, reduced=2, reductions=(Reduction("sum", term),), stores=stores))

        if "bias" in wanted:
            term = at(self.sums, time, row, number, channel).read(plan)
            add_up(layer.kind.sums, term, at(wanted["bias"], *layer.index, number, channel))
        if "peephole" in wanted:
            terms = self._of_terms(time, row, channel)
            for n in range(3):
                add_up(1, terms[f"peephole{n}"], at(wanted["peephole"], *layer.index, n, channel))

    def of_attention(self) -> Expr:
        """This layer's share, as a formula of the time and the row."""
        term = self._of_terms(loop(0), loop(1), loop(2))["attention"]
        return self.plan.summed(term, (self.sizes.steps, self.sizes.batch, self.sizes.hidden), 1)

    def _step(self, time: Dim, weights_iter: Operand, projection: Operand | None) -> None:
        plan, layer, sizes, point = self.plan, self.layer, self.sizes, (loop(0), loop(1))
        _, row, column, gate, k = map(loop, range(5))
        hidden, inner = at(self.hidden, time + layer.before, row, column), at(self.inner, time, row, column)
        targets = {f"sum{n}": at(self.sums, time, point[0], n, point[1]) for n in range(layer.kind.sums)}
        targets["hidden"], targets["cell"] = (at(x, time + layer.before, *point) for x in (self.hidden, self.cells))

        def keep(terms: Mapping[str, Expr]) -> None:
            stores = [(ref, terms[name]) for name, ref in targets.items() if name in terms]
            store(plan, (sizes.batch, sizes.hidden), *stores)

        def recur(dst: Ref, gates: range, adds: bool, apart: bool = False) -> None:
            sums = at(self.sums, time, row, gate + gates.start + apart, k)
            weights = at(weights_iter, *layer.index, column, gate + gates.start, k)
            loops = (1, sizes.batch, sizes.recurrent, len(gates), sizes.hidden)
            multiply(plan, loops, sums, weights, dst, dst if adds else None, 2)

        if projection:
            store(plan, (sizes.batch, sizes.outputs), (at(self.outputs, time, *point), self._of_output(time, *point)))
            outputs, weights = at(self.outputs, time, row, loop(3)), at(projection, *layer.index, column, loop(3))
            multiply(plan, (1, sizes.batch, sizes.hidden, sizes.outputs), outputs, weights, inner, None)
        keep(terms := self._of_terms(time, *point))
        if layer.cell.reset is not None:
            recur(inner, layer.late_gates, adds=False)
            more = self._pulled_back({layer.cell.reset: at(self.inner, time, *point).read(plan)}, time, *point)
            keep(more | {"hidden": more["hidden"] + targets["hidden"].read(plan)})
        elif layer.late_gates:
            recur(hidden, layer.late_gates, adds=True, apart=True)
        recur(hidden, layer.early_gates, adds="hidden" in terms)

    def _of_output(self, time: Position, row: Position, channel: Position) -> Expr:
        """What comes from the layer above, and from the next step."""
        later = at(self.hidden, time + self.layer.after, row, channel)
        return at(self.diff, time, row, channel + self.shift).read(self.plan) + later.read(self.plan)

    def _of_terms(self, time: Position, row: Position, channel: Position) -> dict[str, Expr]:
        layer, point = self.layer, (time, row, channel)
        hidden = at(self.inner, *point).read(self.plan) if layer.op.projection else self._of_output(*point)
        diffs = {layer.cell.hidden: hidden}
        if layer.cell.cell is not None:
            diffs[layer.cell.cell] = at(self.cells, time + layer.after, row, channel).read(self.plan)
        return self._pulled_back(diffs, *point)

    def _pulled_back(self, diffs: Mapping[Expr, Expr], *point: Position) -> dict[str, Expr]:
        return {name: self.layer.value(diff, *point) for name, diff in cells.pulled_back(diffs).items()}
