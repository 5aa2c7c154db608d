"""Recurrent networks."""

from typing import Any, Unpack

from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.primitives.rnn.rnn import Rnn


def rnn(
    src: Any,
    cell: str,
    weights_layer: Any,
    weights_iter: Any,
    bias: Any = None,
    *,
    state: Any = None,
    direction: str = "left2right",
    activation: str = "tanh",
    alpha: float | None = None,
    attention: Any = None,
    peephole: Any = None,
    projection: Any = None,
    **keywords: Unpack[Keywords],
) -> tuple[Any, Any]:
    """Runs a recurrent network over T steps of N sequences. It has L layers, D directions, G gates and H hidden values.

    Args:
        src: (T, N, C). Several layers need C = P, where P is H unless there is a projection.
        cell: "vanilla" (G = 1), "lstm" (G = 4), or "gru", "lbr_gru", "augru" or "lbr_augru" (G = 3).
        weights_layer, weights_iter: (L, D, C, G, H) and (L, D, P, G, H), with the gates in oneDNN's order.
        bias: (L, D, G, H). The "lbr_" cells have four gates of bias.
        state: (L, D, N, P), zeros by default. An LSTM's is `(hidden, cell)`, and its `cell` is (L, D, N, H).
        direction: "left2right", "right2left", or both, joined after the last layer by "concat" or "sum".
        activation, alpha: for "vanilla": "tanh", "logistic", or "relu" with the slope `alpha` below 0.
        attention: (T, N, 1), for the AUGRUs.
        peephole, projection: (L, D, 3, H) and (L, D, H, P), for an LSTM.
        keywords: the shared ones, in `help(tw)`. They apply to `dst`.
    Returns: `(dst, state)`, with the state after the last step. `dst` is (T, N, P), or (T, N, 2 * P) for "concat".
    """
    op = Rnn(
        src=src,
        weights_layer=weights_layer,
        weights_iter=weights_iter,
        bias=bias,
        state=() if state is None else tuple(state) if isinstance(state, tuple | list) else (state,),
        attention=attention,
        peephole=peephole,
        projection=projection,
        cell=cell,
        direction=direction,
        activation=activation,
        alpha=alpha,
    )
    dst, *states = submit(op, keywords)
    return dst, tuple(states) if len(states) == 2 else states[0]
