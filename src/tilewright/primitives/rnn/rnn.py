"""Recurrent networks, and their gradients."""

import functools
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

from tilewright.core.dims import Dim, Shape, is_static, maximum, product
from tilewright.core.dtypes import BF16, F16, F32, F64, S8, U8, DType
from tilewright.core.errors import Unsupported
from tilewright.core.tree import leaves, outline
from tilewright.kernels.formula import Expr, loop
from tilewright.primitives.base.checks import Checker
from tilewright.primitives.base.graph import Node, Operand, Value
from tilewright.primitives.base.lowering import Lowering
from tilewright.primitives.base.operation import Gradients, Operation, Tape, float_type
from tilewright.primitives.rnn.backward import backward
from tilewright.primitives.rnn.cells import DERIVATIVES, KINDS
from tilewright.primitives.rnn.forward import forward, layers
from tilewright.primitives.rnn.refs import at, copy

DIRECTIONS = {"left2right": 1, "right2left": 1, "concat": 2, "sum": 2}
_OF_SOME_CELLS = ("attention", "peephole", "projection")


class Extents(NamedTuple):
    steps: Dim
    batch: Dim
    layers: int
    directions: int
    channels: Dim
    hidden: Dim
    outputs: Dim  # of each direction: the projection's size, or else `hidden`
    recurrent: Dim  # of the first hidden state: `outputs`, unless there is only one step


