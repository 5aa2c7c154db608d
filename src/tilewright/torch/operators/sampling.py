"""Sampling an image at a grid of places."""

from typing import Any

import tilewright as tw
from tilewright.ops.sampling import grid_sample
from tilewright.torch.operators.promotion import cast
from tilewright.torch.operators.rule import AtenContext, need, need_cpu, need_floats, rule

# By torch's numbers for them.
_MODES, _PADDINGS = dict(enumerate(("linear", "nearest", "cubic"))), dict(enumerate(("zeros", "border", "reflection")))


@rule("grid_sampler_2d grid_sampler_3d")
def _sample(ctx: AtenContext, x: Any, grid: Any, mode: int, padding: int, /, align_corners: bool) -> Any:
    need_floats(ctx, x, grid)
    need(mode in _MODES and padding in _PADDINGS and (mode != 2 or x.ndim == 4), "one of the documented modes")
    return cast(grid_sample(x, grid, _MODES[mode], _PADDINGS[padding], align_corners, reads_idle=True), ctx.dtype)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward", ignores="output_mask")
def _sample_backward(
    ctx: AtenContext, diff: Any, x: Any, grid: Any, mode: int, padding: int, /, align_corners: bool
) -> Any:
    need_cpu(ctx)
    return tw.vjp(lambda x, grid: _sample(ctx, x, grid, mode, padding, align_corners), x, grid)[1](diff)
