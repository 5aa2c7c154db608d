"""The losses that torch's decompositions do not serve."""

from typing import Any

import tilewright as tw
from tilewright.core.dims import Dim
from tilewright.core.dtypes import BOOL
from tilewright.ops.shapes import indexed
from tilewright.ops.tracing import guarded
from tilewright.torch.operators.promotion import cast, wide
from tilewright.torch.operators.rule import AtenContext, need_floats, rule

_REDUCTIONS = None, "mean", "sum"  # by torch's numbers for them


def _probabilities(x: Any, name: str) -> Any:
    message = f"torch.compile: binary_cross_entropy: {name}: expected each from 0 to 1, got one outside"
    return guarded(x, ~((x >= 0) & (x <= 1)), message)


@rule("binary_cross_entropy")
def _binary_cross_entropy(ctx: AtenContext, x: Any, /, target: Any, weight: Any, reduction: int) -> Any:
    need_floats(ctx, x, target)
    x, target = (cast(_probabilities(*pair), wide(ctx.dtype)) for pair in ((x, "input"), (target, "target")))
    no, yes = (tw.binary(log, -100, "max") for log in (tw.eltwise(-x, "log1p"), tw.eltwise(x, "log")))
    losses = (target - 1) * no - target * yes
    losses = losses if weight is None else losses * weight
    algorithm = _REDUCTIONS[reduction]
    return cast(tw.reduce(losses, algorithm) if algorithm else losses, ctx.dtype)


@rule("nll_loss_backward nll_loss2d_backward", ignores="self")
def _nll_loss_backward(
    ctx: AtenContext, diff: Any, /, target: Any, weight: Any, reduction: int, ignore_index: Dim, total_weight: Any
) -> Any:
    axis, counts = min(1, len(ctx.shape) - 1), target != ignore_index
    diff = diff / total_weight if _REDUCTIONS[reduction] == "mean" else diff
    if weight is not None:
        diff = diff * tw.gather(weight, tw.select(counts, target, 0))
    is_target = tw.binary(tw.iota(ctx.shape, axis), indexed(target, axis, None), "eq", dtype=BOOL)
    return tw.select(is_target, indexed(tw.select(counts, -diff, 0), axis, None), 0, dtype=ctx.dtype)
