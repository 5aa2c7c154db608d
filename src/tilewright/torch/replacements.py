"""The calls that torch's tracing decomposes otherwise than eager mode computes them, before any rule sees them.

In Dynamo's graph each is replaced by a function that keeps eager mode's meaning.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule

F = torch.nn.functional


def replace_calls(module: GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, GraphModule):
            calls = [node for node in part.graph.nodes if node.op.startswith("call_") and node.target in _REPLACEMENTS]
            for node in calls:
                node.op, node.target = "call_function", _REPLACEMENTS[node.target]
            if calls:
                part.recompile()


def _bernoulli(input: torch.Tensor, *p: Any, **keywords: Any) -> torch.Tensor:
    """It draws in the order of the axes, but is traced to the same operator as `bernoulli_`, which does not."""
    return torch.bernoulli(input.contiguous(), *p, **keywords)


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """A class out of range is an error, and not a row of zeros."""
    if num_classes > 0:
        input = torch.arange(num_classes, device=input.device).index_select(0, input.flatten()).view(input.shape)
    return F.one_hot(input, num_classes)


def _softshrink(input: torch.Tensor, lambd: float = 0.5) -> torch.Tensor:
    """A NaN passes its gradient on."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    return torch.where(x.isnan(), x, F.softshrink(x, lambd)).to(input.dtype)


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    traced = F.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    factors = None if recompute_scale_factor else scale_factor
    factors = factors if isinstance(factors, list | tuple) else [factors] * (input.ndim - 2)
    if mode == "nearest" and any(factor and factor % 1 for factor in factors) and _rounds_factors(input, traced):
        sizes = zip(input.shape[2:], traced.shape[2:], factors)
        whole = [1.0 if count == n else 2.0 if count == 2 * n else factor for n, count, factor in sizes]
        return F.interpolate(input, scale_factor=whole)
    if not mode.endswith("linear") or antialias or not input.is_floating_point():
        return traced
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    for axis in reversed(range(2, x.ndim)):
        x = _linear_along(x, axis, traced.shape[axis], factors[axis - 2], bool(align_corners))
    return x.to(input.dtype).contiguous(memory_format=suggest_memory_format(traced))


def _upsample_bilinear(input: torch.Tensor, size: Any = None, scale_factor: Any = None) -> torch.Tensor:
    return _interpolate(input, size, scale_factor, "bilinear", align_corners=True)


def _rounds_factors(x: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether eager mode takes the kernel that goes by the sizes alone, where an axis stays as it is or doubles."""
    is_small = x.ndim == 4 and sum(result.shape[2:]) <= 128
    return x.is_cpu and (is_small or (suggest_memory_format(x) != torch.contiguous_format and x.shape[1] > 3))


def _linear_along(x: torch.Tensor, axis: int, count: int, factor: float | None, align_corners: bool) -> torch.Tensor:
    """Two pixels are weighted and added. Torch's tracing weights their difference, which turns an infinity to NaN."""
    extent, places = x.shape[axis], torch.arange(count, dtype=x.dtype, device=x.device)
    if count == extent:
        return x + x * 0
    if align_corners:
        places = places * ((extent - 1) / (count - 1) if count > 1 else 0)
    else:
        places = ((places + 0.5) * (1 / factor if factor else extent / count) - 0.5).clamp(min=0)
    first = places.long().clamp(max=extent - 1)
    weight = (places - first).clamp(0, 1).view(-1, *[1] * (x.ndim - 1 - axis))
    before, after = (x.index_select(axis, index) for index in (first, (first + 1).clamp(max=extent - 1)))
    return before * (1 - weight) + after * weight


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(("bernoulli", torch.bernoulli, torch.ops.aten.bernoulli.p), _bernoulli),
    **dict.fromkeys((F.interpolate, F.upsample, F.upsample_nearest), _interpolate),
    F.upsample_bilinear: _upsample_bilinear,
    F.one_hot: _one_hot,
    F.softshrink: _softshrink,
}