@dataclass(eq=False, kw_only=True)
class Rnn(Operation):
    """The further results are the last hidden state, an LSTM's last cell state, and any workspace."""

    name, has_float_result = "rnn", True
    variadic: ClassVar[tuple[str, ...]] = ("state",)
    operands: ClassVar[tuple[str, ...]] = ("src", "weights_layer", "weights_iter", "bias", "state", *_OF_SOME_CELLS)
    optional = (*Operation.optional, *_OF_SOME_CELLS)
    src: Operand
    weights_layer: Operand
    weights_iter: Operand
    bias: Operand | None
    state: tuple[Operand, ...]  # empty for zeros
    attention: Operand | None
    peephole: Operand | None
    projection: Operand | None
    cell: str
    direction: str
    activation: str
    alpha: Any
    keeps_workspace: bool = False  # for the backward pass: each layer's `tensors`

    @property
    def sizes(self) -> Extents:
        layers, directions, channels, _, hidden = self.weights_layer.shape
        steps, batch, _ = self.src.shape
        outputs = self.projection.shape[3] if self.projection else hidden
        recurrent = self.weights_iter.shape[2]
        return Extents(steps, batch, int(layers), int(directions), channels, hidden, outputs, recurrent)

    @property
    def states(self) -> int:
        return 2 if self.cell == "lstm" else 1

    @property
    def inputs(self) -> dict[str, Value]:
        """The operands that have gradients, by name."""
        named = {name: getattr(self, name) for name in Rnn.operands}
        named |= {f"state[{number}]": state for number, state in enumerate(self.state)}
        return {name: value for name, value in named.items() if isinstance(value, Value)}

    def carried_type(self, real: DType) -> DType:
        """What the hidden state is rounded to at each step. An integer type has the scale and zero point of `src`."""
        src = self.src
        if isinstance(src, Value):
            return src.dtype if src.dtype in (BF16, F16) else real
        has_one_scale = all(product(part.shape) == 1 for part in leaves((src.scale, src.zero_point)).values())
        return src.values.dtype if has_one_scale and src.values.dtype in (S8, U8) else real

    def tensors(self, real: DType) -> dict[str, Value]:
        """New values for what a layer computes on its way."""
        sizes, carried = self.sizes, self.carried_type(real)
        steps, batch, hidden = sizes.steps, sizes.batch, sizes.hidden
        found = {
            "sums": Value((steps, batch, KINDS[self.cell].sums, hidden), real),
            "hidden": Value((steps + 1, batch, maximum(sizes.recurrent, sizes.outputs)), carried),
        }
        if self.states == 2:
            found["cells"] = Value((steps + 1, batch, hidden), real)
        if self.projection or self.cell in ("gru", "augru"):  # between a step's two products
            found["inner"] = Value((steps, batch, hidden), carried)
        return found

    def check(self, ask: Checker) -> Shape:
        self._check_settings(ask)
        self._check_weights(ask)
        steps, batch, layers, directions, _, hidden, outputs, recurrent = self.sizes
        shapes = {
            "bias": ((layers, directions, KINDS[self.cell].sums, hidden), "layers, directions, biases, hidden"),
            "attention": ((steps, batch, 1), "steps, batch, 1"),
            "peephole": ((layers, directions, 3, hidden), "layers, directions, 3, hidden"),
            "projection": ((layers, directions, hidden, outputs), "layers, directions, hidden, outputs"),
        }
        for argument, (shape, axes) in shapes.items():
            if operand := getattr(self, argument):
                ask.shape(argument, operand.shape, shape, f"shape {shape}, which is ({axes})")
        if len(self.state) not in (0, self.states):
            expected = "a pair (hidden, cell)" if self.states == 2 else "one array"
            raise ask.error("state", f"{expected} for {self.cell}", [state.shape for state in self.state])
        for state, width, axis in zip(self.state, (recurrent, hidden), ("outputs", "hidden")):
            shape = (layers, directions, batch, width)
            ask.shape("state", state.shape, shape, f"shape {shape}, which is (layers, directions, batch, {axis})")
        return steps, batch, outputs * (2 if self.direction == "concat" else 1)

    def _check_settings(self, ask: Checker) -> None:
        kind = KINDS[ask.choice("cell", self.cell, KINDS)]
        ask.choice("direction", self.direction, DIRECTIONS)
        is_sigmoid = isinstance(self.activation, str) and self.activation == "sigmoid"
        self.activation = ask.choice("activation", "logistic" if is_sigmoid else self.activation, DERIVATIVES)
        if self.cell != "vanilla" and self.activation != "tanh":
            raise ask.error("activation", f"tanh, since the activations of {self.cell} are fixed", self.activation)
        self.alpha = ask.number("alpha", 0 if self.alpha is None else self.alpha)
        if self.alpha and self.activation != "relu":
            raise ask.error("alpha", "none, since only relu has a slope", self.alpha)
        if kind.attends and not self.attention:
            raise ask.error("attention", f"an array for {self.cell}", None)
        for argument in _OF_SOME_CELLS:
            is_taken = kind.attends if argument == "attention" else self.cell == "lstm"
            if (operand := getattr(self, argument)) and not is_taken:
                raise ask.error(argument, f"none for {self.cell}", operand.shape)

    def _check_weights(self, ask: Checker) -> None:
        ranks = {
            "src": "steps, batch, channels",
            "weights_layer": "layers, directions, channels, gates, hidden",
            "weights_iter": "layers, directions, outputs, gates, hidden",
            "projection": "layers, directions, hidden, outputs",
        }
        for argument, axes in ranks.items():
            if (operand := getattr(self, argument)) and len(operand.shape) != axes.count(",") + 1:
                raise ask.error(argument, f"a shape ({axes})", operand.shape)
        got = self.weights_layer.shape
        if not is_static(*got[:2]) or got[0] == 0:
            raise ask.error("weights_layer", "a fixed number of layers, at least 1, and of directions", got)
        steps, _, layers, _, _, hidden, outputs, recurrent = self.sizes
        directions, gates, channels = DIRECTIONS[self.direction], KINDS[self.cell].gates, self.src.shape[2]
        if layers > 1:
            expected = f"{outputs} channels, as the layers above the first get"
            ask.equal(channels, outputs, "src", expected, self.src.shape)
        may_differ = steps == 1 and not self.cell.endswith("gru")
        for argument, width in ("weights_layer", channels), ("weights_iter", recurrent if may_differ else outputs):
            shape = (layers, directions, width, gates, hidden)
            ask.shape(argument, getattr(self, argument).shape, shape, f"shape {shape}, which is ({ranks[argument]})")

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        """Each has the type of the float state that it follows on from, so that it can be given to the next call."""
        sizes = self.sizes
        types = map(float_type, self.state or [self.src] * self.states)
        widths = zip((sizes.outputs, sizes.hidden), types)
        states = [Value((sizes.layers, sizes.directions, sizes.batch, width), dtype) for width, dtype in widths]
        real, count = F64 if Node(self, result).has_f64 else F32, sizes.layers * sizes.directions
        keeps = self.keeps_workspace and self.carried_type(real).is_float
        return *states, *(value for _ in range(count * keeps) for value in self.tensors(real).values())

    def possible_stats(self, extras: tuple[Value, ...]) -> list[tuple[Value, ...]]:
        return [extras, extras[: self.states], extras[self.states :]]

    def lower(self, plan: Lowering) -> None:
        workspace, sizes = plan.node.extras[self.states :], self.sizes
        earlier, counts = plan.workspaces.get(self._identity(plan), ((), ()))  # `tw.backward.rnn` records a second pass
        if workspace and earlier and counts == [plan.write_counts[view.buffer] for view in earlier]:
            plan.views |= dict(zip(workspace, earlier))
            stacks = layers(plan, self, workspace)
        else:
            made = [plan.extra(number) for number in range(self.states, len(plan.node.extras))]
            stacks = forward(plan, self, workspace)
            plan.workspaces[self._identity(plan)] = made, [plan.write_counts[view.buffer] for view in made]
        row, channel = loop(0), loop(1)
        for number, state in enumerate(plan.node.extras[: self.states]):
            if plan.wants(state):
                plan.extra(number)
                for layer in (layer for stack in stacks for layer in stack):
                    last = at(layer.states[number], layer.last, row, channel)
                    copy(plan, state.shape[2:], at(state, *layer.index, row, channel), last)
        if plan.wants(plan.node.result):
            dst, tops = plan.result(like=[self.src]), [stack[-1] for stack in stacks]
            time, row, channel = map(loop, range(3))
            for number, joined in enumerate([[top] for top in tops] if self.direction == "concat" else [tops]):
                value = functools.reduce(Expr.__add__, (top.output(time, row, channel).read(plan) for top in joined))
                stores = self.finish_at(plan, dst, value, [time, row, channel + sizes.outputs * number])
                plan.add_map((sizes.steps, sizes.batch, sizes.outputs), *stores)

    def gradient(self, tape: Tape, diff: Value) -> Gradients:
        if not self.carried_type(F32).is_float:
            raise Unsupported("vjp: rnn cannot be differentiated in int8, which rounds the state at each step")
        diff_hidden, diff_cell, *_ = (*tape.extra_diffs[: self.states], None)
        settings = {field.name: getattr(self, field.name) for field in fields(Rnn) if field.init}
        operation = RnnBackward(**settings, diff=diff, diff_hidden=diff_hidden, diff_cell=diff_cell)
        operation.fpmath, operation.workspace = self.fpmath, tape.extras[self.states :]
        found: Gradients = dict(zip(operation.differentiated, tape.all(operation)))
        states = tuple(found.pop(f"state[{number}]", None) for number in range(len(self.state)))
        return {name: value for name, value in found.items() if name in self.inputs} | {"state": states}

    def _identity(self, plan: Lowering) -> tuple[Any, ...]:
        """Equal for ops whose forward passes are the same, until an operand is written."""
        operands = [getattr(self, name) for name in Rnn.operands]
        settings = self.cell, self.direction, self.activation, self.alpha, self.fpmath, plan.real
        versions = ((value, plan.write_counts[plan.views[value].buffer]) for value in leaves(operands).values())
        return outline(operands), *versions, *settings


