"""Recurrent networks step by step, with their gradients worked out by hand."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.core.arrays import Array
from tilewright.core.dtypes import F64
from tilewright.core.quantized import Quantized
from tilewright.primitives.rnn.rnn import Rnn, RnnBackward
from tilewright.reference.formulas import compute
from tilewright.reference.numbers import to_stored
from tilewright.reference.operands import Operands

State = tuple[Array, Any]  # hidden and cell
Pullback = Callable[[Array, Any], tuple[Array, Array, Any]]  # from a step's new state to its input and old state


@compute.register
def _forward(op: Rnn, read: Operands) -> tuple[Array, ...]:
    network = Network(op, read)
    dst = np.concatenate(network.tops, axis=2) if op.direction == "concat" else np.sum(network.tops, axis=0)
    # Its own backward pass starts from the operands, so it has nothing for a workspace.
    unknown = (np.full(tuple(map(read.size, value.shape)), np.nan) for value in read.node.extras[op.states :])
    return dst, *network.last[: op.states], *unknown


@compute.register
def _backward(op: RnnBackward, read: Operands) -> tuple[Array, ...]:
    network, diff = Network(op, read), read(op.diff)
    found = {name: np.zeros(tuple(map(read.size, value.shape))) for name, value in op.inputs.items()}
    found.setdefault("src", np.zeros(read.shape))
    given = op.diff_hidden, op.diff_cell
    last = [np.zeros_like(like) if x is None else read(x) for x, like in zip(given, network.last)]
    for direction, stack in enumerate(network.stacks):
        above = np.split(diff, 2, axis=2)[direction] if op.direction == "concat" else diff
        for level, layer in reversed([*enumerate(stack)]):
            below, dh, dc = np.zeros(read.shape), last[0][level, direction], last[1][level, direction]
            for time, back in reversed(layer.pullbacks):
                below[time], dh, dc = back(dh + above[time], dc)
            for name, share in (layer.diffs | {"state[0]": dh, "state[1]": dc}).items():
                if name in found:
                    found[name][... if name == "attention" else (level, direction)] += share
            above = below
        found["src"] += above
    return tuple(found[name] for name in op.differentiated)


class Network:
    def __init__(self, op: Rnn, read: Operands) -> None:
        src, given = read(op.src).astype(np.float64), [read(state) for state in op.state]
        names = ("weights_layer", "weights_iter", "bias", "peephole", "projection")
        weights = {name: read(getattr(op, name)) for name in names if getattr(op, name)}
        attention = read(op.attention) if op.attention else np.zeros((*src.shape[:2], 1))
        (steps, batch, _), (layers, directions, recurrent, _, size) = src.shape, weights["weights_iter"].shape
        outputs, rounded = weights["projection"].shape[3] if op.projection else size, _rounding(op, read)
        first = [*given, *[np.zeros((layers, directions, batch, n)) for n in (recurrent, size)][len(given) :]]
        self.last = [np.zeros((layers, directions, batch, n)) for n in (outputs, size)]
        self.stacks: list[list[Layer]] = [[] for _ in range(directions)]
        self.tops = []
        for direction, stack in enumerate(self.stacks):
            x, order = src, range(steps)[:: -1 if direction or op.direction == "right2left" else 1]
            for level in range(layers):
                layer = Layer(op, {name: w[level, direction] for name, w in weights.items()}, attention, rounded)
                y, h, c = np.zeros((steps, batch, outputs)), *(state[level, direction] for state in first)
                h = rounded(h.astype(np.float64))
                for time in order:
                    h, c = layer.step(time, x[time], h, c)
                    y[time] = h
                self.last[0][level, direction], self.last[1][level, direction], x = h, c, y
                stack.append(layer)
            self.tops.append(x)


def _rounding(op: Rnn, read: Operands) -> Callable[[Array], Array]:
    """What becomes of a value that is kept for a later product."""
    dtype = op.carried_type(F64)
    if dtype.is_float or not isinstance(op.src, Quantized):
        return lambda x: to_stored(x, dtype).astype(np.float64)
    scale, zero = read(op.src.scale).item(), read(op.src.zero_point).item() if op.src.zero_point else 0
    return lambda x: (to_stored(x / scale + zero, dtype).astype(np.float64) - zero) * scale


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


class Layer:
    """Each step leaves a pullback, which adds to the weights' `diffs`."""

    def __init__(self, op: Rnn, weights: dict[str, Array], attention: Array, rounded: Callable[[Array], Array]) -> None:
        self.op, self.attention, self.rounded = op, attention, rounded
        size = weights["weights_layer"].shape[2]
        biases = 1 if op.cell == "vanilla" else 3 if op.cell in ("gru", "augru") else 4
        self.weights = {"bias": np.zeros((biases, size)), "peephole": np.zeros((3, size))} | weights
        self.diffs = {name: np.zeros(w.shape) for name, w in (self.weights | {"attention": attention}).items()}
        self.pullbacks: list[tuple[int, Pullback]] = []

    def step(self, time: int, x: Array, h: Array, c: Any) -> State:
        if self.op.cell == "vanilla":
            (h, c), back = self._vanilla(x, h)
        else:
            (h, c), back = self._lstm(x, h, c) if self.op.cell == "lstm" else self._gru(time, x, h)
        self.pullbacks.append((time, back))
        return self.rounded(h), c

    def _sum(self, gate: int, x: Array, h: Array) -> Any:
        w = self.weights
        return x @ w["weights_layer"][:, gate] + h @ w["weights_iter"][:, gate] + w["bias"][gate]

    def _through(self, name: str, gate: int, factor: Array, diff: Array) -> Any:
        """Back through one product."""
        self.diffs[name][:, gate] += factor.T @ diff
        return diff @ self.weights[name][:, gate].T

    def _through_sums(self, x: Array, h: Array, diffs: list[Array]) -> tuple[Any, Any]:
        self.diffs["bias"][: len(diffs)] += np.sum(diffs, axis=1)
        dx = sum(self._through("weights_layer", gate, x, diff) for gate, diff in enumerate(diffs))
        return dx, sum(self._through("weights_iter", gate, h, diff) for gate, diff in enumerate(diffs))

    def _vanilla(self, x: Array, h: Array) -> tuple[State, Pullback]:
        z, alpha = self._sum(0, x, h), self.op.alpha
        y, derivative = {
            "tanh": (np.tanh(z), 1 / np.cosh(z) ** 2),
            "logistic": (_sigmoid(z), _sigmoid(z) * _sigmoid(-z)),
            "relu": (np.where(z > 0, z, alpha * z) if alpha else np.maximum(z, 0), np.where(z > 0, 1, alpha)),
        }[self.op.activation]
        return (y, 0), lambda dy, _: (*self._through_sums(x, h, [dy * derivative]), 0)

    def _lstm(self, x: Array, h: Array, c: Array) -> tuple[State, Pullback]:
        p, projection = self.weights["peephole"], self.weights.get("projection")
        i, f = _sigmoid(self._sum(0, x, h) + p[0] * c), _sigmoid(self._sum(1, x, h) + p[1] * c)
        g = np.tanh(self._sum(2, x, h))
        new = f * c + i * g
        o, squashed = _sigmoid(self._sum(3, x, h) + p[2] * new), np.tanh(new)
        y = self.rounded(o * squashed)

        def back(dy: Array, dc: Array) -> tuple[Array, Array, Array]:
            if projection is not None:
                self.diffs["projection"] += y.T @ dy
                dy = dy @ projection.T
            do = dy * squashed * o * (1 - o)
            dc = dc + dy * o * (1 - squashed**2) + do * p[2]
            di, df, dg = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)
            self.diffs["peephole"] += np.sum([di * c, df * c, do * new], axis=1)
            return *self._through_sums(x, h, [di, df, dg, do]), dc * f + di * p[0] + df * p[1]

        return (y if projection is None else y @ projection, new), back

    def _gru(self, time: int, x: Array, h: Array) -> tuple[State, Pullback]:
        w, is_linear, kept = self.weights, self.op.cell.startswith("lbr"), 1 - self.attention[time]
        u, r = _sigmoid(self._sum(0, x, h)), _sigmoid(self._sum(1, x, h))
        factor = h if is_linear else self.rounded(r * h)
        late = factor @ w["weights_iter"][:, 2] + (w["bias"][3] if is_linear else 0)
        o = np.tanh(x @ w["weights_layer"][:, 2] + w["bias"][2] + (r * late if is_linear else late))

        def back(dy: Array, _: Any) -> tuple[Array, Array, Any]:
            do, d_update = dy * (1 - kept * u) * (1 - o**2), dy * (h - o)
            d_factor = self._through("weights_iter", 2, factor, do * r if is_linear else do)
            dr, d_late = (do * late, d_factor) if is_linear else (d_factor * h, d_factor * r)
            self.diffs["attention"][time] -= (d_update * u).sum(axis=1, keepdims=True)
            self.diffs["bias"][2:] += np.sum([do, do * r][: 1 + is_linear], axis=1)
            dx, dh = self._through_sums(x, h, [d_update * kept * u * (1 - u), dr * r * (1 - r)])
            return dx + self._through("weights_layer", 2, x, do), dh + d_late + dy * kept * u, 0

        return (kept * u * h + (1 - kept * u) * o, 0), back
