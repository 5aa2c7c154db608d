"""The losses that torch's decompositions do not serve."""

from typing import Any

import tilewright.api.operations as tw
from tilewright.api.movement import iota
from tilewright.api.norms import reduce
from tilewright.api.submit import submit
from tilewright.core.dims import Dim
from tilewright.core.dtypes import BOOL
from tilewright.primitives.elementwise.guard import Guard
from tilewright.torch.operators.promotion import cast, wide
from tilewright.torch.operators.rule import AtenContext, along, need_floats, rule

_REDUCTIONS = None, "mean", "sum"  # by torch's numbers for them


def _probabilities(x: Any, name: str) -> Any:
    message = f"torch.compile: binary_cross_entropy: {name}: expected each from 0 to 1, got one outside"
    return submit(Guard(x, ~((x >= 0) & (x <= 1)), message), {})


@rule("binary_cross_entropy")
def _binary_cross_entropy(call: AtenContext, x: Any, /, target: Any, weight: Any, reduction: int) -> Any:
    need_floats(call, x, target)
    x, target = (cast(_probabilities(*pair), wide(call.dtype)) for pair in ((x, "input"), (target, "target")))
    no, yes = (tw.binary(log, -100, "max") for log in (tw.eltwise(-x, "log1p"), tw.eltwise(x, "log")))
    losses = (target - 1) * no - target * yes
    losses = losses if weight is None else losses * weight
    algorithm = _REDUCTIONS[reduction]
    return cast(reduce(losses, algorithm) if algorithm else losses, call.dtype)


@rule("nll_loss_backward nll_loss2d_backward", ignores="self")
def _nll_loss_backward(
    call: AtenContext, diff: Any, /, target: Any, weight: Any, reduction: int, ignore_index: Dim, total_weight: Any
) -> Any:
    rank = len(call.shape)
    axis, counts = min(1, rank - 1), target != ignore_index
    diff = diff / total_weight if _REDUCTIONS[reduction] == "mean" else diff
    if weight is not None:
        diff = diff * tw.gather(weight, tw.select(counts, target, 0))
    column = along(axis, None, rank)
    is_target = tw.binary(iota(call.shape, axis), target[column], "eq", dtype=BOOL)
    return tw.select(is_target, tw.select(counts, -diff, 0)[column], 0, dtype=call.dtype)
