"""Recurrent networks."""

from typing import Any, Unpack

from tilewright.api.keywords import Keywords
from tilewright.api.submit import submit
from tilewright.primitives.rnn.rnn import Rnn

__all__ = ["rnn"]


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
    """Returns `(dst, state)`; an LSTM's state is `(hidden, cell)`, and an absent one is zeros.

    `src` is (steps, batch, channels), the weights (layers, directions, channels, gates, hidden), `bias` (layers,
    directions, gates, hidden) and a state (layers, directions, batch, hidden). Each direction is a stack of layers of
    its own, and the two are joined only at the top.
    """
    operation = Rnn(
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
    dst, *states = submit(operation, keywords)
    return dst, tuple(states) if len(states) == 2 else states[0]
