"""RNN, GRU and LSTM."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.core.errors import invalid
from tilewright.onnx.node import Node, operator

_GATES = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 2, 3, 1]}  # where ONNX has each of ours
_USUAL = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_DIRECTIONS = {"forward": "left2right", "reverse": "right2left", "bidirectional": "concat"}


@operator(*_GATES)
def _recurrent(node: Node) -> tuple[Any, ...]:
    def by_time(x: Any) -> Any:
        return x.transpose(1, 0, 2) if node.get("layout") else x

    x, (directions, _, hidden) = by_time(node[0]), node[2].shape
    steps, batch, _ = x.shape
    zeros = tw.broadcast_to(0.0, (directions, batch, hidden), dtype=x.dtype)
    places = (5, 6) if node.kind == "LSTM" else (5,)
    state = [(by_time(node[place]) if node.has(place) else zeros)[None] for place in places]
    lengths, settings = node.sizes(4) if node.has(4) else [], _settings(node, directions, hidden)

    def run(x: Any, state: list[Any]) -> list[Any]:
        if x.shape[0] == 0:  # as in ONNX Runtime, the first state is not passed on
            shapes = (0, x.shape[1], directions * hidden), *(s.shape for s in state)
            return [tw.broadcast_to(0.0, shape, dtype=x.dtype) for shape in shapes]
        result, last = tw.rnn(x, state=tuple(state) if state[1:] else state[0], **settings)
        return [result, *(last if state[1:] else [last])]

    if all(length == steps for length in lengths):
        result, *state = run(x, state)
    else:  # each row by itself
        if len(lengths) != batch or not all(0 <= length <= steps for length in lengths):
            raise invalid("sequence_lens", f"{batch} lengths from 0 to {steps}", lengths)
        node.scope.spend(batch)
        rows = [run(x[:n, row : row + 1], [s[:, :, row : row + 1] for s in state]) for row, n in enumerate(lengths)]
        results, *parts = zip(*rows)
        result = tw.concat([tw.pad(y, [(0, steps - y.shape[0]), (0, 0), (0, 0)]) for y in results], 1)
        state = [tw.concat(part, 2) for part in parts]
    result = result.reshape(steps, batch, directions, hidden)
    return result.transpose((1, 0, 2, 3) if node.get("layout") else (0, 2, 1, 3)), *(by_time(s[0]) for s in state)


def _settings(node: Node, directions: int, hidden: int) -> dict[str, Any]:
    node.refuse("clip", "input_forget")
    node.ignore("activation_alpha", "activation_beta")  # none of the activations below takes them
    node.ignore("output_sequence")  # it only says whether the first output is optional
    if node.get("hidden_size", hidden) != hidden:
        raise invalid("hidden_size", f"{hidden}, as the weights have", node.get("hidden_size"))
    gates = np.array(_GATES[node.kind])

    def weights(place: int) -> Any:
        return tw.gather(node[place].reshape(directions, len(gates), hidden, -1), gates, 1).transpose(0, 3, 1, 2)[None]

    settings = {"weights_layer": weights(1), "weights_iter": weights(2), "cell": node.kind.lower()}
    settings["direction"] = node.choice("direction", _DIRECTIONS)
    activations = [name.lower() for name in node.get("activations", ())]
    if node.kind == "RNN" and {*activations[:directions]} in ({"tanh"}, {"relu"}, {"sigmoid"}):
        settings |= {"cell": "vanilla", "activation": activations[0].replace("sigmoid", "logistic")}
    elif activations not in ([], _USUAL.get(node.kind, []) * directions):
        raise tw.Unsupported(f"activations={activations} are not supported")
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