@dataclass(eq=False, kw_only=True)
class RnnBackward(Rnn):
    """Its results are the gradients that `differentiated` names."""

    name = "rnn_backward"
    operands = (*Rnn.operands, "diff", "diff_hidden", "diff_cell", "workspace")
    variadic = "state", "workspace"
    optional = (*Rnn.optional, "diff_hidden", "diff_cell")
    diff: Value
    diff_hidden: Value | None
    diff_cell: Value | None
    workspace: tuple[Value, ...] = ()  # without it, the forward pass runs again
    gradient = Operation.gradient  # it has none

    @property
    def differentiated(self) -> list[str]:
        return ["src", *(name for name in self.inputs if name != "src")]

    def check(self, ask: Checker) -> Shape:
        return self.src.shape

    def result_type(self) -> DType:
        return F64 if any(value.dtype is F64 and not value.is_weak for value in leaves(self).values()) else F32

    def extra_results(self, result: Value) -> tuple[Value, ...]:
        return tuple(Value(self.inputs[name].shape, result.dtype) for name in self.differentiated[1:])

    def lower(self, plan: Lowering) -> None:
        stacks, wanted = (layers if self.workspace else forward)(plan, self, self.workspace), {}
        for number, (name, value) in enumerate(zip(self.differentiated, (plan.node.result, *plan.node.extras))):
            if plan.wants(value):
                plan.extra(number - 1) if number else plan.result()
                wanted[name] = value
        backward(plan, self, stacks, wanted)
