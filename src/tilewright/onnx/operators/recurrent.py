"""RNN, GRU and LSTM. The usual forms are `tw.rnn`, and any other is a loop over its steps."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.errors import invalid
from tilewright.onnx.bounds import assume_equal
from tilewright.onnx.node import Node, operator
from tilewright.onnx.values import INT64, in_type
from tilewright.ops.numpy.operands import widened
from tilewright.ops.tracing import guarded

_GATES = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 2, 3, 1]}  # where ONNX has each of ours
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_DIRECTIONS = {"forward": "left2right", "reverse": "right2left", "bidirectional": "concat"}
# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (tw.relu, ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: tw.eltwise(x, "logistic"), ()),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "softplus": (lambda x: tw.eltwise(x, "soft_relu"), ()),
    "elu": (lambda alpha, x: tw.eltwise(x, "elu", alpha), (1,)),
    "leakyrelu": (lambda alpha, x: tw.eltwise(x, "relu", alpha), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: tw.select(x <= alpha, 0, x), (1,)),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (1, 0)),
    "scaledtanh": (lambda alpha, beta, x: np.tanh(x * beta) * alpha, (1, 1)),
    "hardsigmoid": (lambda alpha, beta, x: tw.eltwise(x, "hardsigmoid", alpha, beta), (0.2, 0.5)),
}


@operator(*_GATES)
def _recurrent(node: Node) -> tuple[Any, ...]:
    def by_time(x: Any) -> Any:
        return x.transpose(1, 0, 2) if node.get("layout") else x

    x, directions, hidden = by_time(node[0]), 1 + (node.get("direction") == "bidirectional"), node[2].shape[2]
    steps, batch, _ = x.shape
    assume_equal(node.get("hidden_size", hidden), hidden, "hidden_size")
    assume_equal(node[2].shape[0], directions, "the number of directions")
    node.choice("direction", _DIRECTIONS)
    node.ignore("output_sequence")  # it only says whether the first output is optional
    zeros = tw.broadcast_to(0.0, (directions, batch, hidden), dtype=x.dtype)
    state = [by_time(node[place]) if node.has(place) else zeros for place in (5, 6)[: 1 + (node.kind == "LSTM")]]
    usual = _USUAL[node.kind] * directions
    names = [name.lower() for name in node.get("activations", usual)][: directions if node.kind == "RNN" else None]
    if len(names) != len(usual) or not {*names} <= _ACTIVATIONS.keys():
        raise invalid("activations", f"{len(usual)} among {', '.join(_ACTIVATIONS)}", node.get("activations"))
    functions = _activations(node, names)
    is_usual = names == usual or (node.kind == "RNN" and {*names} in ({"relu"}, {"sigmoid"}))
    is_plain = is_usual and node.get("clip") is None and not node.get("input_forget")
    if steps == 0:  # as in ONNX Runtime, the first state is not passed on
        node.ignore(1, 3, 4, 7, "linear_before_reset", "input_forget", "clip")
        result, state = zeros[None][:0], [zeros] * len(state)
    elif is_plain and _is_full(node, steps):
        first = tuple(each[None] for each in state)
        result, last = tw.rnn(x, state=first, **_settings(node, directions, hidden, names[0]))
        result = result.reshape(steps, batch, directions, hidden).transpose(0, 2, 1, 3)
        state = [each[0] for each in (last if first[1:] else [last])]
    else:
        count, lengths = len(_USUAL[node.kind]), _lengths(node, steps, batch)
        ways = [_looped(node, x, state, way, functions[way * count :], lengths) for way in range(directions)]
        result, *state = (in_type(np.stack(parts, -3), x.dtype) for parts in zip(*ways))
    return result.transpose(2, 0, 1, 3) if node.get("layout") else result, *map(by_time, state)


def _activations(node: Node, names: list[str]) -> list[Callable[[Any], Any]]:
    """Those that take an alpha or a beta use up the attribute's values in turn."""
    given = [iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    chosen = map(_ACTIVATIONS.__getitem__, names)
    return [functools.partial(function, *map(next, given, defaults)) for function, defaults in chosen]


def _is_full(node: Node, steps: Any) -> bool:
    """Whether every sequence is known to have all the steps."""
    return not node.has(4) or (isinstance(node.raw(4), np.ndarray) and all(n == steps for n in node.raw(4).flat))


def _lengths(node: Node, steps: Any, batch: Any) -> Any:
    if not node.has(4):
        return tw.broadcast_to(steps, (batch, 1), dtype=INT64)
    lengths = in_type(node[4], INT64).reshape(batch, 1)
    return guarded(lengths, (lengths < 0) | (lengths > steps), "sequence_lens: expected 0 to the number of steps")


def _settings(node: Node, directions: int, hidden: int, activation: str) -> dict[str, Any]:
    gates = np.array(_GATES[node.kind])

    def weights(place: int) -> Any:
        return tw.gather(node[place].reshape(directions, len(gates), hidden, -1), gates, 1).transpose(0, 3, 1, 2)[None]

    settings = {"weights_layer": weights(1), "weights_iter": weights(2), "cell": node.kind.lower()}
    settings["direction"] = node.choice("direction", _DIRECTIONS)
    if node.kind == "RNN":
        settings |= {"cell": "vanilla", "activation": activation}
    if node.get("linear_before_reset"):
        settings["cell"] = "lbr_gru"
    if node.has(3):
        biases = tw.gather(node[3].reshape(directions, 2, len(gates), hidden), gates, 2)
        layer, again = biases[:, 0], biases[:, 1]
        apart = [layer[:, :2] + again[:, :2], layer[:, 2:], again[:, 2:]] if settings["cell"] == "lbr_gru" else None
        settings["bias"] = (tw.concat(apart, 1) if apart else layer + again)[None]
    if node.has(7):
        settings["peephole"] = tw.gather(node[7].reshape(1, directions, 3, hidden), np.array([0, 2, 1]), 2)
    return settings


def _looped(node: Node, x: Any, first: list[Any], way: int, functions: list[Any], lengths: Any) -> list[Any]:
    """In one direction: the outputs, and the last state. A sequence keeps its state at the steps that it lacks."""
    (steps, batch, _), hidden, longest = x.shape, first[0].shape[2], np.max(lengths, initial=0)
    sums = widened(x) @ widened(node[1][way]).T
    sums = sums + node[3][way].reshape(2, -1)[0] if node.has(3) else sums

    def turn(carried: tuple[Any, ...]) -> tuple[Any, ...]:
        number, outputs, *state = carried
        time = longest - 1 - number if way or node.get("direction") == "reverse" else number
        new, is_inside = _step(node, way, functions, sums[time], *state), time < lengths
        outputs[time] = tw.select(is_inside, new[0], 0)
        return number + 1, outputs, *(tw.select(is_inside, *pair) for pair in zip(new, state))

    outputs = tw.broadcast_to(0.0, (steps, batch, hidden), dtype=sums.dtype).copy()
    state = (tw.select(lengths > 0, widened(each[way]), 0) for each in first)
    return [*tw.while_loop(lambda carried: carried[0] < longest, turn, (0, outputs, *state))[1:]]


def _step(node: Node, way: int, functions: list[Any], sums: Any, h: Any, c: Any = None) -> list[Any]:
    """The next state. `sums` has the input's share of each gate."""
    hidden, clip = h.shape[1], node.get("clip")

    def recurrent(h: Any, gates: slice = slice(None)) -> Any:
        total = h @ widened(node[2][way].reshape(-1, hidden, hidden)[gates]).reshape(-1, hidden).T
        return total + node[3][way].reshape(2, -1, hidden)[1, gates].reshape(-1) if node.has(3) else total

    def gate(function: int, x: Any) -> Any:
        return functions[function](x if clip is None else tw.eltwise(x, "clip", -clip, clip))

    if node.kind == "RNN":
        return [gate(0, sums + recurrent(h))]
    if node.kind == "GRU":
        both = gate(0, sums[:, : 2 * hidden] + recurrent(h, slice(2)))
        update, reset, last = both[:, :hidden], both[:, hidden:], slice(2, 3)
        again = reset * recurrent(h, last) if node.get("linear_before_reset") else recurrent(reset * h, last)
        return [(1 - update) * gate(1, sums[:, 2 * hidden :] + again) + update * h]
    totals = (sums + recurrent(h)).reshape(h.shape[0], 4, hidden)

    def peeping(number: int, c: Any) -> Any:
        return gate(
            0, totals[:, number] + node[7][way].reshape(3, -1)[number] * c if node.has(7) else totals[:, number]
        )

    takes = peeping(0, c)
    c = (1 - takes if node.get("input_forget") else peeping(2, c)) * c + takes * gate(1, totals[:, 3])
    return [peeping(1, c) * functions[2](c), c]
