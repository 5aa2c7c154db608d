"""The norms and their gradients. Torch saves `1 / sqrt(variance + eps)`, which gives a variance that needs no eps."""

from collections.abc import Sequence
from typing import Any

import tilewright.api.norms as tw
from tilewright.api import backward
from tilewright.api.movement import broadcast_to
from tilewright.api.operations import binary, eltwise
from tilewright.core.dims import Dim, product
from tilewright.torch.operators.movement import reshaped
from tilewright.torch.operators.promotion import cast, wide
from tilewright.torch.operators.rule import AtenContext, need, need_floats, rule, type_of


def _as_results(call: AtenContext, *values: Any) -> list[Any]:
    return [cast(reshaped(x, call.shape_of(n)), type_of(call.results[n])) for n, x in enumerate(values)]


def _with_statistics(call: AtenContext, eps: float, dst: Any, mean: Any, variance: Any) -> list[Any]:
    need_floats(call)
    return _as_results(call, dst, mean, (variance + eps) ** -0.5)


def _variance(inverse: Any) -> Any:
    return eltwise(inverse, "pow", 1, -2, dtype=wide(type_of(inverse)))


def _gradients(call: AtenContext, gradients: Sequence[Any]) -> list[Any]:
    """Those that torch asks for, in its shapes and types."""
    return [
        None if wanted is None else cast(reshaped(found, call.sizes.shape(wanted.shape)), type_of(wanted))
        for found, wanted in zip(gradients, call.node.meta["val"])
    ]


def _parameters(scale: Any, x: Any, count: Dim) -> tuple[Any, Any]:
    """A scale and a shift, so that both get gradients. No gradient depends on the shift's values."""
    scale = broadcast_to(1, (count,), dtype=wide(type_of(x))) if scale is None else reshaped(scale, (count,))
    return scale, scale


def _rows(x: Any, axes: Sequence[Dim]) -> Any:
    """With these last axes as one."""
    return None if x is None else reshaped(x, (*x.shape[: x.ndim - len(axes)], product(axes)))


@rule("native_layer_norm")
def _layer_norm(
    call: AtenContext, x: Any, /, normalized_shape: Sequence[Dim], weight: Any, bias: Any, eps: float
) -> Any:
    results = tw.layer_norm(*(_rows(item, normalized_shape) for item in (x, weight, bias)), eps=eps, return_stats=True)
    return _with_statistics(call, eps, *results)


@rule("native_layer_norm_backward", ignores="bias output_mask")
def _layer_norm_backward(
    call: AtenContext, diff: Any, x: Any, /, normalized_shape: Sequence[Dim], mean: Any, rstd: Any, weight: Any
) -> Any:
    diff, x = _rows(diff, normalized_shape), _rows(x, normalized_shape)
    stats = reshaped(mean, x.shape[:-1]), reshaped(_variance(rstd), x.shape[:-1])
    return _gradients(call, backward.layer_norm(diff, x, *_parameters(weight, x, x.shape[-1]), eps=0, stats=stats))


def _need_own_sizes(x: Any, *sizes: Dim) -> None:
    need(sizes == (*x.shape[:2], product(x.shape[2:])), "a group norm over the tensor's own sizes")


@rule("native_group_norm")
def _group_norm(
    call: AtenContext, x: Any, /, weight: Any, bias: Any, N: Dim, C: Dim, HxW: Dim, group: int, eps: float
) -> Any:
    _need_own_sizes(x, N, C, HxW)
    return _with_statistics(call, eps, *tw.group_norm(x, group, weight, bias, eps=eps, return_stats=True))


@rule("native_group_norm_backward", ignores="output_mask")
def _group_norm_backward(
    call: AtenContext, diff: Any, x: Any, /, mean: Any, rstd: Any, weight: Any, N: Dim, C: Dim, HxW: Dim, group: int
) -> Any:
    _need_own_sizes(x, N, C, HxW)
    parameters, stats = _parameters(weight, x, C), (mean, _variance(rstd))
    return _gradients(call, backward.group_norm(diff, x, group, *parameters, eps=0, stats=stats))


@rule("_native_batch_norm_legit_no_training", ignores="momentum")
def _batch_norm(
    call: AtenContext, x: Any, /, weight: Any, bias: Any, running_mean: Any, running_var: Any, eps: float
) -> Any:
    need_floats(call)
    dst = tw.batch_norm(x, weight, bias, mean=running_mean, variance=running_var, eps=eps)
    if call.shape_of(1) != (0,):  # on a GPU
        return _with_statistics(call, eps, dst, running_mean, cast(running_var, wide(type_of(running_var))))
    return _as_results(call, dst, *[broadcast_to(0.0, (0,))] * 2)


@rule("_native_batch_norm_legit.no_stats", ignores="momentum")
def _batch_norm_alone(call: AtenContext, x: Any, /, weight: Any, bias: Any, training: bool, eps: float) -> Any:
    need(training, "a batch norm in training, or with running statistics")
    return _with_statistics(call, eps, *tw.batch_norm(x, weight, bias, eps=eps, return_stats=True))


@rule("_native_batch_norm_legit_functional")
def _batch_norm_updating(
    call: AtenContext,
    x: Any,
    /,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    if not training:
        return *_batch_norm(call, x, weight, bias, running_mean, running_var, eps), running_mean, running_var
    dst, mean, variance = tw.batch_norm(x, weight, bias, eps=eps, return_stats=True)
    count = product((x.shape[0], *x.shape[2:]))
    updated = [
        binary(new * momentum, cast(old, type_of(new)) * (1 - momentum), "add", dtype=old.dtype)
        for old, new in ((running_mean, mean), (running_var, variance * count / (count - 1)))
    ]
    return *_with_statistics(call, eps, dst, mean, variance), *updated


@rule("native_batch_norm_backward", ignores="output_mask")
def _batch_norm_backward(
    call: AtenContext,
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
    return _gradients(call, backward.batch_norm(diff, x, *_parameters(weight, x, x.shape[1]), **given))
