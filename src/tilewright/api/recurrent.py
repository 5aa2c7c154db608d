"""Recurrent networks."""

from typing import Any, Unpack

from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.compiler.tracing.active import active
from tilewright.primitives.base.checks import Checker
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
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> tuple[Any, ...]:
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
        return_stats: whether to return a third item, with which `tw.backward.rnn` on the same engine need not run
            the network again.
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
        # In a trace the workspace costs nothing, and `vjp` may come to want it.
        keeps_workspace=Checker("rnn", []).flag("return_stats", return_stats) or active.get() is not None,
    )
    dst, *extras = submit(op, keywords)
    states = tuple(extras[:2]) if op.states == 2 else extras[0]
    return (dst, states, tuple(extras[op.states :])) if return_stats else (dst, states)
