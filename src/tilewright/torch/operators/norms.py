"""The norms and their gradients. Torch saves `1 / sqrt(variance + eps)`, which gives a variance that needs no eps."""

from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.core.dims import Dim, product
from tilewright.ops.shapes import flattened, reshaped
from tilewright.torch.operators.promotion import cast, wide
from tilewright.torch.operators.rule import AtenContext, need, need_floats, rule, type_of


def _as_results(ctx: AtenContext, *values: Any) -> list[Any]:
    """Those that torch asks for, in its shapes and types."""
    return [
        None if wanted is None else cast(reshaped(x, ctx.sizes.shape(wanted.shape)), type_of(wanted))
        for x, wanted in zip(values, ctx.node.meta["val"])
    ]


def _with_statistics(ctx: AtenContext, eps: float, dst: Any, mean: Any, variance: Any) -> list[Any]:
    need_floats(ctx)
    return _as_results(ctx, dst, mean, (variance + eps) ** -0.5)


def _variance(rstd: Any) -> Any:
    return tw.eltwise(rstd, "pow", 1, -2, dtype=wide(type_of(rstd)))


def _parameters(scale: Any, x: Any, count: Dim) -> tuple[Any, Any]:
    """A scale and a shift, so that both get gradients. No gradient depends on the shift's values."""
    scale = tw.broadcast_to(1, (count,), dtype=wide(type_of(x))) if scale is None else reshaped(scale, (count,))
    return scale, scale


@rule("native_layer_norm")
def _layer_norm(ctx: AtenContext, x: Any, shape: Sequence[Dim], /, weight: Any, bias: Any, eps: float) -> Any:
    rows = (None if item is None else flattened(item, -len(shape)) for item in (x, weight, bias))
    return _with_statistics(ctx, eps, *tw.layer_norm(*rows, eps=eps, return_stats=True))


@rule("native_layer_norm_backward", ignores="bias output_mask")
def _layer_norm_backward(ctx: AtenContext, diff: Any, x: Any, shape: Any, /, mean: Any, rstd: Any, weight: Any) -> Any:
    diff, x = (flattened(item, -len(shape)) for item in (diff, x))
    stats = reshaped(mean, x.shape[:-1]), reshaped(_variance(rstd), x.shape[:-1])
    return _as_results(ctx, *tw.backward.layer_norm(diff, x, *_parameters(weight, x, x.shape[-1]), eps=0, stats=stats))


def _need_own_sizes(x: Any, *sizes: Dim) -> None:
    need(sizes == (*x.shape[:2], product(x.shape[2:])), "a group norm over the tensor's own sizes")


@rule("native_group_norm")
def _group_norm(
    ctx: AtenContext, x: Any, /, weight: Any, bias: Any, N: Dim, C: Dim, HxW: Dim, group: int, eps: float
) -> Any:
    _need_own_sizes(x, N, C, HxW)
    return _with_statistics(ctx, eps, *tw.group_norm(x, group, weight, bias, eps=eps, return_stats=True))


@rule("native_group_norm_backward", ignores="output_mask")
def _group_norm_backward(
    ctx: AtenContext, diff: Any, x: Any, /, mean: Any, rstd: Any, weight: Any, N: Dim, C: Dim, HxW: Dim, group: int
) -> Any:
    _need_own_sizes(x, N, C, HxW)
    parameters, stats = _parameters(weight, x, C), (mean, _variance(rstd))
    return _as_results(ctx, *tw.backward.group_norm(diff, x, group, *parameters, eps=0, stats=stats))


@rule("_native_batch_norm_legit_no_training", ignores="momentum")
def _batch_norm(ctx: AtenContext, x: Any, weight: Any, bias: Any, mean: Any, var: Any, /, eps: float) -> Any:
    need_floats(ctx)
    dst = tw.batch_norm(x, weight, bias, mean=mean, variance=var, eps=eps)
    if ctx.shape_of(1) != (0,):  # on a GPU
        return _with_statistics(ctx, eps, dst, mean, cast(var, wide(type_of(var))))
    return _as_results(ctx, dst, *[tw.broadcast_to(0.0, (0,))] * 2)


@rule("_native_batch_norm_legit.no_stats", ignores="momentum")
def _batch_norm_alone(ctx: AtenContext, x: Any, /, weight: Any, bias: Any, training: bool, eps: float) -> Any:
    need(training, "a batch norm in training, or with running statistics")
    return _with_statistics(ctx, eps, *tw.batch_norm(x, weight, bias, eps=eps, return_stats=True))


@rule("_native_batch_norm_legit_functional")
def _batch_norm_updating(
    ctx: AtenContext, x: Any, scale: Any, bias: Any, mean: Any, var: Any, /, training: bool, momentum: float, eps: float
) -> Any:
    if not training:
        return *_batch_norm(ctx, x, scale, bias, mean, var, eps), mean, var
    dst, batch_mean, batch_var = tw.batch_norm(x, scale, bias, eps=eps, return_stats=True)
    count = product((x.shape[0], *x.shape[2:]))
    updated = [
        tw.binary(new * momentum, cast(old, type_of(new)) * (1 - momentum), "add", dtype=old.dtype)
        for old, new in ((mean, batch_mean), (var, batch_var * count / (count - 1)))
    ]
    return *_with_statistics(ctx, eps, dst, batch_mean, batch_var), *updated


@rule("native_batch_norm_backward", ignores="output_mask")
def _batch_norm_backward(
    ctx: AtenContext,
    diff: Any,
    x: Any,
    /,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    save_mean: Any,
    save_invstd: Any,
    train: bool,
    eps: float,
) -> Any:
    if train:
        given = {"eps": 0, "stats": (save_mean, _variance(save_invstd))}
    else:
        given = {"eps": eps, "mean": running_mean, "variance": running_var}
    return _as_results(ctx, *tw.backward.batch_norm(diff, x, *_parameters(weight, x, x.shape[1]), **given))
